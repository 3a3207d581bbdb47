"""Stored runs from Python: `stoker.runs()` and `stoker.open_run()`."""

import fnmatch
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from stoker.common.errors import UserError
from stoker.record.console import ConsoleLine, ConsoleReader
from stoker.record.events import Lineage, Media
from stoker.record.export import Reading, readings
from stoker.record.history import History, Series
from stoker.record.liveness import State, run_state
from stoker.record.loading import load_run
from stoker.record.store import RunFolder, Store

_AGGREGATES: dict[str, Callable[[Any], Any]] = {
    "min": np.fmin.reduce,
    "max": np.fmax.reduce,
    "mean": np.mean,
    "first": operator.itemgetter(0),
    "last": operator.itemgetter(-1),
}
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(rf"\s*(.+?)\s*({'|'.join(_COMPARISONS)})\s*(.*?)\s*")


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def _definition(history: History, key: str) -> dict[str, Any]:
    defined = history.facts.get("metric", {})
    return defined.get(key) or next((rule for name, rule in defined.items() if fnmatch.fnmatchcase(key, name)), {})


def summary_of(history: History) -> dict[str, Any]:
    texts = (one for one in history.attachments if isinstance(one, Media) and one.kind == "text")
    found: dict[str, Any] = {text.key: text.details.get("text") for text in texts}
    for key, series in history.series.items():
        values, wanted = series.without_rank_repeats().latest().values, _definition(history, key).get("summary") or ""
        if aggregates := {name: float(_AGGREGATES[name](values)) for name in _AGGREGATES if name in wanted}:
            found[key] = aggregates
        elif wanted != "none":
            found[key] = float(values[-1])
    return found | history.facts.get("summary", {})


class StoredRun:
    """A run as it was when its readings were first asked for."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path, info = folder, folder.path, folder.info()
        self.id, self.project, self.group, self.name, self.tags = (
            info.id,
            info.project,
            info.group,
            info.name,
            info.tags,
        )
        self.job_type, self.notes, self.created, self.forked_from = (
            info.job_type,
            info.notes,
            info.created,
            info.forked_from,
        )

    def __repr__(self) -> str:
        return f"<run {self.project}/{self.id}>"

    @cached_property
    def _history(self) -> History:
        return load_run(self.folder, lambda text: False)

    @property
    def state(self) -> "State | Literal['queued']":
        return run_state(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        return self._history.config

    @property
    def environment(self) -> dict[str, Any]:
        return self._history.facts.get("environment", {})

    @property
    def keys(self) -> list[str]:
        return list(self._history.series)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Each key's last value, or what `define_metric` asked for, under the values that were set by hand."""
        return summary_of(self._history)

    def _series(self, key: str, everything: bool = False) -> Series:
        if (series := self._history.series.get(key) or self._history.system.get(key)) is None:
            raise KeyError(f"{self.project}/{self.id} has no readings of '{key}'")
        return series if everything else series.without_rank_repeats().latest()

    def history(self, key: str, everything: bool = False) -> dict[str, np.ndarray]:
        """Arrays of `value`, `step`, `time`, `rank` and `attempt`, and of the key's `step_metric` if it has one.

        By default, what ranks repeat counts once, and where attempts cover the same steps the later wins.
        """
        series = self._series(key, everything)
        columns = {"value": series.values, "step": series.steps, "time": series.times}
        found: dict[str, np.ndarray] = {**columns, "rank": series.ranks, "attempt": series.attempts}
        if (axis := _definition(self._history, key).get("step_metric")) in self._history.series:
            along = self._series(axis)
            along = along[np.argsort(along.steps, kind="stable")]
            found[axis] = np.append(np.nan, along.values)[np.searchsorted(along.steps, series.steps, "right")]
        return found

    def frame(self, keys: Sequence[str] | None = None, long: bool = False) -> Any:
        """A pandas data frame with a row a step and a column a key, or if `long`, a row for every reading."""
        try:
            import pandas as pd
        except ImportError as error:
            raise UserError("A data frame needs pandas: pip install pandas. `history` gives NumPy arrays.") from error
        series = {key: self._series(key, everything=long) for key in keys or self.keys}
        table = pd.DataFrame(readings(series), columns=Reading._fields)
        if long:
            return table
        table["step"] = table["step"].fillna(table.groupby("key").cumcount()).astype("int64")
        last = table.drop_duplicates(["step", "key"], keep="last")
        return last.pivot(index="step", columns="key", values="value")[list(series)].rename_axis(columns=None)

    @property
    def system_keys(self) -> list[str]:
        return list(self._history.system)

    @property
    def media(self) -> list[dict[str, Any]]:
        found = [msgspec.structs.asdict(one) for one in self._history.attachments if isinstance(one, Media)]
        return [one | {"file": one["file"] and self.path / "media" / Path(one["file"]).name} for one in found]

    @property
    def files(self) -> list[Path]:
        return sorted(path for path in (self.path / "files").rglob("*") if path.is_file())

    @property
    def artifacts(self) -> dict[str, list[str]]:
        events = [one for one in self._history.attachments if isinstance(one, Lineage)]
        return {role: list(dict.fromkeys(e.artifact for e in events if e.role == role)) for role in ("made", "used")}

    def logs(self) -> list[ConsoleLine]:
        return list(ConsoleReader(self.folder).poll())


