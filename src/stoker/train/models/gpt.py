"""A causal language model: an embedding, GPT-2's or Llama's pre-norm blocks, and an output layer."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from stoker.train.config import ModelConfig
from stoker.train.models import attention
from stoker.train.models.compute import Compute
from stoker.train.models.gpt2 import GPT2Block
from stoker.train.models.layers import Initializer, LayerNorm, RMSNorm, dropout, split_key
from stoker.train.models.llama import LlamaBlock, Rotation, rotation

Cache = list[tuple[jax.Array, jax.Array]]  # each block's keys and values, [batch, heads, context, head width]


Block = GPT2Block | LlamaBlock


class GPT(eqx.Module):
    tokens: jax.Array  # [vocab, width]
    positions: jax.Array | None  # [context, width]; None where the blocks rotate instead
    blocks: list[Block]
    norm: LayerNorm | RMSNorm
    head: jax.Array | None  # [vocab, width]; None if the embedding serves
    config: ModelConfig = eqx.field(static=True)

    @classmethod
    def create(cls, make: Initializer, config: ModelConfig) -> Self:
        assert config.vocab is not None
        width, std, classic = config.width, config.init_std, config.block == "gpt2"
        return cls(
            make((config.vocab, width), 0.0, std),
            make((config.context, width), 0.0, std) if classic else None,
            [(GPT2Block if classic else LlamaBlock).create(make, config) for _ in range(config.layers)],
            LayerNorm.create(make, width) if classic else RMSNorm.create(make, width, config.norm_eps),
            None if config.tie_embeddings else make((config.vocab, width), 0.0, std),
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
        return 1 / (math.sqrt(self.config.head_size) * depth)

    def _embedded(self, inputs: jax.Array, places: jax.Array) -> tuple[jax.Array, Rotation | None]:
        x = self.tokens[inputs] if self.positions is None else self.tokens[inputs] + self.positions[places]
        return x.reshape(inputs.size, -1), rotation(self.config, places) if self.positions is None else None

    def _logits(self, x: jax.Array, batch: int, compute: Compute) -> jax.Array:
        logits = compute.product("ti,vi->tv", self.norm(x), self.tokens if self.head is None else self.head)
        return logits.astype(jnp.float32).reshape(batch, -1, len(self.tokens))

    def __call__(self, inputs: jax.Array, compute: Compute, key: jax.Array | None = None) -> jax.Array:
        """Tokens of [batch, length] to logits of [batch, length, vocab]. A key turns dropout on."""
        config, (batch, length) = self.config, inputs.shape
        embedding_key, *block_keys = split_key(key if config.dropout else None, config.layers + 1)

        def run_block(
            block: Block, x: jax.Array, key: jax.Array | None, scale: float, by: Rotation | None
        ) -> jax.Array:
            attention_key, residual_key = split_key(key, 2)
            mixed = attention.causal(
                block.project(x, batch, config.head_size, compute, by), scale, config, compute, attention_key
            )
            return block.finish(x, mixed, compute, config.dropout, residual_key)

        # Under jit, blocks of one shape are traced and differentiated once instead of once each.
        run = jax.jit(
            jax.checkpoint(run_block, static_argnums=(3,)) if config.recompute else run_block, static_argnums=3
        )
        x, by = self._embedded(inputs, jnp.arange(length))
        x = dropout(x, config.dropout, embedding_key)
        for layer, (block, block_key) in enumerate(zip(self.blocks, block_keys, strict=True)):
            x = run(block, x, block_key, self._scale(layer), by)
        return self._logits(x, batch, compute)

    def empty_cache(self, batch: int) -> Cache:
        shape = (batch, self.config.key_heads, self.config.context, self.config.head_size)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.blocks]

    def extend(self, inputs: jax.Array, start: jax.Array, cache: Cache, compute: Compute) -> tuple[jax.Array, Cache]:
        """The logits after tokens that continue a text at position `start`, and the cache with them added."""
        config, (batch, length) = self.config, inputs.shape
        places = start + jnp.arange(length)
        visible = places[:, None] >= jnp.arange(config.context)
        x, by = self._embedded(inputs, places)
        extended: Cache = []
        for layer, (block, (keys, values)) in enumerate(zip(self.blocks, cache, strict=True)):
            q, k, v = block.project(x, batch, config.head_size, compute, by)
            keys = jax.lax.dynamic_update_slice_in_dim(keys, k.astype(keys.dtype), start, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(values, v.astype(values.dtype), start, axis=2)
            extended.append((keys, values))
            mixed = attention.attend((q, keys, values), visible, self._scale(layer), config, compute)
            x = block.finish(x, mixed, compute, 0.0, None)
        return self._logits(x.reshape(batch, length, -1)[:, -1], batch, compute)[:, 0], extended
