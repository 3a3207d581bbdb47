"""Two promises of a user's model that nothing else would show to be broken: its loss falls all the same."""

import jax
import numpy as np

from stoker.common.errors import UserError
from stoker.train.models.compute import Compute
from stoker.train.models.gpt import mixes_only_by_attention
from stoker.train.models.weights import filled
from stoker.train.tasks.base import Task
from stoker.train.tasks.registry import reconfigured

_TOKENS, _VOCAB = 8, 32


def _differ(one: jax.Array, other: jax.Array) -> bool:
    return bool(np.abs(np.subtract(one, other)).max() > 1e-3 * np.abs(other).max())


def check_own_model(task: Task) -> list[tuple[str, str]]:
    """On one small layer. Gives notes for the record."""
    config = task.config
    if config.own_code.keys() <= {"task"} or config.model.context < _TOKENS:
        return []
    name = config.model.block if config.model.own_block else config.model.architecture
    small = {
        "model.layers": 1,
        "model.context": _TOKENS,
        "model.max_context": None,
        "model.vocab": _VOCAB,
        "lora.rank": 0,
    }
    rng, half = np.random.default_rng(0), _TOKENS // 2
    tokens = np.arange(_TOKENS)[None]
    try:
        task = reconfigured(task, small)
        # With noise, because a weight that starts at 0 would hide its part.
        weights = {key: array + rng.normal(0, 0.02, array.shape).astype(np.float32) for key, array in task.drawn()}
        model = filled(task.abstract(), weights)
        run = jax.jit(lambda model, inputs, *more: model.features(inputs, Compute(), None, *more)[0])
        packed = [tokens % half] if mixes_only_by_attention(model) else []
        plain, other_end, other_start = (
            run(model, inputs, *packed)
            for inputs in (tokens, tokens + _TOKENS * (tokens >= half - 1), tokens + _TOKENS * (tokens < half))
        )
    except Exception:  # it may need its full size. If it is at fault, the first step says so better
        return []
    if _differ(other_end[: half - 1], plain[: half - 1]):
        return [("sees-ahead", f"In {name}, a token's result depends on later tokens, so its loss will be too low.")]
    if packed and _differ(other_start[half:], plain[half:]):
        raise UserError(
            f"{name} says kv_cache = True, and its tokens also meet outside context.attend. That would spoil its "
            "samples. Remove that line."
        )
    return []
