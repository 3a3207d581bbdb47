"""How the optimizer is doing: the size of its steps beside the weights, and the roots that failed."""

from typing import Any

import jax
import jax.numpy as jnp

from stoker.train.optimizers.shampoo import ShampooState
from stoker.train.optimizers.soap import SoapState


def update_ratios(updates: Any, weights: Any, rate: jax.Array) -> dict[str, jax.Array]:
    """Over all matrices together, and the least and greatest of any one. Vectors may rightly be zero."""
    squares = [
        jnp.stack([jnp.square(update).sum(), jnp.square(weight).sum()])
        for update, weight in zip(jax.tree.leaves(updates), jax.tree.leaves(weights), strict=True)
        if weight.ndim > 1
    ]
    moved, held = jnp.stack(squares).T
    each = rate * jnp.sqrt(moved / jnp.maximum(held, 1e-30))
    return {
        "optim/update_ratio": rate * jnp.sqrt(moved.sum() / held.sum()),
        "optim/update_ratio_min": each.min(),
        "optim/update_ratio_max": each.max(),
    }


def root_failures(state: Any) -> dict[str, jax.Array]:
    """So far in the run. Empty for an optimizer that takes no roots."""
    kinds = ShampooState | SoapState
    found = [
        part for part in jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kinds)) if isinstance(part, kinds)
    ]
    return {"optim/root_failures": found[0].failures} if found else {}
