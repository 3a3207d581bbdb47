"""How many parameters a model has, and how much arithmetic a token costs."""

import math
from typing import Any

import jax

from stoker.train.config import ModelConfig
from stoker.train.models.gpt import GPT


def _count(part: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(part))


def parameter_counts(config: ModelConfig) -> dict[str, int]:
    model = GPT.abstract(config.model_copy(update={"layers": 1}))
    block, layers = model.blocks[0], config.layers
    return {
        "token_embedding": _count(model.tokens),
        "position_embedding": _count(model.positions),
        "attention": layers * _count((block.qkv, block.attention_out)),
        "mlp": layers * _count((block.up, block.down)),
        "layer_norm": layers * _count((block.attention_norm, block.mlp_norm)) + _count(model.norm),
    }


def flops_per_token(config: ModelConfig) -> int:
    """Forward and backward, as in PaLM's appendix B: 6 for each weight in a matmul, and attention without its mask."""
    assert config.vocab is not None
    weights = 12 * config.layers * config.width**2 + config.vocab * config.width
    return 6 * weights + 12 * config.layers * config.width * config.context
