"""The memory that a step needs on one device. `benchmarks/planning.py` holds it against the compiler's figure."""

from typing import NamedTuple

from stoker.train.models.attention import query_edges
from stoker.train.planning.shares import Shares


class Memory(NamedTuple):
    weights: int
    optimizer: int
    gradients: int
    working: int  # at the peak: activations, or the update's own arrays

    @property
    def total(self) -> int:
        return sum(self)


def _attention(shares: Shares) -> tuple[float, float]:
    """What it keeps for the way back beyond its inputs, and the scores among that."""
    model = shares.config.model
    if shares.compute.attention != "plain":
        return 0, 0
    edges = query_edges(model.context)
    seen = sum(edges[1:]) / (len(edges) - 1)  # keys that a query's block looks at, on average
    scores = shares.wide(model.heads * seen)
    heads = shares.wide(model.heads * model.head_size)
    copies = heads * (2 * sum(edges[1:-1]) / model.context + (len(edges) > 2))  # each block's own keys and values
    return scores * (2.25 if model.dropout else 1) + copies, scores


def _block(shares: Shares) -> tuple[float, float]:
    """What one block keeps for the way back, and what more it needs while it goes back."""
    model, compute = shares.config.model, shares.compute
    heads, hidden = shares.wide(model.heads * model.head_size), shares.wide(model.mlp_size)
    attention, scores = _attention(shares)
    operands = 2 * shares.stream + 5 * heads + hidden  # of matmuls
    before_activation = hidden * (2 if model.block == "llama" else 1)
    norms = 3 * shares.stream + 2 * heads * model.qk_norm + shares.stream * bool(model.dropout) / 2
    if compute.precision == "bf16" and compute.platform != "cpu":
        return norms + (operands + before_activation + attention) / 2 + scores / 2, max(hidden, 1.5 * scores)
    if compute.precision == "bf16":  # a CPU keeps results in float32, and the weights once more in bf16
        operands = operands * 0.7 + scores / 2 + shares.layer / 2 * (shares.mesh.replica_size == shares.mesh.pipeline)
    return norms + operands + before_activation + attention, max(2 * hidden, 1.5 * scores, 8 * shares.stream)


def _activations(shares: Shares) -> float:
    model, mesh, in_flight = shares.config.model, shares.mesh, shares.division.in_flight
    kept, scratch = _block(shares)
    held = shares.ticks * shares.layers * (shares.stream if model.recompute else kept)
    in_a_block = (
        scratch
        + (kept if model.recompute else 0)
        + shares.layer * (mesh.fsdp * mesh.cube > 1) * mesh.fsdp * mesh.cube / 2
    )
    table = shares.table * mesh.fsdp * mesh.cube**2
    logits = shares.wide(model.vocab or 0) * in_flight / mesh.pipeline
    at_the_head = 2 * logits + table * (2 if table > shares.table else 1)
    line = 3 * shares.ticks * shares.stream if mesh.pipeline > 1 else 0
    return held + line + max(in_a_block, at_the_head)


def _update(shares: Shares) -> float:
    """The update and the moments, before they replace the old ones, and the replicas' mean gradient."""
    weights, name = shares.weights, shares.config.optim.name
    mean = weights if (shares.mesh.data or 1) > 1 else 0
    if name == "adamw" and not shares.gathers_for_the_optimizer:
        return 2 * weights + mean
    return {"adamw": 1, "muon": 2, "soap": 2, "shampoo": 3}[name] * shares.whole_model + 2 * shares.blocks + mean


def memory(shares: Shares) -> Memory:
    weights, activations = shares.weights, _activations(shares)
    if shares.division.rounds == shares.mesh.pipeline == 1:  # gradients take the room that activations leave
        activations -= min(shares.layers * shares.layer, activations) * (not shares.config.model.recompute)
    return Memory(weights, shares.moments + shares.blocks, weights, round(max(activations, _update(shares))))
