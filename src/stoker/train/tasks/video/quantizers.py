"""From vectors to codes: a learned codebook, or a fixed grid."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from stoker.train.config.schema import ModelConfig
from stoker.train.models.weights import Initializer

_SPLIT = 0.02  # how far a revived code lands from the one that it relieves, on a sphere of radius 1
_SATURATED = 1.5


class Coded(NamedTuple):
    vectors: jax.Array  # whose gradient goes straight through
    indices: jax.Array
    losses: dict[str, jax.Array]  # for each vector


def usage_readings(counts: ArrayLike) -> dict[str, jax.Array]:
    shares = jnp.asarray(counts) / jnp.sum(counts)
    return {"codebook_usage": (shares > 0).mean(), "codebook_perplexity": jnp.exp(jax.scipy.special.entr(shares).sum())}


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


class CosineQuantizer(eqx.Module):
    """van den Oord et al. (2017), with codes on the unit sphere as in Yu et al. (2022)."""

    codebook: jax.Array
    idle: jax.Array | None  # steps since each code was last chosen. It has no gradient, so no optimizer moves it
    revive_after: int = eqx.field(static=True)

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig) -> Self:
        codebook = make((config.codes, config.code_width), 0.0, config.code_width**-0.5)
        return cls(codebook, make((config.codes,), 0.0, 0.0) if config.revive_after else None, config.revive_after)

    def counts(self, indices: jax.Array) -> jax.Array:
        return jnp.zeros(len(self.codebook)).at[indices].add(1)

    def vectors(self, indices: jax.Array) -> jax.Array:
        return _unit(self.codebook)[indices]

    def __call__(self, x: jax.Array) -> Coded:
        x = _unit(x)
        indices = jnp.einsum("td,cd->tc", x, _unit(self.codebook), precision="highest").argmax(-1)
        codes = self.vectors(indices)
        losses = {
            "codebook_loss": jnp.square(codes - stop_gradient(x)).mean(-1),
            "commitment_loss": jnp.square(x - stop_gradient(codes)).mean(-1),
        }
        return Coded(x + stop_gradient(codes - x), indices, losses)

    def revived(self, counts: jax.Array, key: jax.Array) -> Self:
        """A code that has been idle for long moves next to a busy one, and takes over part of its vectors."""
        if self.idle is None:
            return self
        idle, (choosing, shifting) = jnp.where(counts > 0, 0, self.idle + 1), jax.random.split(key)
        busy = jax.random.choice(choosing, len(counts), counts.shape, p=counts / counts.sum())
        moved = _unit(self.codebook)[busy] + _SPLIT * _unit(jax.random.normal(shifting, self.codebook.shape))
        dead = idle >= self.revive_after
        return replace(self, codebook=jnp.where(dead[:, None], moved, self.codebook), idle=jnp.where(dead, 0, idle))


class ScalarQuantizer(eqx.Module):
    """Finite scalar quantisation (Mentzer et al., 2024): each dimension is bounded and rounded. It has no weights."""

    levels: tuple[int, ...] = eqx.field(static=True)

    @property
    def _strides(self) -> jax.Array:
        return jnp.asarray(np.cumprod([1, *self.levels[:-1]]), jnp.int32)

    def counts(self, indices: jax.Array) -> jax.Array:
        return jnp.zeros(math.prod(self.levels)).at[indices].add(1)

    def _centred(self, digits: jax.Array) -> jax.Array:
        return digits / (jnp.asarray(self.levels) - 1) * 2 - 1

    def vectors(self, indices: jax.Array) -> jax.Array:
        return self._centred(indices[..., None] // self._strides % jnp.asarray(self.levels))

    def __call__(self, x: jax.Array) -> Coded:
        places = (jnp.tanh(x) + 1) / 2 * (jnp.asarray(self.levels) - 1)
        digits = jnp.round(places)
        indices = (digits.astype(jnp.int32) * self._strides).sum(-1)
        # Far out, tanh passes no gradient, and a dimension that has drifted there keeps to one level.
        losses = {"saturation_loss": jnp.square(jax.nn.relu(jnp.abs(x) - _SATURATED)).mean(-1)}
        return Coded(self._centred(places + stop_gradient(digits - places)), indices, losses)

    def revived(self, counts: jax.Array, key: jax.Array) -> Self:
        return self
