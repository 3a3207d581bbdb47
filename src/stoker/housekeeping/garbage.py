"""What `stoker gc` may take, and taking it."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from stoker.common.cache import cache_root
from stoker.common.errors import UserError
from stoker.common.units import counted
from stoker.housekeeping.checkpoints import Saved, best_of, checkpoints_of
from stoker.housekeeping.needs import Needs, name_of
from stoker.housekeeping.runs import discard
from stoker.housekeeping.usage import size_of, stats_below
from stoker.record.artifacts import Version, all_versions, object_path
from stoker.record.files import EventReader
from stoker.record.state import is_active, run_state
from stoker.record.store import RunFolder, Store

Kind = Literal["checkpoints", "optimizer-states", "artifacts", "caches", "leftovers"]

DAY_S = 86400.0
_GRACE_S = DAY_S  # for what may still be on its way to a manifest or a rename
# STOKER_CACHE may hold other things too. `sync` is small and tells edits apart, and `workspace` clears itself.
_CACHE_KINDS = ("tokens", "tokenizers", "chats", "clips", "downloads", "kernels", "relay")


@dataclass(frozen=True)
class Policy:
    kinds: frozenset[Kind]
    keep: int = 1
    weights_only: bool = False
    older_than_s: float = 0.0
    cache_unused_s: float = 30 * DAY_S


class Item(NamedTuple):
    kind: Kind
    path: Path
    size: int
    changed_ns: int = 0  # of an object. A script that stores it again changes this


@dataclass
class Garbage:
    items: list[Item] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # what would have gone, and why it stays


def _last_change(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return max([path.lstat().st_ctime if path.is_symlink() else path.stat().st_mtime, *_changes(path)])
    return time.time()


def _left_since(path: Path) -> float:
    """What a sync brings, and a checkpoint that is set aside, keep their old times of change."""
    stamps = [stat.st_ctime for stat in stats_below(path)] if path.name.startswith(".partial-sync-") else []
    if path.name.startswith("damaged-"):
        with contextlib.suppress(FileNotFoundError):
            stamps.append(path.lstat().st_ctime)
    return max([_last_change(path), *stamps])


def _changes(path: Path) -> Iterator[float]:
    return (stat.st_mtime for stat in stats_below(path))


def _began(run: RunFolder) -> float:
    """When its last attempt did."""
    times = [run.info().created]
    for attempt in run.attempts()[-1:]:
        firsts = [next(EventReader(attempt.events_file(rank)).poll(), None) for rank in attempt.ranks()]
        times = [event.time for event in firsts if event and event.time] or times
    return min(times)


class Collector:
    """`runs` narrows it to those runs, which leaves artifacts and caches alone."""

    def __init__(self, store: Store, policy: Policy, runs: list[RunFolder] | None) -> None:
        self._store, self._policy, self._now = store, policy, time.time()
        self._needs = Needs(store)
        if self._needs.unread:
            raise UserError(f"Nothing was deleted, since {self._needs.unread[0]}")
        self.garbage = Garbage()
        for run in list(self._needs.states) if runs is None else runs:
            self._add_run(run)
        if runs is None:
            if "artifacts" in policy.kinds:
                self._add_artifacts()
            if "caches" in policy.kinds:
                self._add_caches()
            patterns = (".partial-*", "*/.partial-*", "*/.artifacts/*/.partial-*", "*/.artifacts/*/.draft-*")
            self._add_leftovers([path for pattern in patterns for path in store.root.glob(pattern)])

    def _add(self, kind: Kind, path: Path) -> None:
        self.garbage.items.append(Item(kind, path, size_of(path)))

    def _add_leftovers(self, paths: list[Path]) -> None:
        if "leftovers" in self._policy.kinds:
            for path in sorted(paths):
                if _left_since(path) < self._now - max(_GRACE_S, self._policy.older_than_s):
                    self._add("leftovers", path)

    def _add_run(self, run: RunFolder) -> None:
        checkpoints = checkpoints_of(run)
        state = self._needs.state(run)
        if is_active(state):
            if checkpoints:
                self.garbage.kept.append(f"{name_of(run)}: it is {state}")
            return
        patterns = (".partial-*", ".attempt-*", "checkpoints/.partial-*", "checkpoints/damaged-step-*")
        self._add_leftovers([path for pattern in patterns for path in run.path.glob(pattern)])
        changes = (when for attempt in run.attempts() for when in _changes(attempt.path))
        if checkpoints and not (self._policy.older_than_s and max(changes, default=0) > self._cutoff):
            self._add_checkpoints(run, checkpoints, state == "finished")

    @property
    def _cutoff(self) -> float:
        return self._now - self._policy.older_than_s

    def _reasons(self, run: RunFolder, readable: list[Saved], finished: bool) -> tuple[dict[int, str], dict[int, str]]:
        """By step: why a checkpoint must stay whole, and why its weights must."""
        whole: dict[int, str] = {}
        weights: dict[int, str] = {}
        if readable and not finished:
            newest = readable[0]
            safe = newest.header.safe_step if newest.header else None
            if safe is not None:  # it only moves on, so any of the later ones may be needed in its turn
                first = next((one.step for one in readable if one.step <= safe), 0)
                whole |= {one.step: "a rollback may go back to it" for one in readable if one.step >= first}
            whole[newest.step] = "the run has not finished, and resumes from it"
        for need in self._needs.on(run):
            steps = [one.step for one in readable if need.step in (None, one.step)]
            (weights if need.kind in ("adapter", "world-model") else whole).update(dict.fromkeys(steps, need.reason))
        return whole, weights

    def _add_checkpoints(self, run: RunFolder, checkpoints: list[Saved], finished: bool) -> None:
        policy, kept = self._policy, self.garbage.kept
        readable = [one for one in checkpoints if one.header]
        whole, weights = self._reasons(run, readable, finished)
        wanted = {one.step for one in readable[: policy.keep]} | {best_of(readable) if policy.keep else None}
        for one in checkpoints:
            name = f"{name_of(run)} at step {one.step}"
            if not one.header:
                kept.append(f"{name}: its checkpoint.json cannot be read")
                continue
            drops = "checkpoints" in policy.kinds and one.step not in wanted
            strips = "optimizer-states" in policy.kinds and (drops or policy.weights_only or one is not readable[0])
            if one.step in whole:
                if drops or strips:
                    kept.append(f"{name}: {whole[one.step]}")
            elif drops and one.step not in weights:
                self._add("checkpoints", one.path)
            else:
                if drops:
                    kept.append(f"the weights of {name}: {weights[one.step]}")
                if strips:
                    self._add_optimizer_state(one.path, name)

    def _add_optimizer_state(self, path: Path, name: str) -> None:
        try:
            from stoker.train.checkpoints.checkpoint import Checkpoint
            from stoker.train.checkpoints.stripping import strippable_bytes

            size = strippable_bytes(Checkpoint(path))
        except ImportError:
            self.garbage.kept.append(f"the optimizer state of {name}: dropping it needs Stoker's 'train' extra")
        except UserError as error:
            self.garbage.kept.append(f"{name}: {error}")
        else:
            if size:
                self.garbage.items.append(Item("optimizer-states", path, size))

    def _is_unused(self, version: Version, active: set[str]) -> bool:
        manifest = version.manifest()
        if version.aliases() or active.intersection(version.logged_by()) or manifest.created > self._cutoff:
            return False
        return not any(self._store.matches(user) for user in version.used_by())

    def _add_artifacts(self) -> None:
        active = self._needs.active
        names = set(map(name_of, active))
        needed: set[Path] = set()
        released: dict[Path, float] = {}  # with the time of the last version that goes and holds it
        for version in all_versions(self._store):
            try:
                entries = version.manifest().entries.values()
                objects = {object_path(self._store, one.sha256) for one in entries if one.sha256}
                is_unused = self._is_unused(version, names)
            except (UserError, OSError) as error:
                self.garbage.kept.append(f"all artifacts' files, since it is not known which are in use: {error}")
                return
            if is_unused:
                self._add("artifacts", version.path)
                written = (version.path / "manifest.json").stat().st_mtime
                released |= {path: max(written, released.get(path, 0)) for path in objects}
            else:
                needed |= objects
        self._add_objects(needed, released, min(map(_began, active), default=None))

    def _add_objects(self, needed: set[Path], released: dict[Path, float], live_since: float | None) -> None:
        """A script stores a file as it is added, which may be long before a manifest names it."""
        folder, spared = self._store.root / ".objects", 0
        live_since = self._now + 1 if live_since is None else live_since
        for path in sorted({*folder.glob("??/*"), *folder.glob(".partial-*")} - needed):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                is_settled = stat.st_mtime <= max(released.get(path, 0), min(self._cutoff, self._now - _GRACE_S))
                if is_settled and stat.st_mtime < live_since:
                    self.garbage.items.append(Item("artifacts", path, stat.st_size, stat.st_mtime_ns))
                else:
                    spared += 1
        if spared:
            self.garbage.kept.append(f"{counted(spared, 'stored file')} of no artifact: a script may be adding one")

    def _add_caches(self) -> None:
        entries = [path for kind in _CACHE_KINDS for path in sorted(cache_root(kind).glob("*"))]
        cutoff = self._now - self._policy.cache_unused_s
        unused = [path for path in entries if _last_use(path) <= cutoff]
        if unused and self._needs.active:
            reason = f"{name_of(self._needs.active[0])} is live or queued, and may read any"
            self.garbage.kept.append(f"{counted(len(unused), 'cached item')}: {reason}")
            return
        for path in unused:
            is_being_made = path.name.startswith(".partial-") and _last_change(path) > self._now - _GRACE_S
            if not is_being_made:
                self._add("caches", path)


def _last_use(path: Path) -> float:
    return max((max(stat.st_atime, stat.st_mtime) for stat in stats_below(path)), default=0)


def _take_object(item: Item) -> bool:
    """Moved aside first: one that a script has stored again by then goes back, and one that it stores later stays."""
    aside = item.path.parent.parent / f".partial-{os.urandom(6).hex()}"
    item.path.rename(aside)
    if aside.stat().st_mtime_ns != item.changed_ns:
        aside.replace(item.path)
        return False
    aside.unlink()
    return True


def take(item: Item) -> bool:
    """False if it has come into use."""
    if item.kind in ("checkpoints", "optimizer-states") and is_active(run_state(RunFolder(item.path.parent.parent))):
        return False
    if item.kind == "optimizer-states":
        from stoker.train.checkpoints.checkpoint import Checkpoint
        from stoker.train.checkpoints.stripping import strip_optimizer

        strip_optimizer(Checkpoint(item.path))
    elif item.changed_ns:
        return _take_object(item)
    elif item.kind == "leftovers" and item.path.is_dir() and not item.path.is_symlink():
        shutil.rmtree(item.path)
    else:
        discard(item.path)
    return True
