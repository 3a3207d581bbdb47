"""The spatio-temporal transformer (Xu et al., 2020) of all the video models. It is causal in time."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from stoker.train.config.schema import ModelConfig
from stoker.train.models.attention import rotated
from stoker.train.models.compute import Compute
from stoker.train.models.layers import LayerNorm, Linear, gelu, normed, projections
from stoker.train.models.weights import Initializer
from stoker.train.tasks.video import attention

_FASTEST, _SLOWEST = 1.5, 0.3  # radians a patch
_HEAD_START = 18.0  # the score that the offsets alone give to the neighbour
_NEIGHBOURS = ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1))


class Extent(NamedTuple):
    """Of a clip. A frame's tokens are its patches, row by row, and then the `extra` ones."""

    frames: int
    rows: int
    columns: int
    extra: int = 0

    @property
    def tokens(self) -> int:
        return self.rows * self.columns + self.extra


def sinusoids(length: int, width: int) -> jax.Array:
    """Vaswani et al. (2017)."""
    angles = np.arange(length)[:, None] * 10_000.0 ** (-(np.arange(width) // 2 * 2) / width)
    return jnp.asarray(np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles)), jnp.float32)


def placed_in_frame(q: jax.Array, k: jax.Array, extent: Extent, compute: Compute) -> tuple[jax.Array, jax.Array]:
    """Rotary positions along rows and columns, and offsets by which each head starts out looking at one neighbour.

    That is how a convolution begins, and the weights can outgrow it. Where there are extra tokens, the last two pairs
    do not turn, and draw as much attention to those.
    """
    heads, pairs, patches = q.shape[3], q.shape[4] // 2, extent.rows * extent.columns
    turning = max(0, pairs - 2) if extent.extra else pairs
    axis, frequencies = np.arange(pairs) % 2, np.zeros(pairs)
    frequencies[:turning] = np.geomspace(_FASTEST, _SLOWEST, -(-turning // 2)).repeat(2)[:turning]
    angles = np.stack(np.divmod(np.arange(extent.tokens), extent.columns), 1)[:, None, axis] * frequencies
    angles[patches:] = 0

    of_q, of_k = np.zeros((2, extent.tokens, heads, pairs), complex)
    of_q[:patches] = np.exp(1j * np.resize(_NEIGHBOURS, (heads, 2))[:, axis] * frequencies)
    of_k[:patches, :, :turning] = 1
    of_k[patches:, :, turning:] = turning / 2
    size = math.sqrt(_HEAD_START * math.sqrt(2 * pairs) / pairs)

    def placed(x: jax.Array, offsets: NDArray[Any]) -> jax.Array:
        x = x + jnp.asarray(size * np.concatenate([offsets.real, offsets.imag], -1), x.dtype)
        by = jnp.asarray(np.cos(angles), jnp.float32), jnp.asarray(np.sin(angles), jnp.float32)
        return rotated(x.reshape(-1, *x.shape[2:]), by, compute).reshape(x.shape)

    return placed(q, of_q), placed(k, of_k)


def flops_a_token(config: ModelConfig, tokens: int) -> int:
    """Forward and backward through one stack of blocks, counted as for the language model."""
    width = config.width
    weights = 8 * width**2 + (2 * width * config.mlp_width if config.mlp_width else width**2)
    return config.layers * (6 * weights + 12 * width * (tokens + config.context))


class Dense(eqx.Module):
    """A layer at either end, which is too narrow to be worth dividing."""

    weight: jax.Array
    bias: jax.Array

    @classmethod
    def create(cls, make: Initializer, inputs: int, outputs: int, gain: float = 1.0) -> Self:
        return cls(make((inputs, outputs), 0.0, gain * inputs**-0.5), make((outputs,), 0.0, 0.0))

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        y = compute.product("ti,io->to", x.reshape(-1, x.shape[-1]), self.weight).astype(jnp.float32) + self.bias
        return y.reshape(*x.shape[:-1], -1)


class Attention(eqx.Module):
    norm: LayerNorm
    qkv: Linear
    out: Linear

    @classmethod
    def create(cls, make: Initializer, width: int, residual_std: float) -> Self:
        qkv = Linear(make, width, width, 0.5 * width**-0.5, parts=3)
        return cls(LayerNorm(make, width), qkv, Linear(make, width, width, residual_std, row_parallel=True))

    def heads(
        self, x: jax.Array, positions: ArrayLike, extent: Extent, count: int, compute: Compute
    ) -> list[jax.Array]:
        """Queries, keys and values."""
        shape = (-1, extent.frames, extent.tokens)
        placed = (x.reshape(*shape, x.shape[1]) + positions).reshape(x.shape)
        parts = projections(normed(self.norm, placed, compute), [self.qkv], compute)
        return [part.reshape(*shape, count, x.shape[1] // count) for part in parts]


class Block(eqx.Module):
    space: Attention
    time: Attention
    mlp_norm: LayerNorm
    up: Linear
    down: Linear | None  # of a wider MLP

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig) -> Self:
        width, hidden = config.width, config.mlp_width
        residual_std = 0.5 / math.sqrt(width * 3 * config.layers)  # the stream's variance does not grow with depth
        return cls(
            Attention.create(make, width, residual_std),
            Attention.create(make, width, residual_std),
            LayerNorm(make, width),
            Linear(make, width, hidden or width, width**-0.5 if hidden else residual_std),
            Linear(make, hidden, width, residual_std * math.sqrt(width / hidden), row_parallel=True)
            if hidden
            else None,
        )

    def __call__(self, x: jax.Array, extent: Extent, config: ModelConfig, compute: Compute) -> jax.Array:
        rotates = config.version > 1 and config.head_size % 2 == 0
        positions = 0.0 if rotates else sinusoids(extent.tokens, config.width)
        q, k, v = self.space.heads(x, positions, extent, config.heads, compute)
        if rotates:
            q, k = placed_in_frame(q, k, extent, compute)
        x = self.space.out.added_to(x, attention.within_frames(q, k, v, compute).reshape(x.shape), compute)
        q, k, v = self.time.heads(x, sinusoids(extent.frames, config.width)[:, None], extent, config.heads, compute)
        x = self.time.out.added_to(x, attention.over_time(q, k, v, compute).reshape(x.shape), compute)
        hidden = gelu(self.up(normed(self.mlp_norm, x, compute), compute), compute)
        return x + hidden if self.down is None else self.down.added_to(x, hidden, compute)


# Under jit, all blocks are traced and differentiated once.
_block = jax.jit(Block.__call__, static_argnums=(2, 3, 4))
_recomputed_block = jax.jit(partial(jax.checkpoint, static_argnums=(2, 3, 4))(Block.__call__), static_argnums=(2, 3, 4))


def through(blocks: list[Block], x: jax.Array, extent: Extent, config: ModelConfig, compute: Compute) -> jax.Array:
    """On [tokens, width]."""
    run = _recomputed_block if config.recompute else _block
    x, _ = compute.layout.through(
        lambda block, x, *_: (run(block, x, extent, config, compute), {}), blocks, x, None, None
    )
    return x


def with_extra_token(patches: jax.Array, extra: jax.Array) -> jax.Array:
    """The stream of [tokens, width], from [clips, frames, patches, width] and what broadcasts to one more patch."""
    clips, frames, _, width = patches.shape
    return jnp.concatenate([patches, jnp.broadcast_to(extra, (clips, frames, 1, width))], 2).reshape(-1, width)
