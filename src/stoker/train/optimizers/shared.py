"""What the optimizers have in common."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from stoker.train.optimizers.blocks import Shape, grams

Factors = dict[str, tuple[jax.Array, ...]]  # for each stack, a [blocks, size, size] for each axis of its blocks

LARGEST_GRADIENT = 1e12  # sums of squares of anything larger could overflow, and spoil the state for good


def bounded(gradients: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.clip(leaf.astype(jnp.float32), -LARGEST_GRADIENT, LARGEST_GRADIENT), gradients)


def float32_zeros(params: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.float32), params)


def factors(shapes: Mapping[str, Shape], diagonal: float) -> Factors:
    return {
        name: tuple(jnp.tile(diagonal * jnp.eye(size, dtype=jnp.float32), (count, 1, 1)) for size in sizes)
        for name, (count, *sizes) in shapes.items()
    }


def averaged_grams(averages: Factors, stacks: Mapping[str, jax.Array], decay: float) -> Factors:
    moved: Factors = optax.tree.update_moment(
        {name: grams(stack) for name, stack in stacks.items()}, averages, decay, 1
    )
    return moved


def refresh_is_due(count: jax.Array, every: int) -> jax.Array:
    """Also at steps 1, 2, 4 and so on before the first multiple, when the averages change fastest."""
    return (count % every == 0) | ((count < every) & (count & (count - 1) == 0))


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def check_settings(decays: Mapping[str, float], counts: Mapping[str, int], amounts: Mapping[str, float]) -> None:
    """Values that `optax.inject_hyperparams` traces cannot be checked."""
    for name, value in decays.items():
        require(isinstance(value, jax.Array) or 0 <= value < 1, f"{name} must be at least 0 and below 1, not {value}")
    for name, count in counts.items():
        require(isinstance(count, int) and count >= 1, f"{name} must be a whole number of 1 or more, not {count!r}")
    for name, value in amounts.items():
        require(isinstance(value, jax.Array) or value > 0, f"{name} must be above 0, not {value}")


def with_decay_and_rate(
    direction: optax.GradientTransformation, learning_rate: optax.ScalarOrSchedule, weight_decay: float, mask: Any
) -> optax.GradientTransformation:
    decay = (
        optax.add_decayed_weights(weight_decay, mask)
        if isinstance(weight_decay, jax.Array) or weight_decay
        else optax.identity()
    )
    return optax.chain(direction, decay, optax.scale_by_learning_rate(learning_rate))
