"""A task's scores on held-out examples."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from stoker.common.errors import UserError
from stoker.train import hardware
from stoker.train.config import Config, MeshConfig, flat_values
from stoker.train.config_loading import build_config, parse_overrides
from stoker.train.data.batches import Examples, eval_windows
from stoker.train.data.cache import tokenized
from stoker.train.data.dataset import load_dataset
from stoker.train.data.sources import find_files
from stoker.train.parallel.placement import Placement
from stoker.train.programs import Programs
from stoker.train.tasks.base import Task
from stoker.train.tasks.choosing import task_for
from stoker.train.tasks.language import LanguageTask, TextData
from stoker.train.trained import Trained

_KEYS_THAT_APPLY = (
    "task",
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
    programs: Programs, model: Any, examples: Examples, cancelled: Callable[[], bool] = lambda: False
) -> dict[str, float]:
    """The readings, or none if it was cancelled. The last batch is filled up, so one compiled shape serves all."""
    at_once, count, parts = programs.placement.division.sequences_a_round, len(examples), []
    for start in range(0, count, at_once):
        if cancelled():
            return {}
        indices = np.minimum(np.arange(start, start + at_once), count - 1)
        batch = programs.batch(at_once, lambda rows, indices=indices: examples[indices[rows]])  # type: ignore[misc]
        parts.append(programs.score_step(model, batch, np.int32(count - start)))
        jax.block_until_ready(parts[-2:-1])  # one batch is ahead, and no more
    sums = jax.tree.map(lambda *each: np.sum(each, 0, np.float64), *jax.device_get(parts))
    return {f"eval/{name}": value for name, value in programs.placement.task.evaluation(sums, examples).items()}


def _open_held_out(task: Task, trained: Trained) -> Examples | None:
    config = task.config
    if not isinstance(task, LanguageTask):
        task.open(None)
        return task.data.held_out
    if config.data.val_path:  # which needs no training text
        tokens = tokenized(find_files(config.data.val_path, "data.path"), config.data.field, trained.tokenizer).tokens
    else:
        tokens = load_dataset(config, trained.tokenizer).held_out if config.data.path else np.empty(0, np.uint8)
    task.data = TextData(tokens, tokenizer=trained.tokenizer)
    return eval_windows(tokens, config.model.context, config.eval.max_tokens) if len(tokens) > 1 else None


def evaluate_trained(trained: Trained, overrides: Sequence[str]) -> dict[str, float]:
    """On the data that the run held out. Data that is named here is used whole, unless a fraction is given too."""
    given = parse_overrides(overrides)
    if idle := [key for key in given if key not in _KEYS_THAT_APPLY]:
        raise UserError(f"{idle[0]} has no bearing on an evaluation. These do: {', '.join(_KEYS_THAT_APPLY)}")
    if "data.path" in given:
        given.setdefault("data.val_path", None if "data.val_fraction" in given else given["data.path"])
    config: Config = build_config(flat_values(trained.config) | given)
    if (examples := _open_held_out(task := task_for(config), trained)) is None:
        what = "text" if config.task == "language" else "held-out data"
        raise UserError(f"There is no {what} to evaluate on. Name some with data.path=FILE.")
    at_once = min(config.sequences_at_once, len(examples))
    alone = config.model_copy(update={"mesh": MeshConfig(data=1), "batch": at_once, "micro_batch": None})
    programs = Programs(Placement(alone, jax.local_devices(), task), hardware.compute_for(config))
    readings = evaluate(programs, trained.model, examples)
    if isinstance(task, LanguageTask):
        return readings | {"eval/tokens": int(np.count_nonzero(np.asarray(examples)[:, 1:] >= 0))}
    return readings | {"eval/examples": len(examples)}
