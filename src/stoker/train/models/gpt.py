"""GPT-2 (Radford et al., 2019): pre-norm blocks, learned positions, and an output layer tied to the embedding."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from stoker.train.config import ModelConfig
from stoker.train.models import attention
from stoker.train.models.compute import Compute
from stoker.train.models.layers import Initializer, LayerNorm, Linear, dropout, gelu, split_key

INIT_STD = 0.02

Cache = list[tuple[jax.Array, jax.Array]]  # each block's keys and values, [batch, heads, context, head width]


class Block(eqx.Module):
    attention_norm: LayerNorm
    qkv: Linear
    attention_out: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig) -> Self:
        width = config.width
        residual_std = INIT_STD / math.sqrt(2 * config.layers)  # the stream's variance does not grow with depth
        return cls(
            LayerNorm.create(make, width),
            Linear.create(make, width, 3 * width, INIT_STD),
            Linear.create(make, width, width, residual_std),
            LayerNorm.create(make, width),
            Linear.create(make, width, 4 * width, INIT_STD),
            Linear.create(make, 4 * width, width, residual_std),
        )

    def project(self, x: jax.Array, batch: int, heads: int, compute: Compute) -> tuple[jax.Array, jax.Array, jax.Array]:
        """[batch * length, width] to queries, keys and values of [batch, heads, length, head width]."""
        parts = jnp.split(self.qkv(self.attention_norm(x), compute), 3, axis=-1)
        q, k, v = (part.reshape(batch, -1, heads, x.shape[-1] // heads).swapaxes(1, 2) for part in parts)
        return q, k, v

    def finish(self, x: jax.Array, mixed: jax.Array, compute: Compute, rate: float, key: jax.Array | None) -> jax.Array:
        """Add what attention found to the stream, and then the MLP's result."""
        first, second = split_key(key, 2)
        x = x + dropout(self.attention_out(mixed.swapaxes(1, 2).reshape(x.shape), compute), rate, first)
        return x + dropout(self.down(gelu(self.up(self.mlp_norm(x), compute)), compute), rate, second)


class GPT(eqx.Module):
    tokens: jax.Array  # [vocab, width]
    positions: jax.Array  # [context, width]
    blocks: list[Block]
    norm: LayerNorm
    config: ModelConfig = eqx.field(static=True)

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig) -> Self:
        assert config.vocab is not None
        return cls(
            make((config.vocab, config.width), 0.0, INIT_STD),
            make((config.context, config.width), 0.0, INIT_STD),
            [Block.create(make, config) for _ in range(config.layers)],
            LayerNorm.create(make, config.width),
            config,
        )

    @classmethod
    def abstract(cls, config: ModelConfig) -> Self:
        """The model's shapes, with no memory behind them."""
        return cls.create(lambda shape, mean, std: jax.ShapeDtypeStruct(shape, jnp.float32), config)

    @classmethod
    def random(cls, config: ModelConfig, seed: int) -> Self:
        """New weights, drawn by NumPy: that compiles nothing, and gives the same numbers for any device."""
        rng = np.random.default_rng(seed)
        return cls.create(
            lambda shape, mean, std: jnp.asarray(rng.standard_normal(shape, np.float32) * std + mean), config
        )

    def _scale(self, layer: int) -> float:
        depth = layer + 1 if self.config.scale_by_inverse_layer else 1
        return 1 / (math.sqrt(self.config.width // self.config.heads) * depth)

    def _logits(self, x: jax.Array, batch: int, compute: Compute) -> jax.Array:
        logits = compute.product("ti,vi->tv", self.norm(x), self.tokens)
        return logits.astype(jnp.float32).reshape(batch, -1, len(self.tokens))

    def __call__(self, inputs: jax.Array, compute: Compute, key: jax.Array | None = None) -> jax.Array:
        """Tokens of [batch, length] to logits of [batch, length, vocab]. A key turns dropout on."""
        config, (batch, length) = self.config, inputs.shape
        embedding_key, *block_keys = split_key(key if config.dropout else None, config.layers + 1)

        def run_block(block: Block, x: jax.Array, key: jax.Array | None, scale: float) -> jax.Array:
            attention_key, residual_key = split_key(key, 2)
            mixed = attention.causal(
                block.project(x, batch, config.heads, compute), scale, config, compute, attention_key
            )
            return block.finish(x, mixed, compute, config.dropout, residual_key)

        # Under jit, blocks of one shape are traced and differentiated once instead of once each.
        run = jax.jit(
            jax.checkpoint(run_block, static_argnums=(3,)) if config.recompute else run_block, static_argnums=3
        )
        x = (self.tokens[inputs] + self.positions[:length]).reshape(batch * length, config.width)
        x = dropout(x, config.dropout, embedding_key)
        for layer, (block, block_key) in enumerate(zip(self.blocks, block_keys, strict=True)):
            x = run(block, x, block_key, self._scale(layer))
        return self._logits(x, batch, compute)

    def empty_cache(self, batch: int) -> Cache:
        shape = (batch, self.config.heads, self.config.context, self.config.width // self.config.heads)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.blocks]

    def extend(self, inputs: jax.Array, start: jax.Array, cache: Cache, compute: Compute) -> tuple[jax.Array, Cache]:
        """The logits after tokens that continue a text at position `start`, and the cache with them added."""
        config, (batch, length) = self.config, inputs.shape
        places = start + jnp.arange(length)
        visible = places[:, None] >= jnp.arange(config.context)
        x = (self.tokens[inputs] + self.positions[places]).reshape(batch * length, config.width)
        extended: Cache = []
        for layer, (block, (keys, values)) in enumerate(zip(self.blocks, cache, strict=True)):
            q, k, v = block.project(x, batch, config.heads, compute)
            keys = jax.lax.dynamic_update_slice_in_dim(keys, k.astype(keys.dtype), start, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(values, v.astype(values.dtype), start, axis=2)
            extended.append((keys, values))
            mixed = attention.attend((q, keys, values), visible, self._scale(layer), config, compute)
            x = block.finish(x, mixed, compute, 0.0, None)
        return self._logits(x.reshape(batch, length, -1)[:, -1], batch, compute)[:, 0], extended
