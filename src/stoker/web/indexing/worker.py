"""A process that fills caches. It takes a task on each line of stdin, and ends when that closes."""

import gc
import os
import sqlite3
import sys
import time
from pathlib import Path

import msgspec
import numpy as np

from stoker.common.errors import UserError
from stoker.common.safetext import printable
from stoker.doctor.report import diagnose
from stoker.record.store import RunFolder
from stoker.web.cache import database
from stoker.web.confinement import require_plain_files
from stoker.web.indexing.digest import Verdict, put_diagnosis, put_digest
from stoker.web.indexing.recalling import recalled
from stoker.web.indexing.recorded import Progress, Slice, only_grew
from stoker.web.indexing.tasks import Result, Task
from stoker.web.target import stamp_of


def _read_slice(run: RunFolder, cache: database.Cache, progress: Progress, stamp: int) -> Result:
    (part := Slice(run, cache, progress)).read()
    cache.put("progress", progress)
    row = put_digest(cache, progress.skeleton(""), progress.state)
    verdict = cache.get("verdict", Verdict)
    diagnosed = verdict is not None and verdict.stamp == (stamp, progress.state)
    cache.put("stamp", 0 if part.unread else stamp)
    return Result(msgspec.json.encode(row), progress.state, stamp, 1 - part.unread / max(1, part.size), diagnosed)


def _unchanged(cache: database.Cache, stamp: int) -> Result | None:
    """What an earlier server left, if it still holds."""
    verdict, row = cache.get("verdict", Verdict), cache.raw("row")
    if verdict and row and verdict.stamp[0] == stamp and verdict.stamp[1] not in ("running", "hung", "dead"):
        return Result(row, verdict.stamp[1], stamp, shows_training=verdict.shows_training)
    return None


def _diagnose_recorded(run: RunFolder, path: Path) -> Result:
    with database.opened(path) as cache:
        progress, stamp = cache.get("progress", Progress) or Progress(), cache.get("stamp", int)
        put_diagnosis(cache, diagnose(recalled(run, cache, progress)), (stamp or 0, progress.state))
        return Result(
            msgspec.json.encode(put_digest(cache, progress.skeleton(""), progress.state)), progress.state, stamp
        )


def _read_whole(task: Task, path: Path, stamp: int) -> Result:
    from stoker.doctor.signatures import is_notable
    from stoker.ingest.options import Options, compile_pattern
    from stoker.web.indexing.logged import store_imported, store_log

    reader = task.reader
    options = Options(
        reader.loss_key, reader.step_key, compile_pattern(reader.pattern) if reader.pattern else None, is_notable
    )
    with database.rebuilt(path) as cache:
        if task.target.logs is None:
            history = store_imported(cache, RunFolder(task.target.path), path.parent)
        else:
            history = store_log(cache, task.target, options, path.parent)
        report = diagnose(history)
        put_diagnosis(cache, report, (stamp, report.outcome))
        row = msgspec.json.encode(put_digest(cache, history, report.outcome))
    return Result(row, report.outcome, stamp, shows_training=report.shows_training)


def _update(task: Task, path: Path, stamp: int) -> Result:
    run = RunFolder(task.target.path)
    recorded = task.target.logs is None and not run.info().sources
    if path.exists():
        if task.action == "diagnose" and recorded:
            return _diagnose_recorded(run, path)
        with database.opened(path) as cache:
            if result := _unchanged(cache, stamp):
                return result
            if recorded and (progress := cache.get("progress", Progress)) and only_grew(run, progress):
                return _read_slice(run, cache, progress, stamp)
    if not recorded:
        return _read_whole(task, path, stamp)
    with database.rebuilt(path) as cache:
        return _read_slice(run, cache, Progress(), stamp)


def perform(task: Task) -> Result:
    """Whatever is wrong with one run becomes that run's error."""
    path, stamp = Path(os.fsdecode(task.cache)), None
    try:
        stamp = stamp_of(files := task.target.files())
        about = [] if task.target.logs is not None else [task.target.path / "run.json"]
        require_plain_files([*about, *files], list(map(os.fsdecode, task.roots)))
        try:
            return _update(task, path, stamp)
        except (sqlite3.DatabaseError, msgspec.DecodeError):  # the cache is damaged, or was deleted meanwhile
            path.unlink(missing_ok=True)
            return _update(task, path, stamp)
    except UserError as error:
        message = str(error)
    except sqlite3.Error as error:
        message = f"Cannot write the cache in {path.parent}: {error}. Set STOKER_CACHE."
    except OSError as error:
        message = f"{error.filename or task.target.path}: {error.strerror or error}."
    except Exception as error:
        message = f"This run cannot be read: {type(error).__name__}: {error}"
    return Result(stamp=stamp, error=printable(message)[:1000])


def main() -> None:
    os.nice(5)  # pages and other people on a login node come first
    gc.set_threshold(200_000)  # events are many and make no cycles
    np.seterr(all="ignore")  # a run may hold any number
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    for line in sys.stdin.buffer:
        began = time.monotonic()
        result = perform(msgspec.json.decode(line, type=Task))
        result.seconds = time.monotonic() - began
        answers.write(msgspec.json.encode(result) + b"\n")
        answers.flush()


if __name__ == "__main__":
    main()
