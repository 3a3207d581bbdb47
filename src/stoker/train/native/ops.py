"""The kernels as JAX functions, with their gradients. Arrays are float32 or bf16, and sums are always float32."""

from collections import OrderedDict, defaultdict
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from stoker.train.config.schema import OptimConfig


def call(name: str, results: Any, *arrays: jax.Array, reuse: dict[int, int] | None = None, **settings: float) -> Any:
    """`reuse` maps an argument's number to that of the result which overwrites it."""
    function: Any = jax.ffi.ffi_call(f"stoker_{name}", results, vmap_method="sequential", input_output_aliases=reuse)
    return function(*arrays, **{key: np.float32(value) for key, value in settings.items()})


def like(array: jax.Array, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, dtype or array.dtype)


def matmul(
    spec: str,
    a: jax.Array,
    b: jax.Array,
    bf16: bool,
    dtype: Any,
    bias: jax.Array | None = None,
    addend: jax.Array | None = None,
    in_place: bool = False,
) -> jax.Array:
    """An einsum of two matrices, or of two stacks of them, plus a bias for each column and an addend.

    With `in_place`, the result takes the memory of the addend, which nothing else should need.
    """
    left, right, out = spec.replace("->", ",").split(",")
    if out[-2] not in left:
        a, b, left, right = b, a, right, left
    result = jax.ShapeDtypeStruct((*a.shape[:-2], a.shape[left.index(out[-2])], b.shape[right.index(out[-1])]), dtype)
    product: jax.Array = call(
        "matmul",
        result,
        *(array for array in (a, b, bias, addend) if array is not None),
        reuse={2: 0} if in_place and addend is not None and bias is None else None,
        a_along_rows=left[-1] not in out,
        b_along_rows=right[-1] not in out,
        has_bias=bias is not None,
        has_addend=addend is not None,
        bf16=bf16,
    )
    return product


Layer = tuple[jax.Array, jax.Array | None]  # a weight of [inputs, outputs], and a bias


@jax.custom_vjp
def linear(x: jax.Array, layers: list[Layer], stream: jax.Array | None = None) -> list[jax.Array]:
    """Each layer's result, at the precision of `x`. With a `stream`, that plus the one layer's result."""
    bf16, dtype = x.dtype == jnp.bfloat16, x.dtype if stream is None else stream.dtype
    return [matmul("ti,io->to", x, weight, bf16, dtype, bias, stream) for weight, bias in layers]


def _linear_forward(x: jax.Array, layers: list[Layer], stream: jax.Array | None) -> tuple[Any, Any]:
    return linear(x, layers, stream), (x, layers, None if stream is None else ())


def _linear_backward(kept: tuple[Any, ...], gradients: list[jax.Array]) -> tuple[Any, ...]:
    x, layers, stream = kept
    arrays, results = [x], [like(x)]
    for (weight, bias), gradient in zip(layers, gradients, strict=True):
        arrays += [weight, gradient]
        results += [like(weight), jax.ShapeDtypeStruct((0,), jnp.float32) if bias is None else like(bias)]
    of_x, *found = call("linear_backward", results, *arrays, bf16=x.dtype == jnp.bfloat16)
    of_layers = [(found[2 * at], None if bias is None else found[2 * at + 1]) for at, (_, bias) in enumerate(layers)]
    return of_x, of_layers, None if stream is None else gradients[0]


linear.defvjp(_linear_forward, _linear_backward)


Factors = tuple[jax.Array, jax.Array] | None  # an adapter's, if the layer has one


def _lora_arguments(x: jax.Array, layers: list[Layer], factors: list[Factors]) -> tuple[jax.Array, list[jax.Array]]:
    """The first factors side by side, so that `x` is read once, and each layer's second. What is absent is empty."""
    firsts = [own[0] for own in factors if own] or [jnp.zeros((x.shape[1], 0))]
    seconds = [own[1] if own else jnp.zeros((0, layer[0].shape[1])) for layer, own in zip(layers, factors, strict=True)]
    return jnp.concatenate(firsts, axis=1), seconds


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def frozen_linear(
    scale: float, x: jax.Array, layers: list[Layer], factors: list[Factors], stream: jax.Array | None
) -> list[jax.Array]:
    """As `linear`, plus `scale * x @ a @ b`. The layers' own weights get no gradient."""
    results: list[jax.Array] = _frozen_forward(scale, x, layers, factors, stream)[0]
    return results


def _frozen_forward(scale: float, x: jax.Array, layers: list[Layer], factors: list[Factors], stream: Any) -> Any:
    firsts, seconds = _lora_arguments(x, layers, factors)
    arrays, results = [x, firsts], [jax.ShapeDtypeStruct((len(x), firsts.shape[1]), x.dtype)]
    for (weight, bias), second in zip(layers, seconds, strict=True):
        arrays += [weight, jnp.zeros(0) if bias is None else bias, second]
        results.append(jax.ShapeDtypeStruct((len(x), weight.shape[1]), x.dtype if stream is None else stream.dtype))
    if stream is not None:
        arrays.append(stream)
    low, *ys = call("lora", results, *arrays, scale=scale, bf16=x.dtype == jnp.bfloat16)
    return ys, (x, low, layers, factors, None if stream is None else ())


