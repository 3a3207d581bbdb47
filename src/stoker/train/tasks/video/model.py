"""A VQ-VAE with a spatio-temporal transformer on each side, as in Genie (Bruce et al., 2024)."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from stoker.train.config.schema import ModelConfig
from stoker.train.models.compute import Compute
from stoker.train.models.layers import LayerNorm
from stoker.train.models.weights import Initializer
from stoker.train.tasks.video.quantizers import Coded, CosineQuantizer, ScalarQuantizer
from stoker.train.tasks.video.transformer import Block, Dense, Extent, through

CHANNELS = 3
Quantizer = CosineQuantizer | ScalarQuantizer


def grid_of(height: int, width: int, patch: int) -> tuple[int, int]:
    return -(-height // patch), -(-width // patch)


def patches_of(clips: jax.Array, patch: int) -> jax.Array:
    """[clips, frames, height, width, channels] to [clips, frames, patches, pixels], padded below and to the right."""
    count, frames, height, width, _ = clips.shape
    rows, columns = grid_of(height, width, patch)
    padded = jnp.pad(clips, ((0, 0), (0, 0), (0, -height % patch), (0, -width % patch), (0, 0)))
    return (
        padded.reshape(count, frames, rows, patch, columns, -1)
        .swapaxes(3, 4)
        .reshape(count, frames, rows * columns, -1)
    )


def clips_of(patches: jax.Array, patch: int, height: int, width: int) -> jax.Array:
    (count, frames), (rows, columns) = patches.shape[:2], grid_of(height, width, patch)
    padded = patches.reshape(count, frames, rows, columns, patch, -1).swapaxes(3, 4)
    return padded.reshape(count, frames, rows * patch, columns * patch, CHANNELS)[:, :, :height, :width]


def _scaled(norm: LayerNorm, x: jax.Array) -> jax.Array:
    return x * norm.weight + norm.bias


class Side(eqx.Module):
    input_norm: LayerNorm
    input: Dense
    stream_norm: LayerNorm
    blocks: list[Block]
    output: Dense

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig, inputs: int, outputs: int) -> Self:
        return cls(
            LayerNorm(make, inputs),
            Dense.create(make, inputs, config.width),
            LayerNorm(make, config.width),
            [Block.create(make, config) for _ in range(config.layers)],
            Dense.create(make, config.width, outputs),
        )

    def __call__(self, x: jax.Array, extent: Extent, config: ModelConfig, compute: Compute) -> jax.Array:
        """On [tokens, features]."""
        if config.version == 1:
            x = self.stream_norm(self.input(self.input_norm(x), compute))
        else:  # standardising a patch, before the linear layer or after it, would erase its brightness
            x = _scaled(self.stream_norm, self.input(_scaled(self.input_norm, x), compute))
        return self.output(through(self.blocks, x, extent, config, compute), compute)


class VideoTokenizer(eqx.Module):
    encoder: Side
    quantizer: Quantizer
    decoder: Side
    config: ModelConfig = eqx.field(static=True)

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig) -> Self:
        pixels, scalar = config.patch**2 * CHANNELS, config.quantizer == "fsq"
        latent = len(config.fsq_levels) if scalar else config.code_width
        return cls(
            Side.create(make, config, pixels, latent),
            ScalarQuantizer(config.fsq_levels) if scalar else CosineQuantizer.create(make, config),
            Side.create(make, config, latent, pixels),
            config,
        )

    def encode(self, clips: jax.Array, compute: Compute) -> Coded:
        """Clips of [clips, frames, height, width, 3] in 0..1, to a code for each patch of each frame in turn."""
        patches = patches_of(clips, self.config.patch)
        extent = Extent(clips.shape[1], *grid_of(clips.shape[2], clips.shape[3], self.config.patch))
        if self.config.version > 1:
            patches = 2 * patches - 1
        return self.quantizer(self.encoder(patches.reshape(-1, patches.shape[3]), extent, self.config, compute))

    def decode(self, vectors: jax.Array, frames: int, height: int, width: int, compute: Compute) -> jax.Array:
        extent = Extent(frames, *grid_of(height, width, self.config.patch))
        pixels = jax.nn.sigmoid(self.decoder(vectors, extent, self.config, compute))
        return clips_of(pixels.reshape(-1, frames, extent.tokens, pixels.shape[1]), self.config.patch, height, width)

    def __call__(self, clips: jax.Array, compute: Compute) -> tuple[jax.Array, Coded]:
        coded, (_, frames, height, width, _) = self.encode(clips, compute), clips.shape
        return self.decode(coded.vectors, frames, height, width, compute), coded
