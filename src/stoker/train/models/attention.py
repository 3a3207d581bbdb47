"""Causal attention on arrays of [batch, heads, positions, head width]: fused kernels, and plain JAX for anywhere."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from stoker.train.config import ModelConfig
from stoker.train.models.compute import Compute, Kernel
from stoker.train.models.layers import dropout, split_key

_QUERY_BLOCK = 128
_MAX_BLOCKS = 4
_MASKED = -1e30


def fused_kernel(config: ModelConfig, compute: Compute) -> Kernel:
    """The fused kernel that fits this model and hardware, if one does. Neither has dropout or float32 scores."""
    head_width = config.head_size
    if config.attention == "plain" or config.dropout or config.float32_attention or compute.precision != "bf16":
        return "plain"
    if compute.platform == "gpu" and head_width % 8 == 0 and head_width <= 128:
        return "cudnn"
    if compute.platform == "tpu" and config.context % 128 == 0 and head_width <= 128:
        return "pallas"
    return "plain"


def fused(kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
    if kernel == "cudnn":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=True, implementation="cudnn").swapaxes(1, 2)
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    mixed: jax.Array = flash_attention(q, k, v, causal=True, sm_scale=scale)
    return mixed


@jax.custom_vjp
def softmax(scores: jax.Array) -> jax.Array:
    return jax.nn.softmax(scores)


softmax.defvjp(  # keeps only the result, where JAX's own keeps the exponentials too
    lambda scores: (weights := jax.nn.softmax(scores), weights),
    lambda weights, gradient: (weights * (gradient - (gradient * weights).sum(-1, keepdims=True)),),
)


def _shared_out(qkv: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Under grouped-query attention, neighbouring heads of queries share one of keys and values."""
    q, k, v = qkv
    group = q.shape[1] // k.shape[1]
    return qkv if group == 1 else (q, jnp.repeat(k, group, axis=1), jnp.repeat(v, group, axis=1))


def attend(
    qkv: tuple[jax.Array, jax.Array, jax.Array],
    visible: jax.Array,
    scale: float,
    config: ModelConfig,
    compute: Compute,
    key: jax.Array | None = None,
) -> jax.Array:
    """Attention under any mask of [queries, keys]."""
    q, k, v = _shared_out(qkv)
    scoring = replace(compute, precision="fp32") if config.float32_attention else compute
    scores = scoring.product("bhqd,bhkd->bhqk", q, k).astype(jnp.float32)
    weights = softmax(scores * scale + jnp.where(visible, 0.0, _MASKED))
    return compute.product("bhqk,bhkd->bhqd", dropout(weights, config.dropout, key), v)


def query_edges(length: int) -> list[int]:
    """A block of queries skips the keys after its end, which saves up to half of the work."""
    return [int(edge) for edge in np.linspace(0, length, min(_MAX_BLOCKS, max(1, length // _QUERY_BLOCK)) + 1)]


def causal(
    qkv: tuple[jax.Array, jax.Array, jax.Array],
    scale: float,
    config: ModelConfig,
    compute: Compute,
    key: jax.Array | None,
) -> jax.Array:
    q, k, v = _shared_out(qkv)
    if compute.attention != "plain":
        return compute.layout.per_head(partial(fused, compute.attention, scale=scale), q, k, v)
    edges, blocks = query_edges(q.shape[2]), []
    for start, end, block_key in zip(edges[:-1], edges[1:], split_key(key, len(edges) - 1), strict=True):
        visible = jnp.arange(start, end)[:, None] >= jnp.arange(end)
        parts = (q[:, :, start:end], k[:, :, :end], v[:, :, :end])
        blocks.append(attend(parts, visible, scale, config, compute, block_key))
    return jnp.concatenate(blocks, axis=2)
