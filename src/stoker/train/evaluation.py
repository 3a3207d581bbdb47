"""Loss, perplexity and bits per byte on held-out text."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.common.errors import UserError
from stoker.train import hardware
from stoker.train.compiled import Compiled
from stoker.train.config import flat_values
from stoker.train.config_loading import build_config, parse_overrides
from stoker.train.data.batches import Batch, EvalSet
from stoker.train.data.cache import tokenized
from stoker.train.data.dataset import eval_set, load_dataset
from stoker.train.data.sources import find_files
from stoker.train.models.gpt import GPT
from stoker.train.step import score_batch
from stoker.train.trained import Trained

_KEYS_THAT_APPLY = (
    "data.path",
    "data.val_path",
    "data.val_fraction",
    "data.field",
    "eval.max_tokens",
    "precision",
    "batch",
    "micro_batch",
)


def evaluate(
    score: Callable[[GPT, Batch], Any],
    model: GPT,
    data: EvalSet,
    at_once: int,
    cancelled: Callable[[], bool] = lambda: False,
) -> dict[str, float]:
    """The readings, or none if it was cancelled. The last batch is padded, so one compiled shape serves all."""
    padded = np.pad(data.windows, ((0, -len(data.windows) % at_once), (0, 0)), constant_values=-1)
    totals, in_flight = np.zeros(3), np.zeros(3)
    for batch in padded.reshape(-1, at_once, padded.shape[1]):
        if cancelled():
            return {}
        finished, in_flight = in_flight, score(model, batch)
        totals += np.asarray(finished)
    nats, right, count = (totals + np.asarray(in_flight)).tolist()
    loss = nats / count
    return {
        "eval/loss": loss,
        "eval/perplexity": math.inf if loss > 700 else math.exp(loss),
        "eval/bits_per_byte": nats / math.log(2) / max(1, data.target_bytes),
        "eval/accuracy": right / count,
    }


def evaluate_trained(trained: Trained, overrides: Sequence[str]) -> dict[str, float]:
    """On the text that the run held out. Text that is named here is used whole, unless a fraction is given too."""
    given = parse_overrides(overrides)
    if idle := [key for key in given if key not in _KEYS_THAT_APPLY]:
        raise UserError(f"{idle[0]} has no bearing on an evaluation. These do: {', '.join(_KEYS_THAT_APPLY)}")
    if "data.path" in given:
        given.setdefault("data.val_path", None if "data.val_fraction" in given else given["data.path"])
    config = build_config(flat_values(trained.config) | given)
    if config.data.val_path:
        tokens = tokenized(find_files(config.data.val_path, "data.path"), config.data.field, trained.tokenizer).tokens
    else:
        tokens = load_dataset(config, trained.tokenizer).held_out if config.data.path else np.empty(0, np.uint8)
    if len(tokens) < 2:
        raise UserError("There is no text to evaluate on. Name some with data.path=FILE.")
    data = eval_set(tokens, trained.tokenizer, config)
    compute = hardware.compute_for(config)
    score = Compiled(partial(score_batch, compute=compute), compute)
    readings = evaluate(score, trained.model, data, min(config.sequences_at_once, len(data.windows)))
    return readings | {"eval/tokens": int(np.count_nonzero(data.windows[:, 1:] >= 0))}
