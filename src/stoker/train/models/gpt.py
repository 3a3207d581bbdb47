"""Causal language models: the base of any, and GPT, which is an embedding, a stack of blocks and an output layer."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from stoker.train.config import schema
from stoker.train.config.schema import ModelConfig
from stoker.train.models import attention
from stoker.train.models.attention import QKV, Rotation
from stoker.train.models.compute import Compute, Extras, Passed, Reach, RunBlocks
from stoker.train.models.layers import (
    LayerNorm,
    Linear,
    Norm,
    RMSNorm,
    ShiftedNorm,
    branch,
    dropout,
    gelu,
    normed,
    projections,
    standardize,
    swiglu,
)
from stoker.train.models.weights import Initializer
from stoker.train.native import ops
from stoker.train.user_code import load_class

EXTRA_LOSS = "extra_loss"  # among a model's extras: what is added to the cross-entropy


@dataclass
class Context:
    """What a block has beside the stream, on one pass through one layer."""

    config: ModelConfig
    options: Any
    compute: Compute
    batch: int  # the stream holds so many sequences, one after another
    layer: Any  # from 0. It may be traced
    _rotation: Rotation | None
    _key: jax.Array | None = None
    _reach: Reach = None
    extras: Extras = field(default_factory=dict)

    def key(self) -> jax.Array | None:
        """A new random key in training, and else None."""
        if self._key is None:
            return None
        self._key, key = jax.random.split(self._key)
        return key

    def log(self, name: str, value: jax.Array) -> None:
        """Record a number as `train/NAME`, averaged over the layers."""
        if jnp.ndim(value):
            raise ValueError(f"'{name}' should be one number, not an array of shape {jnp.shape(value)}.")
        self.extras[name] = jnp.asarray(value, jnp.float32)

    def add_loss(self, name: str, value: jax.Array, weight: float = 1.0) -> None:
        """Record it, and add `weight` times its mean over the layers to what training minimises."""
        self.log(name, value)
        self.extras[EXTRA_LOSS] = self.extras.get(EXTRA_LOSS, 0.0) + weight * self.extras[name]

    def dropout(self, x: jax.Array) -> jax.Array:
        return dropout(x, self.config.dropout, self.key()) if self.config.dropout else x

    def branch(self, norm: Norm, stream: jax.Array) -> list[jax.Array]:
        """A residual branch's input, and the stream to `add` its result to."""
        return branch(norm, stream, self.compute, self.batch, reach=self._reach)

    def add(self, stream: jax.Array, layer: Linear, x: jax.Array) -> jax.Array:
        if self.config.dropout:
            return stream + self.dropout(layer(x, self.compute))
        return layer.added_to(stream, x, self.compute)

    def heads(self, x: jax.Array) -> jax.Array:
        """[tokens, features] as [batch, positions, heads, head width]."""
        return x.reshape(self.batch, len(x) // self.batch, -1, self.config.head_size)

    def rotate(self, heads: jax.Array) -> jax.Array:
        if self._rotation is None:
            raise ValueError("Rotary positions need heads of an even width, and a block without learned_positions.")
        return attention.rotated(heads, self._rotation, self.compute)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """Causal attention, from `heads` to [tokens, features]."""
        if k.shape != v.shape or k.shape[3:] != q.shape[3:]:
            raise ValueError(f"Queries of {q.shape}, keys of {k.shape} and values of {v.shape} do not fit each other.")
        if self.config.scale_by_inverse_layer:
            q = (q / (self.layer + 1)).astype(q.dtype)
        mixed = self._attend((q, k, v), 1 / math.sqrt(q.shape[3]))
        return mixed.reshape(self.batch * q.shape[1], -1)

    def _attend(self, qkv: QKV, scale: float) -> jax.Array:
        key = self.key() if self.config.dropout else None
        return attention.causal(qkv, scale, self.config, self.compute, key, self._reach)


class BlockCache(NamedTuple):
    keys: jax.Array  # [batch, heads, positions, head width]
    values: jax.Array
    last_rows: tuple[jax.Array, ...]  # for each token shift, the last token's stream, [batch, width]


@dataclass(kw_only=True)
class _CachedContext(Context):
    """For tokens that continue a text at `positions`. It brings its `cache` up to date."""

    positions: jax.Array
    last: jax.Array  # the index of the last that is no padding
    cache: BlockCache

    def branch(self, norm: Norm, stream: jax.Array) -> list[jax.Array]:
        if not isinstance(norm, ShiftedNorm):
            return super().branch(norm, stream)
        before, *others = self.cache.last_rows
        last = stream.reshape(self.batch, len(self.positions), -1)[:, self.last]
        self.cache = self.cache._replace(last_rows=(*others, last))
        return branch(norm, stream, self.compute, self.batch, jnp.where(self.positions[0] > 0, before, 0))

    def _attend(self, qkv: QKV, scale: float) -> jax.Array:
        q, k, v = (part.swapaxes(1, 2).astype(jnp.float32) for part in qkv)
        keys = jax.lax.dynamic_update_slice_in_dim(self.cache.keys, k, self.positions[0], axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(self.cache.values, v, self.positions[0], axis=2)
        self.cache = self.cache._replace(keys=keys, values=values)
        distance = self.positions[:, None] - jnp.arange(keys.shape[2])
        visible = (distance >= 0) & (distance < (self.config.window or keys.shape[2]))
        return attention.attend((q, keys, values), visible, scale, self.config, self.compute).swapaxes(1, 2)


class Block(eqx.Module):
    """One layer of a GPT."""

    Options: ClassVar[type[schema.Options]] = schema.Options
    # With it, the model adds an embedding of the position and ends in LayerNorm, as GPT-2 does. Else in RMSNorm.
    learned_positions: ClassVar[bool] = False
    # Tokens meet only in one call of `attend`, so sampling may keep a cache. A subclass does not inherit this.
    kv_cache: ClassVar[bool] = False

    def __init__(self, make: Initializer, config: ModelConfig, options: schema.Options) -> None:
        """`make(shape, mean, std)` gives each weight."""

    @abstractmethod
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        """From the stream of [tokens, width] to the next."""


def _residual_std(config: ModelConfig) -> float:
    return config.init_std / math.sqrt(2 * config.layers)  # the stream's variance does not grow with depth


class GPT2Block(Block):
    """Radford et al. (2019): LayerNorm, attention and a GELU MLP, all with biases."""

    attention_norm: LayerNorm
    qkv: Linear
    attention_out: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    learned_positions: ClassVar[bool] = True
    kv_cache: ClassVar[bool] = True

    def __init__(self, make: Initializer, config: ModelConfig, options: schema.Options) -> None:
        config.require_gpt2_heads()
        width, hidden = config.width, config.mlp_width or 4 * config.width
        self.attention_norm = LayerNorm(make, width)
        self.qkv = Linear(make, width, width, config.init_std, parts=3)
        self.attention_out = Linear(make, width, width, _residual_std(config), row_parallel=True)
        self.mlp_norm = LayerNorm(make, width)
        self.up = Linear(make, width, hidden, config.init_std)
        self.down = Linear(make, hidden, width, _residual_std(config), row_parallel=True)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        compute = context.compute
        with jax.named_scope("attention"):
            y, x = context.branch(self.attention_norm, x)
            q, k, v = map(context.heads, projections(y, [self.qkv], compute))
            x = context.add(x, self.attention_out, context.attend(q, k, v))
        with jax.named_scope("mlp"):
            y, x = context.branch(self.mlp_norm, x)
            return context.add(x, self.down, gelu(self.up(y, compute), compute))


def _stream_norm(make: Initializer, config: ModelConfig) -> RMSNorm | ShiftedNorm:
    return (ShiftedNorm if config.token_shift else RMSNorm)(make, config.width, config.norm_eps)


class LlamaAttention(Block):
    """The first half of Llama's block: RMSNorm, rotary positions and grouped-query attention."""

    attention_norm: RMSNorm | ShiftedNorm
    query: Linear
    key: Linear
    value: Linear
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    attention_out: Linear

    def __init__(self, make: Initializer, config: ModelConfig, options: schema.Options) -> None:
        config.require_llama_heads()
        width, std = config.width, config.init_std
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        self.attention_norm = _stream_norm(make, config)
        self.query = Linear(make, width, queries, std, bias=config.qkv_bias)
        self.key = Linear(make, width, keys, std, bias=config.qkv_bias)
        self.value = Linear(make, width, keys, std, bias=config.qkv_bias)
        self.query_norm = RMSNorm(make, config.head_size, config.norm_eps) if config.qk_norm else None
        self.key_norm = RMSNorm(make, config.head_size, config.norm_eps) if config.qk_norm else None
        self.attention_out = Linear(make, queries, width, _residual_std(config), bias=False, row_parallel=True)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        compute = context.compute
        with jax.named_scope("attention"):
            y, x = context.branch(self.attention_norm, x)
            q, k, v = map(context.heads, projections(y, [self.query, self.key, self.value], compute))
            if self.query_norm is not None and self.key_norm is not None:
                q, k = normed(self.query_norm, q, compute), normed(self.key_norm, k, compute)
            return context.add(x, self.attention_out, context.attend(context.rotate(q), context.rotate(k), v))


class LlamaBlock(LlamaAttention):
    """Touvron et al. (2023): that attention, and then SwiGLU."""

    mlp_norm: RMSNorm | ShiftedNorm
    gate: Linear
    up: Linear
    down: Linear

    kv_cache: ClassVar[bool] = True

    def __init__(self, make: Initializer, config: ModelConfig, options: schema.Options) -> None:
        super().__init__(make, config, options)
        width, hidden = config.width, config.mlp_size
        self.mlp_norm = _stream_norm(make, config)
        self.gate = Linear(make, width, hidden, config.init_std, bias=False)
        self.up = Linear(make, width, hidden, config.init_std, bias=False)
        self.down = Linear(make, hidden, width, _residual_std(config), bias=False, row_parallel=True)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        x = super().__call__(x, context)
        with jax.named_scope("mlp"):
            y, x = context.branch(self.mlp_norm, x)
            gate, up = projections(y, [self.gate, self.up], context.compute)
            return context.add(x, self.down, swiglu(gate, up, context.compute))


def block_class(config: ModelConfig) -> type[Block]:
    found: type[Block] = load_class(config.block, "model.block", Block, {"gpt2": GPT2Block, "llama": LlamaBlock})
    return found


class LanguageModel(eqx.Module):
    """Scores each next token by the product of its `features` and a `table`."""

    config: ModelConfig = eqx.field(static=True)
    options: Any = eqx.field(static=True)

    Options: ClassVar[type[schema.Options]] = schema.Options

    def __init__(self, make: Initializer, config: ModelConfig, options: schema.Options) -> None:
        """`make(shape, mean, std)` gives each weight."""
        self.config = config
        self.options = options

    @abstractmethod
    def features(self, inputs: jax.Array, compute: Compute, key: jax.Array | None = None) -> Passed:
        """From tokens of [batch, length] to [batch * length, width], and extras. There is a key only in training."""

    @property
    @abstractmethod
    def table(self) -> jax.Array:
        """The output layer's weights, [vocab, width]."""

    def logits(self, features: jax.Array, compute: Compute) -> jax.Array:
        if "matmul" in compute.native:
            return ops.matmul("ti,vi->tv", features, self.table, compute.precision == "bf16", jnp.float32)
        return compute.product("ti,vi->tv", features, self.table).astype(jnp.float32)

    def __call__(self, inputs: jax.Array, compute: Compute, key: jax.Array | None = None) -> jax.Array:
        """Logits of [batch, length, vocab], on one device."""
        features, _ = self.features(inputs, compute, key)
        return self.logits(features, compute).reshape(*inputs.shape, -1)


class GPT(LanguageModel):
    tokens: jax.Array  # [vocab, width]
    positions: jax.Array | None  # [full context, width]; None where the blocks rotate instead
    blocks: list[Block]
    norm: LayerNorm | RMSNorm
    head: jax.Array | None  # [vocab, width]; None if the embedding serves

    TABLES: ClassVar = ("tokens", "head")  # the weights with a row for each token

    def __init__(self, make: Initializer, config: ModelConfig, options: schema.Options = schema.NO_OPTIONS) -> None:
        super().__init__(make, config, options)
        assert config.vocab is not None
        block, width, std = block_class(config), config.width, config.init_std
        self.tokens = make((config.vocab, width), 0.0, std)
        self.positions = make((config.full_context, width), 0.0, std) if block.learned_positions else None
        self.blocks = [block(make, config, options) for _ in range(config.layers)]
        self.norm = LayerNorm(make, width) if block.learned_positions else RMSNorm(make, width, config.norm_eps)
        self.head = None if config.tie_embeddings else make((config.vocab, width), 0.0, std)

    @property
    def table(self) -> jax.Array:
        return self.tokens if self.head is None else self.head

    @jax.named_scope("embedding")
    def _embedded(self, inputs: jax.Array, positions: jax.Array, compute: Compute) -> jax.Array:
        x = compute.layout.lookup(self.tokens, inputs).astype(jnp.float32)
        if self.positions is not None:
            x = x + self.positions[positions]
        x = x.reshape(inputs.size, -1)
        return standardize(x, self.config.norm_eps, False) if self.config.embedding_norm else x

    def _rotation(self, positions: jax.Array) -> Rotation | None:
        rotates = self.positions is None and self.config.head_size > 0 and self.config.head_size % 2 == 0
        return attention.rotation(self.config, positions) if rotates else None

    def through_blocks(self, compute: Compute) -> RunBlocks:
        return compute.layout.through

    def features(
        self, inputs: jax.Array, compute: Compute, key: jax.Array | None = None, positions: jax.Array | None = None
    ) -> Passed:
        """A row may hold several examples, if `positions` gives each token's place in its own."""
        config, length = self.config, inputs.shape[1]
        in_row = jnp.arange(length)
        x = self._embedded(inputs, in_row if positions is None else positions, compute)
        rotation = self._rotation(in_row)  # only the distance between two tokens counts, so one table serves all rows
        reach = None if positions is None else positions.ravel()
        if config.window and config.sees_a_window(length):
            reach = jnp.minimum(jnp.tile(in_row, len(inputs)) if reach is None else reach, config.window - 1)
        keys = None
        if key is not None and (config.dropout or config.own_block):
            keys = jax.random.split(key, config.layers + 1)
            x, keys = dropout(x, config.dropout, keys[0]), keys[1:]

        def run_block(
            block: Block, x: jax.Array, reach: Reach, key: jax.Array | None, layer: Any, rotation: Any
        ) -> Passed:
            context = Context(config, self.options, compute, len(x) // length, layer, rotation, key, reach)
            y = block(x, context)
            if getattr(y, "shape", None) != x.shape:
                raise ValueError(f"{type(block).__name__} should return the stream, an array of shape {x.shape}.")
            return y.astype(x.dtype), context.extras

        # Under jit, blocks of one shape are traced and differentiated once instead of once each.
        run = partial(jax.jit(jax.checkpoint(run_block) if config.recompute else run_block), rotation=rotation)
        x, extras = self.through_blocks(compute)(run, self.blocks, x, reach, keys)
        return normed(self.norm, x, compute), extras

    def empty_cache(self, batch: int, length: int) -> list[BlockCache]:
        config = self.config
        heads, row = (batch, config.key_heads, length, config.head_size), (batch, config.width)

        def of_block(block: Block) -> BlockCache:
            parts = jax.tree.leaves(block, is_leaf=lambda part: isinstance(part, ShiftedNorm))
            rows = tuple(jnp.zeros(row) for part in parts if isinstance(part, ShiftedNorm))
            return BlockCache(jnp.zeros(heads), jnp.zeros(heads), rows)

        return [of_block(block) for block in self.blocks]

    def extend(
        self, inputs: jax.Array, start: jax.Array, last: jax.Array, cache: list[BlockCache], compute: Compute
    ) -> tuple[jax.Array, list[BlockCache]]:
        """The logits after tokens that continue a text at position `start`, and the cache with them added.

        Those after the index `last` are padding, which later tokens overwrite.
        """
        batch, length = inputs.shape
        positions = start + jnp.arange(length)
        x, rotation = self._embedded(inputs, positions, compute), self._rotation(positions)
        extended = []
        for layer, (block, old) in enumerate(zip(self.blocks, cache, strict=True)):
            context = _CachedContext(
                self.config, self.options, compute, batch, layer, rotation, positions=positions, last=last, cache=old
            )
            x = block(x, context)
            extended.append(context.cache)
        return self.logits(self.norm(x.reshape(batch, length, -1)[:, last]), compute), extended


def mixes_only_by_attention(model: LanguageModel) -> bool:
    """Then sampling may keep a cache, and examples may share a row."""
    return type(model) is GPT and bool(vars(type(model.blocks[0])).get("kv_cache"))


ARCHITECTURES = {
    "gpt": GPT,
    "reversible": "stoker.train.models.reversible:ReversibleGPT",
    "olmax": "stoker.train.models.olmax.model:Olmax",
}


def model_class(config: ModelConfig) -> type[LanguageModel]:
    found: type[LanguageModel] = load_class(config.architecture, "model.architecture", LanguageModel, ARCHITECTURES)
    return found