def _frozen_backward(scale: float, kept: tuple[Any, ...], gradients: list[jax.Array]) -> tuple[Any, ...]:
    x, low, layers, factors, stream = kept
    firsts, seconds = _lora_arguments(x, layers, factors)
    arrays, results = [x, firsts, low], [like(x), like(firsts), like(low)]
    for (weight, _), second, gradient in zip(layers, seconds, gradients, strict=True):
        arrays += [weight, second, gradient]
        results.append(like(second))
    of_x, of_firsts, _, *of_seconds = call("lora_backward", results, *arrays, scale=scale, bf16=x.dtype == jnp.bfloat16)
    of_firsts = jnp.split(of_firsts, np.cumsum([len(second) for second in seconds[:-1]], dtype=int), axis=1)
    of_factors = [(a, b) if len(b) else None for a, b in zip(of_firsts, of_seconds, strict=True)]
    return of_x, None, of_factors, None if stream is None else gradients[0]


frozen_linear.defvjp(_frozen_forward, _frozen_backward)


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    reach: jax.Array | None = None,
    joined: bool = False,
    causal: bool = True,
) -> jax.Array:
    """On [batch, positions, heads, head width], at the precision of `v`. A `reach` is only for causal attention.

    They are `joined` if one layer made all three side by side. XLA then sees through joining them, and copies nothing.
    """
    batch, length, heads, width = q.shape
    settings: dict[str, Any] = {"length": length, "heads": heads, "key_heads": k.shape[2], "width": width}
    settings |= {"scale": scale, "joined": joined, "causal": causal, "bf16": v.dtype == jnp.bfloat16}

    result = jax.ShapeDtypeStruct((batch * length, heads * width), v.dtype)

    @jax.custom_vjp
    def mixed(reach: jax.Array, qkv: list[jax.Array]) -> Any:
        return call("attention", result, reach, *qkv, **settings)

    def backward(kept: Any, gradient: jax.Array) -> Any:
        reach, qkv = kept
        return None, list(call("attention_backward", list(map(like, qkv)), reach, *qkv, gradient, **settings))

    mixed.defvjp(lambda *given: (mixed(*given), given), backward)
    qkv = [x.reshape(batch * length, -1).astype(v.dtype) for x in (q, k, v)]
    reach = jnp.zeros(0, jnp.int32) if reach is None else reach
    return jnp.reshape(mixed(reach, [jnp.concatenate(qkv, axis=1)] if joined else qkv), q.shape)


class NormKind(NamedTuple):
    epsilon: float
    centre: bool  # LayerNorm, whose second weights are the bias
    length: int  # of a sequence, for RMSNorm whose second weights take the row before; else 0
    dtype: Any  # of the result
    passes_on: bool  # also gives `x` back, so that the residual stream's gradient is added in the same pass


def _norm_call(name: str, kind: NormKind, results: Any, x: jax.Array, weight: Any, second: Any, *more: Any) -> Any:
    arrays = x, weight, weight if second is None else second, *more
    return call(name, results, *arrays, epsilon=kind.epsilon, centre=kind.centre, length=kind.length)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def norm(kind: NormKind, x: jax.Array, weight: jax.Array, second: jax.Array | None) -> list[jax.Array]:
    y = _norm_call("norm", kind, like(x, kind.dtype), x, weight, second)
    return [y, x] if kind.passes_on else [y]


def _norm_backward(kind: NormKind, kept: Any, gradients: list[jax.Array]) -> tuple[Any, ...]:
    x, weight, second = kept
    results = like(x), jax.ShapeDtypeStruct((2, len(weight)), jnp.float32)
    of_x, of_weights = _norm_call("norm_backward", kind, results, *kept, *gradients)
    return of_x, of_weights[0], None if second is None else of_weights[1]


norm.defvjp(lambda kind, *arguments: (norm(kind, *arguments), arguments), _norm_backward)


@jax.custom_vjp
def rotate(x: jax.Array, by: tuple[jax.Array, jax.Array]) -> jax.Array:
    """[batch, positions, heads, head width] by the cosines and sines of each position, which get no gradient."""
    turned: jax.Array = call("rotate", like(x), x, *by, sign=1)
    return turned


rotate.defvjp(
    lambda x, by: (rotate(x, by), by),
    lambda by, gradient: (call("rotate", like(gradient), gradient, *by, sign=-1), None),
)


@jax.custom_vjp
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    y: jax.Array = call("swiglu", like(gate), gate, up)
    return y


swiglu.defvjp(
    lambda gate, up: (swiglu(gate, up), (gate, up)),
    lambda kept, gradient: tuple(call("swiglu_backward", [like(gradient)] * 2, *kept, gradient, reuse={2: 0})),
)


