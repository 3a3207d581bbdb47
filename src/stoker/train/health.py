"""How the optimizer is doing: the size of its steps beside the weights, and the roots that failed."""

from typing import Any

import jax
import jax.numpy as jnp

from stoker.train.optimizers.shampoo import ShampooState
from stoker.train.optimizers.soap import SoapState


def update_ratios(moved: jax.Array, held: jax.Array, rate: jax.Array) -> dict[str, jax.Array]:
    """From each matrix's sums of squares: over all together, and the least and greatest of any one."""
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
