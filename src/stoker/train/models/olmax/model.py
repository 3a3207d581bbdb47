"""Convolutions and mixers on a reversible stream, with no attention and no embedding of the position."""

from functools import partial
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
from pydantic import Field

from stoker.train.config import schema
from stoker.train.config.schema import ModelConfig
from stoker.train.models.compute import Compute, Passed
from stoker.train.models.gpt import LanguageModel
from stoker.train.models.layers import LayerNorm, normed
from stoker.train.models.olmax.sublayers import Convolutions, Mixer
from stoker.train.models.reversible import reversible
from stoker.train.models.weights import Initializer

_PAIR_KERNELS, _BOTTLENECK_KERNELS = (5, 5), (25, 49, 25)


class Sublayer(eqx.Module):
    before: LayerNorm
    inner: Convolutions | Mixer
    after: LayerNorm

    def __init__(self, make: Initializer, config: ModelConfig, inner: Convolutions | Mixer) -> None:
        self.before = LayerNorm(make, config.width)
        self.inner = inner
        self.after = LayerNorm(
            make, config.width, (4 * config.layers) ** -0.5
        )  # all together as large as the embedding


# Under jit, sublayers of one kind are traced and differentiated once.
@partial(jax.jit, static_argnums=0)
def _added(compute: Compute, sublayer: Sublayer, _: None, x: jax.Array) -> Passed:
    y = sublayer.inner(normed(sublayer.before, x, compute), compute)
    return normed(sublayer.after, y, compute).astype(jnp.float32), {}


def strides(size: int, context: int) -> list[int]:
    """1, `size`, `size` squared and so on, until together they reach across the context."""
    found = [1]
    while found[-1] * size < context:
        found.append(found[-1] * size)
    return found


class Olmax(LanguageModel):
    tokens: jax.Array  # [vocab, width]
    blocks: list[list[Sublayer]]
    norm: LayerNorm
    head: jax.Array  # [vocab, width]

    class Options(schema.Options):
        mixer_size: Annotated[schema.Count, Field(ge=2)] = 64

    def __init__(self, make: Initializer, config: ModelConfig, options: Options) -> None:
        super().__init__(make, config, options)
        assert config.vocab is not None
        width, half = config.width, max(1, config.width // 2)
        turns = strides(options.mixer_size, config.full_context)

        def layer(number: int) -> list[Sublayer]:
            parts: list[Convolutions | Mixer] = [
                Convolutions(make, (width, 2 * width, width), _PAIR_KERNELS),
                Convolutions(make, (width, half, half, width), _BOTTLENECK_KERNELS),
                Convolutions(make, (width, 2 * width, width), _PAIR_KERNELS),
                Mixer(make, width, options.mixer_size, turns[number % len(turns)]),
            ]
            return [Sublayer(make, config, part) for part in parts]

        self.tokens = make((config.vocab, width), 0.0, 1.0)
        self.blocks = [layer(number) for number in range(config.layers)]
        self.norm = LayerNorm(make, width)
        self.head = make((config.vocab, width), 0.0, config.init_std)

    @property
    def table(self) -> jax.Array:
        return self.head

    def features(self, inputs: jax.Array, compute: Compute, key: jax.Array | None = None) -> Passed:
        x = compute.layout.lookup(self.tokens, inputs).astype(jnp.float32)
        sublayers = [sublayer for layer in self.blocks for sublayer in layer]
        (a, b), _ = reversible(partial(_added, compute), sublayers, [None] * len(sublayers), (x, x))
        return normed(self.norm, (a + b).reshape(inputs.size, -1), compute), {}
