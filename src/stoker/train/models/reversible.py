"""A reversible residual stream (Gomez et al., 2017): the backward pass recovers each input from the outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from stoker.train.models.compute import Compute, Extras, Pair, Passed, Reach, RunBlock, RunBlocks, mean_over_layers
from stoker.train.models.gpt import GPT

Sublayer = Callable[[Any, Any, jax.Array], Passed]  # from weights, what needs no gradient, and one stream


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def reversible(f: Sublayer, weights: Sequence[Any], fixed: Sequence[Any], streams: Pair) -> tuple[Pair, list[Extras]]:
    """Each sublayer maps (a, b) to (b, a + f(b)). Only the last pair is kept, however many there are."""
    (a, b), extras = streams, []
    for own, given in zip(weights, fixed, strict=True):
        y, more = f(own, given, b)
        a, b = b, a + y
        extras.append(more)
    return (a, b), extras


def _forward(f: Sublayer, weights: Sequence[Any], fixed: Sequence[Any], streams: Pair) -> tuple[Any, Any]:
    streams, extras = reversible(f, weights, fixed, streams)
    return (streams, extras), (weights, fixed, streams)


def _backward(f: Sublayer, kept: Any, gradients: Any) -> tuple[Any, ...]:
    weights, fixed, (a, b) = kept
    (of_a, of_b), of_extras = gradients
    of_weights = []
    for own, given, of_more in reversed(list(zip(weights, fixed, of_extras, strict=True))):
        (y, _), pull_back = jax.vjp(lambda own, x, given=given: f(own, given, x), own, a)
        of_own, through_f = pull_back((of_b, of_more))
        a, b, of_a, of_b, of_own = jax.lax.optimization_barrier((b - y, a, of_b, of_a + through_f, of_own))
        of_weights.append(of_own)
    return of_weights[::-1], None, (of_a, of_b)


reversible.defvjp(_forward, _backward)


def _through_blocks(run: RunBlock, blocks: Sequence[Any], x: jax.Array, reach: Reach, keys: jax.Array | None) -> Passed:
    def added(block: Any, given: Any, x: jax.Array) -> Passed:
        y, extras = run(block, x, *given)
        return y - x, extras

    fixed = [(reach, None if keys is None else keys[layer], layer) for layer in range(len(blocks))]
    (a, b), extras = reversible(added, blocks, fixed, (x, x))
    return a + b, mean_over_layers(extras)


class ReversibleGPT(GPT):
    """Each block reads one stream, and what it would add to that goes to the other."""

    def through_blocks(self, compute: Compute) -> RunBlocks:
        return _through_blocks
