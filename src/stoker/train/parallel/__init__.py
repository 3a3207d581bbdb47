"""Training on many devices and processes. Models know none of it."""
