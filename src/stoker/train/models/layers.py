"""Linear layers, activations, dropout and norms. Activations are [tokens, features], the shape of one matmul."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from stoker.train.models.compute import Compute
from stoker.train.models.weights import Initializer
from stoker.train.native import ops

NORM_EPSILON = 1e-5


class Adapter(eqx.Module):
    """LoRA's change to a weight: `scale * a @ b`."""

    a: jax.Array  # [inputs, rank]
    b: jax.Array  # [rank, outputs]
    scale: float = eqx.field(static=True)


class Linear(eqx.Module):
    """A layer that meshes divide as Megatron does.

    It is column-parallel where it reads the stream, and `row_parallel` where it gives a result to add to the stream.
    """

    weight: jax.Array  # [inputs, parts * outputs]
    bias: jax.Array | None
    adapter: Adapter | None
    row_parallel: bool = eqx.field(static=True)
    parts: int = eqx.field(static=True)  # layers that share the matrix, side by side

    def __init__(
        self,
        make: Initializer,
        inputs: int,
        outputs: int,
        std: float,
        *,
        bias: bool = True,
        row_parallel: bool = False,
        parts: int = 1,
    ) -> None:
        self.weight = make((inputs, parts * outputs), 0.0, std)
        self.bias = make((parts * outputs,), 0.0, 0.0) if bias else None
        self.adapter = None
        self.row_parallel = row_parallel
        self.parts = parts

    @property
    def matrix(self) -> jax.Array:
        """A frozen weight may be bf16, and the layouts' gradients are float32."""
        return self.weight.astype(jnp.float32)

    def completed(self, x: jax.Array, y: jax.Array, compute: Compute) -> jax.Array:
        """From the input and its product with the weight."""
        if self.adapter is not None:
            low = self.adapter.scale * compute.product("ti,ir->tr", x, self.adapter.a)
            y = y + compute.product("tr,ro->to", low, self.adapter.b).reshape(y.shape)
        return y if self.bias is None else y + self.bias.astype(y.dtype)

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        if x.ndim != 2:
            raise ValueError(f"Linear takes [tokens, features], not an array of shape {x.shape}.")
        if self.row_parallel and "matmul" not in compute.native:
            return self.completed(x, compute.layout.row_parallel(x, self.matrix, compute.product), compute)
        return projections(x, [self], compute)[0]

    def added_to(self, stream: jax.Array, x: jax.Array, compute: Compute) -> jax.Array:
        """The stream plus this layer's result."""
        if "matmul" in compute.native:
            return _linear_by_kernel(x, [self], compute, stream)[0]
        return stream + self(x, compute)


def _linear_by_kernel(
    x: jax.Array, layers: Sequence[Linear], compute: Compute, stream: jax.Array | None = None
) -> list[jax.Array]:
    x, weights = x.astype(compute.activations), [(layer.weight, layer.bias) for layer in layers]
    adapters = [layer.adapter for layer in layers]
    if not compute.frozen and all(adapter is None for adapter in adapters):
        return ops.linear(x, weights, stream)
    factors = [None if adapter is None else (adapter.a, adapter.b) for adapter in adapters]
    scale = next((adapter.scale for adapter in adapters if adapter is not None), 0.0)
    return ops.frozen_linear(scale, x, weights, factors, stream)


def projections(x: jax.Array, layers: Sequence[Linear], compute: Compute) -> list[jax.Array]:
    """The result of each part of each column-parallel layer. They go together, so that their input travels once."""
    if "matmul" in compute.native:
        results = _linear_by_kernel(x, layers, compute)
    else:
        products = compute.layout.column_parallel(x, [layer.matrix for layer in layers], compute.product)
        results = [layer.completed(x, y, compute) for layer, y in zip(layers, products, strict=True)]
    return [part for layer, y in zip(layers, results, strict=True) for part in compute.layout.parts(y, layer.parts)]


def swiglu(gate: jax.Array, up: jax.Array, compute: Compute) -> jax.Array:
    def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
        return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)

    return ops.swiglu(gate, up) if "activation" in compute.native else jax.checkpoint(gated)(gate, up)


def gelu(x: jax.Array, compute: Compute) -> jax.Array:
    """GPT-2's tanh form. Working it out again for the gradient is cheaper than keeping its four intermediates."""
    if "activation" in compute.native:
        return ops.gelu(x)
    y: jax.Array = jax.checkpoint(lambda x: jax.nn.gelu(x.astype(jnp.float32), approximate=True).astype(x.dtype))(x)
    return y


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def standardize(x: jax.Array, epsilon: float, centre: bool) -> jax.Array:
    """Unit RMS in float32, around the mean if `centre`. The closed-form gradient keeps only `x`, and reads it less."""
    return _standardize_forward(x, epsilon, centre)[0]


