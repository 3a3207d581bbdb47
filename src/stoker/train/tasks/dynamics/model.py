"""Genie's dynamics model (Bruce et al., 2024), which is trained and sampled as MaskGIT is (Chang et al., 2022)."""

import math
from functools import partial
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from stoker.train.config.schema import ModelConfig
from stoker.train.models.compute import Compute
from stoker.train.models.layers import LayerNorm, normed
from stoker.train.models.weights import Initializer
from stoker.train.tasks.video.transformer import Block, Extent, through, with_extra_token

MASKED = -1  # in place of a token
_LEAST_MASKED = 0.5


class Dynamics(eqx.Module):
    tokens: jax.Array  # [vocab + 1, width]. The last row is the mask's
    actions: jax.Array  # [actions + 1, width]. The last row is for a clip's first frame, to which none leads
    positions: jax.Array  # [patches, width]
    blocks: list[Block]
    norm: LayerNorm
    head: jax.Array  # [vocab, width]
    config: ModelConfig = eqx.field(static=True)
    grid: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig, grid: tuple[int, int], actions: int) -> Self:
        assert config.vocab is not None
        width = config.width
        return cls(
            make((config.vocab + 1, width), 0.0, 0.1),
            make((actions + 1, width), 0.0, 0.5),
            make((math.prod(grid), width), 0.0, 0.1),
            [Block.create(make, config) for _ in range(config.layers)],
            LayerNorm(make, width),
            make((config.vocab, width), 0.0, 0.01),
            config,
            grid,
        )

    @property
    def action_count(self) -> int:
        return len(self.actions) - 1

    def features(self, tokens: jax.Array, actions: jax.Array, compute: Compute) -> jax.Array:
        """[clips, frames, patches, width]. `actions` is [clips, frames - 1], and each goes with the frame after it."""
        (clips, frames, _), extent = tokens.shape, Extent(tokens.shape[1], *self.grid, extra=1)
        action = self.actions[jnp.pad(actions, ((0, 0), (1, 0)), constant_values=-1)][:, :, None]
        x = with_extra_token(self.tokens[tokens] + self.positions + action, action)
        x = normed(self.norm, through(self.blocks, x, extent, self.config, compute), compute)
        return x.reshape(clips, frames, extent.tokens, -1)[:, :, :-1]

    def logits(self, features: jax.Array, compute: Compute) -> jax.Array:
        return compute.product("tw,vw->tv", features, self.head).astype(jnp.float32)


def training_mask(key: jax.Array, clips: int, frames: int, patches: int) -> jax.Array:
    """Of each frame but the first, a share between a half and all."""
    for_share, for_order = jax.random.split(key)
    share = jax.random.uniform(for_share, (clips, frames, 1), minval=_LEAST_MASKED, maxval=1.0)
    rank = jax.random.permutation(for_order, jnp.broadcast_to(jnp.arange(patches), (clips, frames, patches)), 2, True)
    return (rank < jnp.ceil(share * patches)).at[:, 0].set(False)


@partial(jax.jit, static_argnames=("rounds", "compute"))
def sample_frame(
    model: Dynamics,
    tokens: jax.Array,
    actions: jax.Array,
    frame: jax.Array,
    key: jax.Array,
    temperature: float,
    rounds: int,
    compute: Compute,
) -> jax.Array:
    """One clip's `tokens`, [frames, patches], with that frame filled in. Each round keeps the surest, by a cosine."""
    patches = tokens.shape[1]

    def one_round(number: jax.Array, tokens: jax.Array) -> jax.Array:
        logits = model.logits(model.features(tokens[None], actions[None], compute)[0, frame], compute)
        noise = jax.random.gumbel(jax.random.fold_in(key, number), logits.shape)
        drawn = (logits + temperature * noise).argmax(-1)
        sureness = jnp.take_along_axis(jax.nn.log_softmax(logits), drawn[:, None], 1)[:, 0]
        is_open = tokens[frame] == MASKED
        rank = jnp.argsort(jnp.argsort(jnp.where(is_open, sureness, jnp.inf)))
        left = jnp.round(patches * jnp.cos(jnp.pi / 2 * number / rounds))  # masked after this round
        return tokens.at[frame].set(jnp.where(is_open & (rank >= left), drawn, tokens[frame]))

    filled: jax.Array = jax.lax.fori_loop(1, rounds + 1, one_round, tokens.at[frame].set(MASKED))
    return filled