@jax.custom_vjp
def gelu(x: jax.Array) -> jax.Array:
    y: jax.Array = call("gelu", like(x), x)
    return y


gelu.defvjp(lambda x: (gelu(x), x), lambda x, gradient: (call("gelu_backward", like(x), x, gradient, reuse={1: 0}),))


def cross_entropy(logits: jax.Array, targets: jax.Array, weight: float, z_loss: float) -> tuple[jax.Array, jax.Array]:
    """The scores as [3, tokens], and the gradient in the logits' place."""
    results = jax.ShapeDtypeStruct((3, len(logits)), jnp.float32), like(logits)
    scores, gradient = call("cross_entropy", results, logits, targets, reuse={0: 1}, weight=weight, z_loss=z_loss)
    return scores, gradient


class Update(NamedTuple):
    model: Any
    optimizer: Any
    moved: jax.Array  # each matrix's sum of squares of its update
    held: jax.Array  # and of its old weights


def can_update(config: OptimConfig, model: Any) -> bool:
    plain = all(leaf.ndim <= 2 and leaf.size and leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(model))
    return plain and config.name in ("adamw", "muon") and not config.adaptive_clip


def _sums(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, 2), jnp.float32)


def gradient_norm(grads: Any) -> jax.Array:
    leaves = jax.tree.leaves(grads)
    return jnp.sqrt(call("squares", _sums(len(leaves)), *leaves).sum())


def _adamw(step: jax.Array, arrays: list[tuple[jax.Array, ...]]) -> tuple[jax.Array, list[tuple[jax.Array, ...]]]:
    """From each array's gradient, weights and two moments to the last three."""
    results = [_sums(len(arrays)), *(like(one) for own in arrays for one in own[1:])]
    reuse = {2 + 4 * i + part: 1 + 3 * i + part for i in range(len(arrays)) for part in range(3)}
    sums, *new = call("adamw", results, step, *(one for own in arrays for one in own), reuse=reuse)
    return sums, [tuple(new[at : at + 3]) for at in range(0, len(new), 3)]


def _muon(step: jax.Array, momenta: jax.Array, arrays: list[tuple[jax.Array, jax.Array]], bf16: bool) -> Any:
    """From the gradients and weights of one shape to their sums, the stack of momenta and each one's weights."""
    results = [_sums(len(arrays)), like(momenta), *(like(weights) for _, weights in arrays)]
    reuse = {1: 1} | {3 + 2 * i: 2 + i for i in range(len(arrays))}
    return call("muon", results, step, momenta, *(one for own in arrays for one in own), reuse=reuse, bf16=bf16)


def update(
    config: OptimConfig, model: Any, state: Any, grads: Any, clip: Any, rate: Any, finite: jax.Array, bf16: bool
) -> Update:
    """AdamW's or Muon's whole chain in place, on the state that it keeps in Optax.

    Gradients are first multiplied by `clip`. Nothing changes unless the step is `finite`.
    """
    direction, *stateless = state
    weights = jax.tree.leaves(model)
    tree: Any = jax.tree.structure(model)
    adam = direction["adam"] if config.name == "adamw" else direction["muon"].adam
    gradients, first, second = (tree.flatten_up_to(each) for each in (grads, adam.mu, adam.nu))
    count, b1, b2 = optax.safe_increment(adam.count), config.beta1, config.beta2
    de_bias = (1 - b1**count, 1 - b2**count, 1 - b1 ** (count + 1))
    step = jnp.array([finite, clip, rate, b1, b2, config.eps, config.weight_decay, *de_bias], jnp.float32)
    count = jnp.where(finite, count, adam.count)

    own = [at for at, moment in enumerate(first) if moment is not None]
    sums, results = _adamw(step, [(gradients[at], weights[at], first[at], second[at]) for at in own])
    for at, result in zip(own, results, strict=True):
        weights[at], first[at], second[at] = result
    matrix_sums = [sums[jnp.array([row for row, at in enumerate(own) if weights[at].ndim > 1], int)]]
    adam = optax.ScaleByAdamState(count, tree.unflatten(first), tree.unflatten(second))
    if config.name == "adamw":
        direction = OrderedDict(adam=adam)
    else:
        stacks, muon = defaultdict(list), direction["muon"].muon
        for at, moment in enumerate(first):
            if moment is None:
                stacks["x".join(map(str, weights[at].shape))].append(at)
        momenta = {}
        for name, own in stacks.items():
            arrays = [(gradients[at], weights[at]) for at in own]
            sums, momenta[name], *moved = _muon(step, muon.mu[name], arrays, bf16)
            matrix_sums.append(sums)
            for at, new in zip(own, moved, strict=True):
                weights[at] = new
        muon = muon._replace(count=count, mu=momenta)
        direction = OrderedDict(muon=direction["muon"]._replace(adam=adam, muon=muon))
    of_directions, of_weights = jnp.concatenate(matrix_sums).T
    return Update(tree.unflatten(weights), (direction, *stateless), rate**2 * of_directions, of_weights)
