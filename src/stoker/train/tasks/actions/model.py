"""Genie's latent action model (Bruce et al., 2024). The decoder sees the next frame only through one code."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from stoker.train.config.schema import ModelConfig
from stoker.train.models.compute import Compute
from stoker.train.models.weights import Initializer
from stoker.train.tasks.video.model import CHANNELS, clips_of, grid_of, patches_of
from stoker.train.tasks.video.quantizers import Coded, CosineQuantizer
from stoker.train.tasks.video.transformer import Block, Dense, Extent, through, with_extra_token

_CHANGE_GAIN = 4.0


def _extent(clips: jax.Array, config: ModelConfig) -> Extent:
    return Extent(clips.shape[1], *grid_of(clips.shape[2], clips.shape[3], config.patch), extra=1)


class Encoder(eqx.Module):
    input: Dense
    token: jax.Array  # [width]
    blocks: list[Block]
    output: Dense

    def __call__(self, clips: jax.Array, config: ModelConfig, compute: Compute) -> jax.Array:
        """A vector for each frame but the first, [clips * (frames - 1), code width]."""
        extent, patches = _extent(clips, config), 2 * patches_of(clips, config.patch) - 1
        # Motion is a small part of a patch, so each comes with its change since the frame before.
        changes = jnp.diff(patches, axis=1, prepend=patches[:, :1])
        x = self.input(jnp.concatenate([patches, _CHANGE_GAIN * changes], -1), compute)
        x = through(self.blocks, with_extra_token(x, self.token), extent, config, compute)
        tokens = x.reshape(len(clips), extent.frames, extent.tokens, -1)[:, 1:, -1]
        return self.output(tokens.reshape(-1, config.width), compute)


class Decoder(eqx.Module):
    input: Dense
    action: Dense
    blocks: list[Block]
    output: Dense

    def __call__(self, clips: jax.Array, actions: jax.Array, config: ModelConfig, compute: Compute) -> jax.Array:
        """The frame after each, as a change to that. `actions` is [clips * frames, code width]."""
        extent, patches = _extent(clips, config), patches_of(clips, config.patch)
        action = self.action(actions, compute).reshape(len(clips), extent.frames, 1, -1)
        x = with_extra_token(self.input(2 * patches - 1, compute) + action, action)
        x = through(self.blocks, x, extent, config, compute).reshape(len(clips), extent.frames, extent.tokens, -1)
        return clips_of(patches + self.output(x[:, :, :-1], compute), config.patch, *clips.shape[2:4])


class ActionModel(eqx.Module):
    encoder: Encoder
    quantizer: CosineQuantizer
    decoder: Decoder
    config: ModelConfig = eqx.field(static=True)

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig) -> Self:
        width, pixels = config.width, config.patch**2 * CHANNELS

        def blocks() -> list[Block]:
            return [Block.create(make, config) for _ in range(config.layers)]

        encoder = Encoder(
            Dense.create(make, 2 * pixels, width),
            make((width,), 0.0, 0.02),
            blocks(),
            Dense.create(make, width, config.code_width),
        )
        decoder = Decoder(
            Dense.create(make, pixels, width),
            Dense.create(make, config.code_width, width),
            blocks(),
            Dense.create(make, width, pixels, gain=0.1),
        )
        return cls(encoder, CosineQuantizer.create(make, config), decoder, config)

    def encode(self, clips: jax.Array, compute: Compute) -> Coded:
        """Clips of [clips, frames, height, width, 3] in 0..1, to a code for each step between two frames in turn."""
        return self.quantizer(self.encoder(clips, self.config, compute))

    def __call__(self, clips: jax.Array, compute: Compute) -> tuple[jax.Array, Coded]:
        """All frames but the first, each from those before it and a code."""
        coded = self.encode(clips, compute)
        return self.decoder(clips[:, :-1], coded.vectors, self.config, compute), coded