def condition(text: str) -> Callable[[StoredRun], bool]:
    """From `KEY<VALUE` and the like, on a config key or else a summary key. A run without the key fails it."""
    if not (match := _CONDITION.fullmatch(text)):
        raise UserError(f"'{text}' is not a condition. Write KEY=VALUE, or use != < <= > >=.")
    key, compare, wanted = match[1], _COMPARISONS[match[2]], match[3]

    def holds(run: StoredRun) -> bool:
        only = {
            name: next(iter(one.values()))
            for name, one in run.summary.items()
            if isinstance(one, dict) and len(one) == 1
        }
        values = only | flattened(run.summary) | flattened(run.config)
        if key not in values:
            return False
        try:
            return bool(compare(float(values[key]), float(wanted)))
        except (TypeError, ValueError):
            return match[2] in ("=", "==", "!=") and bool(compare(str(values[key]).lower(), wanted.lower()))

    return holds


def matcher(
    project: str | None = None,
    group: str | None = None,
    name: str | None = None,
    tags: Iterable[str] = (),
    state: str | None = None,
    where: Iterable[str] = (),
) -> Callable[[StoredRun], bool]:
    conditions = [condition(text) for text in ([where] if isinstance(where, str) else where)]
    needed = {tags} if isinstance(tags, str) else set(tags)

    def matches(run: StoredRun) -> bool:
        named = name is None or any(fnmatch.fnmatchcase(label or "", name) for label in (run.name, run.id))
        labelled = project in (None, run.project) and group in (None, run.group) and needed <= set(run.tags)
        return named and labelled and (not state or state == run.state) and all(holds(run) for holds in conditions)

    return matches


def runs(
    project: str | None = None,
    *,
    group: str | None = None,
    name: str | None = None,
    tags: Iterable[str] = (),
    state: str | None = None,
    where: Iterable[str] = (),
    store: str | Path | None = None,
) -> list[StoredRun]:
    """The runs that pass every filter, oldest first. `name` is a glob, and `where` has conditions: "lr<1e-3"."""
    found = map(StoredRun, Store(Path(store) if store else None).runs())
    return sorted(filter(matcher(project, group, name, tags, state, where), found), key=lambda run: run.created)


def open_run(reference: str, store: str | Path | None = None) -> StoredRun:
    """A run by its id, by `PROJECT/ID`, or by the path of its folder."""
    return StoredRun(Store(Path(store) if store else None).find(str(reference)))
