"""Which metric plays which part, by its name and its readings."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from stoker.record.history import Series
from stoker.record.meaning import (
    evaluation_loss,
    is_eval,
    is_learning_rate,
    is_loss,
    is_whole_loss,
    training_loss,
    words,
)

_UNITS = {"ms": 1e-3, "us": 1e-6, "min": 60.0}
_BARE_TIME = re.compile(r"^(?:train )?(?:time|dt|seconds|sec|duration)(?: ms| s| sec)?$")
_PATTERNS = {
    "step_time": re.compile(
        r"time (?:per|within(?: train)?) (?:iteration|iter|step|batch)|^(?:perf )?step s$|^step avg"
        r"|(?:step|iter|iteration|batch) (?:time|duration|timing)|^(?:s|ms|sec) (?:it|iter|step|batch)$"
    ),
    "epoch_time": re.compile(r"^(?:epoch |elapsed )?(?:time|duration)(?: taken| per epoch)?(?: s| sec| min)?$"),
    "between_steps": re.compile(r"between (?:train )?steps"),
    "data_time": re.compile(r"^data(?: time)?(?: ms| s)?$|data ?(?:loading|loader|load|wait)? time|time data"),
    "grad_norm": re.compile(r"grad(?:ient|s)? ?norm|gnorm|^(?:norm|grad)$"),
    "loss_scale": re.compile(r"loss scale"),
    "tokens_per_s": re.compile(r"(?:tok|toks|tokens?|words) (?:per )?(?:s|sec|second)\b|^(?:\w+ )?(?:tps|wps|tgs)$"),
    "samples_per_s": re.compile(
        r"(?:samples?|img|imgs|images?|examples?|seq|sequences) (?:per )?(?:s|sec|second)\b|^ips$"
    ),
    "tokens_seen": re.compile(r"consumed tokens|tokens seen|^(?:total )?tokens$"),
    "samples_seen": re.compile(r"consumed samples|samples seen"),
    "runtime": re.compile(
        r"^(?:train )*runtime$|^train time|^(?:total |wall )?(?:elapsed|time|wall)(?: time)?(?: ms| s| sec| min)?$"
    ),
}


def _phrase(key: str) -> str:
    return " ".join(words(key))


def seconds_a_unit(key: str) -> float:
    return next((_UNITS[word] for word in words(key) if word in _UNITS), 1.0)


def only_rises(series: Series) -> bool:
    """As a running total does, apart from when it is reset."""
    steps = np.diff(series.values[:2000])
    return len(steps) > 3 and bool(np.mean(steps > 0) > 0.9)


def memory_keys(series: dict[str, Series]) -> list[str]:
    def measures_use(key: str) -> bool:
        found = set(words(key))
        return bool(found & {"mem", "memory", "rss", "vram", "ram"}) and not found & {
            "free",
            "available",
            "total",
            "reserved",
        }

    return list(filter(measures_use, series))


def find_roles(series: dict[str, Series], loss_key: str | None) -> dict[str, str | None]:
    counts = {key: len(one) for key, one in series.items()}

    def fits(role: str, pattern: re.Pattern[str], key: str) -> bool:
        if not pattern.search(_phrase(key)):
            return False
        if role in ("runtime", "tokens_seen", "samples_seen"):
            return only_rises(series[key]) or "runtime" in key
        if role == "epoch_time":  # one reading an epoch
            epochs = series.get("epoch")
            return epochs is not None and counts[key] == len(np.unique(epochs.values)) and not only_rises(series[key])
        return role != "step_time" or not only_rises(series[key])

    def densest(suits: Callable[[str], object]) -> str | None:
        keys = [key for key in series if suits(key) and not is_eval(key)]
        return max(keys, key=lambda key: (counts[key], "avg" not in words(key)), default=None)

    idle = {key for key, one in series.items() if is_loss(key) and not is_whole_loss(key) and not one.values.any()}
    losses = {key: count for key, count in counts.items() if key not in idle}  # a term that is switched off shows 0
    roles = {
        "train_loss": loss_key if loss_key in series else training_loss(losses) or training_loss(counts),
        "eval_loss": evaluation_loss(counts),
    }
    roles["lr"] = densest(is_learning_rate)
    for role, pattern in _PATTERNS.items():
        roles[role] = densest(partial(fits, role, pattern))
    if not roles["step_time"] and not roles["epoch_time"]:
        roles["step_time"] = densest(partial(fits, "step_time", _BARE_TIME))
    return roles
