"""Every run's row in the table, and which rows have changed since a client last asked."""

import os
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from stoker.common.errors import UserError
from stoker.common.safetext import printable
from stoker.ingest.naming import COMMON_NAMES
from stoker.record.store import RunFolder
from stoker.web.cache.location import CacheFolder
from stoker.web.confinement import require_plain_files
from stoker.web.indexing.tasks import Action, Result
from stoker.web.opened import Opened
from stoker.web.target import Target

MAX_INFO_BYTES = 1 << 20
_REMEMBERED_REMOVALS = 10_000


class UnknownRunError(UserError):
    pass


@dataclass(eq=False)
class Entry:
    key: str
    target: Target
    cache: Path
    labels: dict[str, Any] = field(default_factory=dict)
    labels_stamp: int | None = None
    result: Result | None = None
    row: bytes = b""
    version: int = 0
    busy: bool = False
    asked_at: float = -1e9
    finished_at: float = -1e9
    not_before: dict[Action, float] = field(default_factory=dict)

    @property
    def hidden(self) -> bool:
        """A file in a folder is shown once it is known to hold training."""
        return self.target.found_in_folder and not (self.result and (self.result.shows_training or self.result.error))


def _labels(target: Target, roots: list[str]) -> dict[str, Any]:
    path = target.path
    name = printable(path.name or str(path))
    blank: dict[str, Any] = {
        "id": name,
        "name": None,
        "group": None,
        "tags": [],
        "notes": None,
        "job_type": None,
        "created": 0.0,
    }
    labels = blank | {"path": printable(str(path.absolute())), "writable": False, "problem": None}
    try:
        if target.logs is not None:
            group = printable(str(path.parent)) if path.parent != Path() else None
            created = max(file.stat().st_mtime for file in target.files())
            shown = (
                printable(f"{path.absolute().parent.name}/{name}")
                if target.mlflow_run or name.partition(".")[0] in COMMON_NAMES
                else name
            )
            return labels | {"name": shown, "project": "logs", "group": group, "source": "log", "created": created}
        labels |= {"project": printable(path.parent.name), "source": "run"}
        require_plain_files([file := path / "run.json"], roots)
        if file.stat().st_size > MAX_INFO_BYTES:
            raise UserError(f"{file} is over {MAX_INFO_BYTES >> 20} MiB.")
        if (info := RunFolder(path).sound_info()) is None:
            return labels | {
                "created": file.stat().st_mtime,
                "problem": "run.json is damaged, so the labels are missing.",
            }
        labels |= {key: getattr(info, key) for key in (*blank, "project")}
        return labels | {"source": "imported" if info.sources else "run", "writable": os.access(path, os.W_OK)}
    except (UserError, OSError) as error:
        return {"project": "logs", "source": "log"} | labels | {"problem": printable(str(error))}


class Catalog:
    def __init__(self, opened: Opened, folder: CacheFolder) -> None:
        self.opened, self._folder = opened, folder
        self.changed = threading.Condition()  # guards all of this, and the schedule
        self.entries: dict[str, Entry] = {}
        self.problem: str | None = None
        self._epoch, self._version = os.urandom(4).hex(), 0
        self._removed: deque[tuple[int, str]] = deque(maxlen=_REMEMBERED_REMOVALS)

    def entry(self, key: str) -> Entry:
        if (entry := self.entries.get(key)) is None:
            raise UnknownRunError(f"There is no run '{printable(key)[:200]}'.")
        return entry

    def discover(self) -> list[Entry]:
        """Gives the entries that are new, or are now made of other files."""
        targets = self.opened.targets()
        known = self.entries
        fresh = [
            Entry(key, target, self._folder.file_of(target.place))
            for key, target in targets.items()
            if key not in known
        ]
        for entry in fresh:
            self.refresh_labels(entry)
        with self.changed:
            for key in known.keys() - targets.keys():
                known[key].cache.unlink(missing_ok=True)
                self._version += 1
                self._removed.append((self._version, key))
            moved = [entry for key, entry in known.items() if targets.get(key, entry.target) != entry.target]
            for entry in moved:
                entry.target = targets[entry.key]
            self.entries = {key: known[key] for key in known if key in targets} | {entry.key: entry for entry in fresh}
            for entry in fresh:
                self.publish(entry)
        return sorted(fresh + moved, key=lambda entry: -entry.labels["created"])

    def refresh_labels(self, entry: Entry) -> None:
        try:
            stamp = 0 if entry.target.logs is not None else (entry.target.path / "run.json").stat().st_ctime_ns
        except OSError:
            stamp = -1
        if stamp != entry.labels_stamp:
            entry.labels, entry.labels_stamp = _labels(entry.target, self.opened.roots), stamp
            if entry.row:
                self.publish(entry)

    def relabel(self, entry: Entry, add_tags: list[str], remove_tags: list[str], notes: str | None) -> dict[str, Any]:
        if entry.target.logs is not None:
            raise UserError("A log file has no place for tags or notes. `stoker import` makes it a run.")
        with self.changed:  # two requests must not undo each other
            require_plain_files([entry.target.path / "run.json"], self.opened.roots)
            try:
                info = RunFolder(entry.target.path).relabel(add_tags, remove_tags, notes)
            except OSError as error:
                raise UserError(f"Cannot write to {entry.target.path}: {error.strerror}.") from error
            entry.labels_stamp = None
            self.refresh_labels(entry)
        return {"tags": info.tags, "notes": info.notes}

    def publish(self, entry: Entry) -> None:
        with self.changed:
            result = entry.result or Result(done=0)
            head = entry.labels | {"key": entry.key, "read": round(result.done, 3)}
            problem = head.pop("problem")
            row = msgspec.json.encode(head | {"error": result.error or problem})
            row = row[:-1] + b"," + result.row[1:] if result.row else row
            if row != entry.row:
                self._version += 1
                entry.row, entry.version = row, self._version

    def changes(self, since: str) -> dict[str, Any]:
        """Every row, unless `since` is a cursor that this server gave."""
        epoch, _, number = since.partition(".")
        with self.changed:
            known = epoch == self._epoch and number.isdecimal() and len(number) < 18
            known = known and (len(self._removed) < _REMEMBERED_REMOVALS or self._removed[0][0] < int(number))
            after, entries = int(number) if known else 0, self.entries.values()
            removed = [key for version, key in self._removed if version > after and key not in self.entries]
            return {
                "cursor": f"{self._epoch}.{self._version}",
                "whole": not known,
                "runs": [msgspec.Raw(entry.row) for entry in entries if entry.version > after and not entry.hidden],
                "removed": removed if known else [],
                "unread": sum(entry.result is None or entry.result.done < 1 for entry in entries),
                "opened": self.opened.names,
                "error": self.problem,
            }
