"""Which runs and checkpoints other runs depend on."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from stoker.common.errors import UserError
from stoker.common.yamlfile import read_yaml
from stoker.housekeeping.checkpoints import checkpoints_of
from stoker.record.skim import Skim
from stoker.record.state import State, is_active, run_state
from stoker.record.store import RunFolder, Store, place_of_model, with_step
from stoker.record.submission import jobs_of

_FROZEN_KEYS = ("options.tokenizer", "options.action_model")  # of a world model


class Need(NamedTuple):
    by: RunFolder
    kind: Literal["live", "fork", "adapter", "world-model"]
    step: int | None  # None for any of its checkpoints

    @property
    def reason(self) -> str:
        name = name_of(self.by)
        return {
            "live": f"{name} is live or queued, and starts from it",
            "fork": f"{name} is a fork of it",
            "adapter": f"{name} is an adapter for it",
            "world-model": f"{name} is a world model that rests on it",
        }[self.kind]


def name_of(run: RunFolder) -> str:
    info = run.info()
    return f"{info.project}/{info.id}"


def parents_of(store: Store, run: RunFolder) -> tuple[list[RunFolder], int]:
    """The runs that its `forked_from` can mean, and the step."""
    name, step = with_step(run.info().forked_from or "")
    return (store.matches(name), int(step)) if step and step.isdecimal() else ([], 0)


def settings_of(run: RunFolder) -> dict[str, Any]:
    """A queued run has recorded none yet, but its job has them."""
    settings = Skim(run).config
    for job in jobs_of(run)[-1:]:
        file = job.path / "config.yaml"
        written = read_yaml(file) if file.exists() else None
        if isinstance(written, dict):
            settings |= {key: value for key, value in written.items() if value is not None}
    return settings


def _out_of_reach(folder: Path, depth: int = 2) -> Iterator[str]:
    """Projects, runs and artifacts that a listing passes over, such as links to a disk that is not mounted."""
    try:
        with os.scandir(folder) as found:
            entries = [entry for entry in found if entry.is_dir() or (entry.is_symlink() and not entry.is_file())]
    except OSError as error:
        if os.path.lexists(folder):
            reason = "it is a link that leads nowhere" if isinstance(error, FileNotFoundError) else error.strerror
            yield f"what {folder} needs is not known: {reason}."
        return
    for entry in entries if depth else ():
        if entry.name == ".artifacts":
            yield from _out_of_reach(Path(entry.path), 1)
        elif not entry.name.startswith(".") and entry.name != "lost+found":
            yield from _out_of_reach(Path(entry.path), depth - 1)


class Needs:
    """Of the whole store, as it is now."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._needs: dict[Path, list[Need]] = defaultdict(list)
        self._places: dict[tuple[str, str], list[RunFolder]] = defaultdict(list)
        self.states: dict[RunFolder, State] = {}
        self.unread = list(_out_of_reach(store.root))  # runs whose needs are not known
        runs = list(store.runs())
        for run in runs:
            for place in (place_of_model(str(run.path)), *run.former_places()):
                self._places[place].append(run)
        for run in runs:
            try:
                self.states[run] = run_state(run)
                for needed, need in self._of(run):
                    if needed != run:
                        self._needs[needed.path.resolve()].append(need)
            except (FileNotFoundError, NotADirectoryError):  # it has just been deleted
                continue
            except (UserError, OSError) as error:
                self.unread.append(f"what {run.path} needs is not known: {error}")

    @property
    def active(self) -> list[RunFolder]:
        return [run for run, state in self.states.items() if is_active(state)]

    def state(self, run: RunFolder) -> State:
        return self.states.get(run) or run_state(run)

    def on(self, run: RunFolder) -> list[Need]:
        return self._needs.get(run.path.resolve(), [])

    def _named(self, text: str) -> list[RunFolder]:
        """By an id, or by the path of a run or a checkpoint, here or in the store that this one was copied from."""
        return self._store.matches(text) + self._places.get(place_of_model(text), [])

    def _of(self, run: RunFolder) -> Iterator[tuple[RunFolder, Need]]:
        parents, step = parents_of(self._store, run)
        for parent in parents:
            yield parent, Need(run, "fork", step)
        headers = [saved.header for saved in checkpoints_of(run) if saved.header]
        for name, base_step in {(one.base.name, one.base.step) for one in headers if one.base}:
            for base in self._named(name) if base_step is not None else ():
                yield base, Need(run, "adapter", base_step)
        world_models = (one.config for one in headers if one.config.get("task") == "dynamics")
        for name, which in {with_step(str(config.get(key))) for config in world_models for key in _FROZEN_KEYS}:
            for frozen in self._named(name) if which and which.isdecimal() else ():
                yield frozen, Need(run, "world-model", int(str(which)))
        if is_active(self.states[run]):
            settings = settings_of(run)
            for text in filter(None, map(settings.get, ("init_from", "fork_from", *_FROZEN_KEYS))):
                for source in self._named(with_step(str(text))[0]):
                    yield source, Need(run, "live", None)