def _standardize_forward(x: jax.Array, epsilon: float, centre: bool) -> tuple[jax.Array, tuple[Any, ...]]:
    exact = x.astype(jnp.float32)
    mean = exact.mean(-1, keepdims=True) if centre else 0.0
    scale = jax.lax.rsqrt(jnp.square(exact - mean).mean(-1, keepdims=True) + epsilon)
    return (exact - mean) * scale, (x, mean, scale)


def _standardize_backward(epsilon: float, centre: bool, kept: tuple[Any, ...], gradient: jax.Array) -> tuple[jax.Array]:
    x, mean, scale = kept
    y = (x.astype(jnp.float32) - mean) * scale
    along = y * (gradient * y).mean(-1, keepdims=True)
    if centre:
        along += gradient.mean(-1, keepdims=True)
    return ((scale * (gradient - along)).astype(x.dtype),)


standardize.defvjp(_standardize_forward, _standardize_backward)


class LayerNorm(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    def __init__(self, make: Initializer, width: int, scale: float = 1.0) -> None:
        self.weight = make((width,), scale, 0.0)
        self.bias = make((width,), 0.0, 0.0)

    def __call__(self, x: jax.Array) -> jax.Array:
        return standardize(x, NORM_EPSILON, True) * self.weight + self.bias


class RMSNorm(eqx.Module):
    weight: jax.Array
    epsilon: float = eqx.field(static=True)

    def __init__(self, make: Initializer, width: int, epsilon: float = NORM_EPSILON) -> None:
        self.weight = make((width,), 1.0, 0.0)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return standardize(x, self.epsilon, False) * self.weight


class ShiftedNorm(eqx.Module):
    """RMSNorm with a token shift, as in RWKV (Peng et al., 2023): each row also gets a share of the one before."""

    weight: jax.Array
    shift: jax.Array
    epsilon: float = eqx.field(static=True)

    def __init__(self, make: Initializer, width: int, epsilon: float) -> None:
        self.weight = make((width,), 1.0, 0.0)
        self.shift = make((width,), 0.5, 0.5)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array, batch: int, before: jax.Array | None, reach: jax.Array | None = None) -> jax.Array:
        unit = standardize(x, self.epsilon, False).reshape(batch, -1, x.shape[1])
        earlier = jnp.pad(unit[:, :-1], ((0, 0), (1, 0), (0, 0)))
        if before is not None:
            earlier = earlier.at[:, 0].set(standardize(before, self.epsilon, False))
        if reach is not None:
            earlier = jnp.where(reach.reshape(batch, -1, 1) > 0, earlier, 0)
        return (unit * self.weight + earlier * self.shift).reshape(x.shape)


Norm = LayerNorm | RMSNorm | ShiftedNorm


def _has_kernel(norm: Norm, compute: Compute) -> bool:
    """A user's subclass may compute something else."""
    return "norm" in compute.native and type(norm) in (LayerNorm, RMSNorm, ShiftedNorm)


def _by_kernel(norm: Norm, x: jax.Array, compute: Compute, batch: int, passes_on: bool) -> list[jax.Array]:
    if isinstance(norm, LayerNorm):
        return ops.norm(ops.NormKind(NORM_EPSILON, True, 0, compute.activations, passes_on), x, norm.weight, norm.bias)
    shift, length = (norm.shift, len(x) // batch) if isinstance(norm, ShiftedNorm) else (None, 0)
    return ops.norm(ops.NormKind(norm.epsilon, False, length, compute.activations, passes_on), x, norm.weight, shift)


@jax.named_scope("norm")
def normed(norm: LayerNorm | RMSNorm, x: jax.Array, compute: Compute) -> jax.Array:
    """In the type that a product reads."""
    if _has_kernel(norm, compute):
        return _by_kernel(norm, x, compute, 1, passes_on=False)[0]
    return norm(x).astype(compute.activations)


@jax.named_scope("norm")
def branch(
    norm: Norm,
    stream: jax.Array,
    compute: Compute,
    batch: int,
    before: jax.Array | None = None,
    reach: jax.Array | None = None,
) -> list[jax.Array]:
    """A residual branch's input, and the stream to add its result to.

    The stream holds `batch` sequences. `before` is the row that came before each, if they continue a text.
    """
    shifts_within_examples = isinstance(norm, ShiftedNorm) and reach is not None
    if _has_kernel(norm, compute) and before is None and not shifts_within_examples:
        return _by_kernel(norm, stream, compute, batch, passes_on=True)
    y = norm(stream, batch, before, reach) if isinstance(norm, ShiftedNorm) else norm(stream)
    return [y.astype(compute.activations), stream]
