"""How a model does its arithmetic. Weights, sums and the residual stream are always float32."""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from stoker.train.models.layout import Layout

Precision = Literal["fp32", "bf16"]
Kernel = Literal["plain", "cudnn", "pallas"]
Pair = tuple[jax.Array, jax.Array]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _bf16_product(spec: str, amx: bool, a: jax.Array, b: jax.Array) -> jax.Array:
    return _bf16_forward(spec, amx, a, b)[0]


def _bf16_forward(spec: str, amx: bool, a: jax.Array, b: jax.Array) -> tuple[jax.Array, Pair]:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    if not amx:
        return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32), (a, b)
    # XLA hands a product to AMX only if its result is bf16 too. Without the barrier it folds a following
    # `* scale + mask` into the oneDNN call, and gets the two in the wrong order.
    return jax.lax.optimization_barrier(jnp.einsum(spec, a, b)).astype(jnp.float32), (a, b)


def _bf16_backward(spec: str, amx: bool, kept: Pair, gradient: jax.Array) -> Pair:
    left, right, out = spec.replace("->", ",").split(",")
    return (
        _bf16_forward(f"{out},{right}->{left}", amx, gradient, kept[1])[0],
        _bf16_forward(f"{left},{out}->{right}", amx, kept[0], gradient)[0],
    )


_bf16_product.defvjp(_bf16_forward, _bf16_backward)


@dataclass(frozen=True)
class Compute:
    precision: Precision = "fp32"
    platform: str = "cpu"
    attention: Kernel = "plain"
    amx: bool = False  # Intel's matrix unit
    layout: Layout = field(default_factory=Layout)

    def product(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """An einsum of two arrays at this precision."""
        if self.precision == "fp32":  # without "highest", GPUs and TPUs quietly drop bits of the mantissa
            return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")
        if self.platform == "cpu":  # CPUs multiply bf16 quickly but do all else in float32, so results stay float32
            return _bf16_product(spec, self.amx, a, b)
        return jnp.einsum(spec, a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
