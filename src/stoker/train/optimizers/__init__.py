"""Optax transformations. They import nothing else of the trainer; `stoker.optim` is their public name."""
