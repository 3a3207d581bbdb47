"""The parts of a transformer other than attention. Activations are [tokens, features], the shape of one matmul."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stoker.train.models.compute import Compute
from stoker.train.named_arrays import named

NORM_EPSILON = 1e-5

# Makes one parameter from its shape, mean and standard deviation. It may return a mere shape, to allocate nothing.
Initializer = Callable[[tuple[int, ...], float, float], Any]


def drawn(create: Callable[[Initializer], Any], seed: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """A model's new weights by name, one at a time. NumPy compiles nothing, and draws the same for any device."""
    recipes: list[tuple[tuple[int, ...], float, float]] = []

    def next_number(shape: tuple[int, ...], mean: float, std: float) -> int:
        recipes.append((shape, mean, std))
        return len(recipes) - 1

    names = {number: name for name, number in named(create(next_number)).items()}
    rng = np.random.default_rng(seed)
    for number, (shape, mean, std) in enumerate(recipes):
        yield names[number], np.asarray(rng.standard_normal(shape, np.float32) * std + mean)


class Linear(eqx.Module):
    """It widens the stream to heads or hidden units, or `narrows` those to the stream."""

    weight: jax.Array  # [inputs, outputs]
    bias: jax.Array | None
    narrows: bool = eqx.field(static=True, default=False)
    parts: int = eqx.field(static=True, default=1)  # layers that share the matrix, side by side

    @classmethod
    def create(
        cls, make: Initializer, inputs: int, outputs: int, std: float, narrows: bool = False, parts: int = 1
    ) -> Self:
        return cls(make((inputs, parts * outputs), 0.0, std), make((parts * outputs,), 0.0, 0.0), narrows, parts)

    def biased(self, y: jax.Array) -> jax.Array:
        return y if self.bias is None else y + self.bias.astype(y.dtype)

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        if self.narrows:
            return self.biased(compute.layout.narrow(x, self.weight, compute.product))
        return widened(x, [self], compute)[0]


def widened(x: jax.Array, layers: Sequence[Linear], compute: Compute) -> list[jax.Array]:
    """The result of each part of each layer. Layers that read one input go together, so that it travels once."""
    results = compute.layout.widen(x, [layer.weight for layer in layers], compute.product)
    pairs = zip(layers, results, strict=True)
    return [part for layer, y in pairs for part in compute.layout.parts(layer.biased(y), layer.parts)]


@jax.custom_vjp
def standardize(x: jax.Array) -> jax.Array:
    """Zero mean and unit variance. The closed-form gradient takes fewer passes over memory than the derived one."""
    return _standardize_forward(x)[0]


def _standardize_forward(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + NORM_EPSILON)
    return centred * scale, (centred * scale, scale)


def _standardize_backward(kept: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array]:
    y, scale = kept
    return (scale * (gradient - gradient.mean(-1, keepdims=True) - y * (gradient * y).mean(-1, keepdims=True)),)


standardize.defvjp(_standardize_forward, _standardize_backward)


class LayerNorm(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    @classmethod
    def create(cls, make: Initializer, width: int) -> Self:
        return cls(make((width,), 1.0, 0.0), make((width,), 0.0, 0.0))

    def __call__(self, x: jax.Array) -> jax.Array:
        return standardize(x) * self.weight + self.bias


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    return _unit_rms_forward(x, epsilon)[0]


def _unit_rms_forward(x: jax.Array, epsilon: float) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
    return x * scale, (x * scale, scale)


def _unit_rms_backward(epsilon: float, kept: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array]:
    y, scale = kept
    return (scale * (gradient - y * (gradient * y).mean(-1, keepdims=True)),)


unit_rms.defvjp(_unit_rms_forward, _unit_rms_backward)


class RMSNorm(eqx.Module):
    weight: jax.Array
    epsilon: float = eqx.field(static=True)

    @classmethod
    def create(cls, make: Initializer, width: int, epsilon: float) -> Self:
        return cls(make((width,), 1.0, 0.0), epsilon)

    def __call__(self, x: jax.Array) -> jax.Array:
        return (unit_rms(x.astype(jnp.float32), self.epsilon) * self.weight).astype(x.dtype)


@jax.checkpoint
def gelu(x: jax.Array) -> jax.Array:
    """GPT-2's tanh form. Working it out again for the gradient is cheaper than keeping its four intermediates."""
    return jax.nn.gelu(x, approximate=True)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
