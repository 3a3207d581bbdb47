"""What a layer of the reversible mixer is made of. Each takes and gives [batch, length, width]."""

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp

from stoker.train.models.compute import Compute
from stoker.train.models.layers import LayerNorm, normed
from stoker.train.models.weights import Initializer

_LEAK = 0.02


def _activated(norm: LayerNorm, x: jax.Array, compute: Compute) -> jax.Array:
    return jax.nn.leaky_relu(normed(norm, x, compute), _LEAK)


class Convolution(eqx.Module):
    """Causal. Its taps are the rows of one matrix, so that Shampoo sees how they vary together."""

    weight: jax.Array  # [kernel * inputs, outputs], the earliest tap first

    def __init__(self, make: Initializer, inputs: int, outputs: int, kernel: int) -> None:
        self.weight = make((kernel * inputs, outputs), 0.0, (kernel * inputs) ** -0.5)

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        taps = compute.rounded(self.weight).reshape(-1, x.shape[2], self.weight.shape[1])
        return jax.lax.conv_general_dilated(
            compute.rounded(x),
            taps,
            window_strides=(1,),
            padding=[(len(taps) - 1, 0)],
            dimension_numbers=("NWC", "WIO", "NWC"),
            precision="highest" if compute.precision == "fp32" else None,
        ).astype(compute.activations)


class Convolutions(eqx.Module):
    convolutions: list[Convolution]
    norms: list[LayerNorm]  # between them

    def __init__(self, make: Initializer, widths: Sequence[int], kernels: Sequence[int]) -> None:
        shapes = zip(pairwise(widths), kernels, strict=True)
        self.convolutions = [Convolution(make, inputs, outputs, kernel) for (inputs, outputs), kernel in shapes]
        self.norms = [LayerNorm(make, width) for width in widths[1:-1]]

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        x = self.convolutions[0](x, compute)
        for norm, convolution in zip(self.norms, self.convolutions[1:], strict=True):
            x = convolution(_activated(norm, x, compute), compute)
        return x


class Mixer(eqx.Module):
    """Two lower-triangular matrices over positions, which all channels share.

    A longer sequence is folded into rows of `size`. Either neighbours are mixed, within a row, or those that are
    `stride` apart.
    """

    first: jax.Array  # [size, size], of which the part above the diagonal is not used
    norm: LayerNorm
    second: jax.Array
    stride: int = eqx.field(static=True)

    def __init__(self, make: Initializer, width: int, size: int, stride: int) -> None:
        self.first = make((size, size), 0.0, size**-0.5)
        self.norm = LayerNorm(make, width)
        self.second = make((size, size), 0.0, size**-0.5)
        self.stride = stride

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        batch, length, width = x.shape
        size = min(len(self.first), -(-length // self.stride))  # a short sequence needs only a corner
        padded = jnp.pad(x, ((0, 0), (0, -length % (size * self.stride)), (0, 0)))

        def mixed(matrix: jax.Array, x: jax.Array) -> jax.Array:
            return compute.product("qk,bksc->bqsc", jnp.tril(matrix[:size, :size]), x)

        x = mixed(self.first, padded.reshape(-1, size, self.stride, width))
        x = mixed(self.second, _activated(self.norm, x, compute))
        return x.reshape(batch, -1, width)[:, :length]
