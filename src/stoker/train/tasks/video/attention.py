"""Attention within a frame, and causal attention over time, on [clips, frames, tokens, heads, head width]."""

from functools import partial

import jax
import jax.numpy as jnp

from stoker.train.models.attention import softmax
from stoker.train.models.compute import Compute
from stoker.train.native import ops

_MASKED = -1e30


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mixed(compute: Compute, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """The scores dwarf all else, so this never keeps them for the gradient, normalises them, or transposes them."""
    return _mixed_forward(compute, q, k, v)[0]


def _mixed_forward(
    compute: Compute, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    scores = compute.matmul("bthqd,bthkd->bthqk", q, k, jnp.float32)
    top = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    totals = weights.sum(-1, keepdims=True)
    mixed = compute.product("bthqk,bthkd->bthqd", weights, v) / totals
    return mixed, (q, k, v, mixed, top, totals)


def _mixed_backward(compute: Compute, kept: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v, mixed, top, totals = kept
    gradient = gradient / totals
    along = (gradient * mixed).sum(-1, keepdims=True)
    again = q + 0 * along  # or XLA reuses the first pass's scores. On a CPU it ignores an optimization barrier
    weights = jnp.exp(compute.matmul("bthqd,bthkd->bthqk", again, k, jnp.float32) - top)
    of_scores = weights * (compute.product("bthqd,bthkd->bthqk", gradient, v) - along)
    of_q = compute.product("bthqk,bthkd->bthqd", of_scores, k)
    of_k = compute.product("bthdq,bthqk->bthdk", q.mT, of_scores).mT
    of_v = compute.product("bthdq,bthqk->bthdk", gradient.mT, weights).mT
    return of_q.astype(q.dtype), of_k.astype(k.dtype), of_v.astype(v.dtype)


_mixed.defvjp(_mixed_forward, _mixed_backward)


def _by_kernel(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> jax.Array:
    """Along the third axis."""
    shape = (-1, *q.shape[2:])
    mixed = ops.attention(q.reshape(shape), k.reshape(shape), v.reshape(shape), q.shape[-1] ** -0.5, causal=causal)
    return mixed.reshape(q.shape)


def within_frames(q: jax.Array, k: jax.Array, v: jax.Array, compute: Compute) -> jax.Array:
    if "attention" in compute.native:
        return _by_kernel(q, k, v, causal=False)
    return _mixed(compute, *(x.swapaxes(2, 3) for x in (q * q.shape[-1] ** -0.5, k, v))).swapaxes(2, 3)


def over_time(q: jax.Array, k: jax.Array, v: jax.Array, compute: Compute) -> jax.Array:
    if "attention" in compute.native:
        return _by_kernel(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), causal=True).swapaxes(1, 2)
    q, k, v = (jnp.moveaxis(x, 1, 3) for x in (q * q.shape[-1] ** -0.5, k, v))
    scores = compute.product("bnhqd,bnhkd->bnhqk", q, k).astype(jnp.float32)
    weights = softmax(scores + jnp.where(jnp.tri(q.shape[3], dtype=bool), 0.0, _MASKED))
    return jnp.moveaxis(compute.product("bnhqk,bnhkd->bnhqd", weights, v), 3, 1)
