"""The functions of `import stoker as wandb`, which act on the run that `init` last began."""

import enum
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stoker.common.errors import UserError
from stoker.record.store import DEFAULT_PROJECT, RunInfo, Store, new_run_id
from stoker.track import inheritance, launcher
from stoker.track.exit_watch import ExitWatch
from stoker.track.joining import take_seat
from stoker.track.lacking import say_lacking
from stoker.track.mappings import Recorded, config_values, selected
from stoker.track.recorder import start_event, warn
from stoker.track.run import Run
from stoker.track.session import Session
from stoker.track.spans import TimedSpan

_RESUMES = {True: "auto", False: None, None: None, "allow": "allow", "must": "must", "never": "never", "auto": "auto"}
_MODES = ("online", "offline", "shared", "disabled", "dryrun", "run")
_LACKING = ("resume_from", "sync_tensorboard", "tensorboard", "monitor_gym", "save_code")
_NO_MEANING_HERE = ("allow_val_change", "anonymous", "force", "magic")

Settings = SimpleNamespace
util = SimpleNamespace(generate_id=lambda length=8: new_run_id())


class AlertLevel(enum.Enum):
    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


_runs: list[Run] = []  # that this process began and that may still need ending
_begun = 0
_watched_pid = 0


def current() -> Run | None:
    return next((run for run in reversed(_runs) if not run.finished), None)


def active(caller: str) -> Run:
    if (run := current()) is None:
        raise UserError(f"Call stoker.init() before stoker.{caller}.")
    return run


class _BeforeInit(Recorded):
    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def __getattr__(self, key: str) -> Any:
        """Stands for the mapping of whichever run is current, as after `from stoker import config`."""
        if key.startswith("__"):
            raise AttributeError(key)
        return getattr(getattr(active(vars(self)["_name"]), vars(self)["_name"]), key)


def mapping_of_the_run(name: str) -> Recorded:
    found: Recorded = getattr(_runs[-1], name) if _runs else _BeforeInit(name)
    return getattr(run, name) if (run := current()) else found


def _at_exit(error: BaseException | None) -> None:
    for run in _runs:
        session = run._session
        if run.finished and session and error and session.passing_error is error and session.pid == os.getpid():
            session.died_after_all(error)
        run._finish(None, error)


def _after_fork() -> None:
    for run in _runs:
        run._after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _given(value: Any, variable: str) -> Any:
    return os.environ.get(f"WANDB_{variable}") or None if value is None else value


def _text(value: Any, variable: str) -> str | None:
    return None if (found := _given(value, variable)) is None else str(found).encode(errors="replace").decode()


def _check(mode: str, resume: Any, others: Mapping[str, Any]) -> None:
    if mode not in _MODES:
        raise UserError(f"mode should be online, offline, shared or disabled, not '{mode}'.")
    if resume not in _RESUMES:
        raise UserError(f"resume should be allow, must, never or auto, not '{resume}'.")
    for name, value in others.items():
        if name not in _LACKING + _NO_MEANING_HERE:
            raise TypeError(f"init() got an unexpected keyword argument '{name}'")
        if value and name in _LACKING:
            say_lacking(f"init({name}=...)")


def _begin(info: RunInfo, store: Store, resume: str | None, fork: inheritance.Fork | None, console: bool) -> Run:
    launch = launcher.detect(sys.argv, info.project, _begun)
    start = start_event(sys.argv, not _begun, launch.job, launch.launch)
    try:
        seat = take_seat(store, info, launch, start, resume)
    except OSError as error:
        raise UserError(f"Cannot record in {store.root}: {error.strerror}. Set STOKER_DIR.") from error
    hosted = seat.hosted  # then `stoker exec` watches the host and the console
    session = Session(seat, start, launch.local_rank == 0 and not hosted, console and not hosted and current() is None)
    run = Run(seat.run.info(), Store(seat.run.path.parent.parent), session)
    earlier = inheritance.from_attempts([one for one in seat.run.attempts() if one.number < seat.attempt.number])
    run.config._values.update(earlier.config)
    run.summary._values.update(earlier.summary)
    run.step = run.starting_step = max(earlier.next_step, fork.step + 1 if fork and not run.resumed else 0)
    if fork and seat.founder:
        inheritance.copy_readings(fork, session.recorder)
    if hosted and launch.rank == 0:
        for label in ("name", "group", "job_type", "notes", "tags"):
            if getattr(info, label) and not getattr(run._info, label):
                setattr(run, label, getattr(info, label))
    elif seat.rank == 0:
        warn(f"recording {run.path}{f', attempt {run.attempt},' * run.resumed} in {seat.run.path}")
    return run


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: "str | os.PathLike[str] | None" = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Sequence[str] | None = None,
    config: Any = None,
    *,
    group: str | None = None,
    job_type: str | None = None,
    mode: str | None = None,
    resume: bool | str | None = None,
    fork_from: str | None = None,
    reinit: bool | str | None = None,
    settings: Any = None,
    config_include_keys: Sequence[str] | None = None,
    config_exclude_keys: Sequence[str] | None = None,
    **others: Any,
) -> Run:
    """Begin a run, or join the one that this process's job has begun. `docs/tracking.md` describes the arguments."""
    global _begun, _watched_pid
    options = config_values(settings)
    disabled = os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true")
    mode, resume = (
        "disabled" if disabled else _given(mode or options.get("mode"), "MODE") or "online",
        _given(resume, "RESUME"),
    )
    _check(mode, resume, others)
    values = selected(config_values(config), config_include_keys, config_exclude_keys)
    if (previous := current()) and reinit != "create_new" and _watched_pid == os.getpid():  # not a fork's parent's
        if reinit not in (True, "finish_previous") and "ipykernel" not in sys.modules:
            previous.config.update(values)
            return previous
        previous.finish()
    tags = _given(tags, "TAGS") or []
    info = RunInfo(
        _text(id, "RUN_ID") or "",
        _text(project, "PROJECT") or DEFAULT_PROJECT,
        _text(group, "RUN_GROUP"),
        _text(name, "NAME"),
        [str(tag).strip() for tag in (tags.split(",") if isinstance(tags, str) else tags)],
        entity=_text(entity, "ENTITY"),
        job_type=_text(job_type, "JOB_TYPE"),
        notes=_text(notes, "NOTES"),
    )
    parent = None if os.environ.get("STOKER_DIR") else _given(dir, "DIR")
    store = Store(Path(parent, "stoker-runs") if parent else None)
    if mode == "disabled":
        info.id = info.id or new_run_id()
        run = Run(info, store, None)
    else:
        fork = inheritance.parse_fork(store, info.project, text) if (text := _text(fork_from, "FORK_FROM")) else None
        info.forked_from = fork and str(fork)
        run = _begin(info, store, _RESUMES[resume], fork, _given(options.get("console"), "CONSOLE") != "off")
    if values:
        run.config.update(values)
    if _watched_pid != os.getpid():
        ExitWatch(_at_exit)
    _begun, _watched_pid = _begun + 1, os.getpid()
    _runs[:] = [*(one for one in _runs if not one.finished), run]
    return run


def log(data: Mapping[str, Any], step: int | None = None, commit: bool | None = None, sync: Any = None) -> None:
    """Record values at a step. See `Run.log`."""
    (current() or (_runs[-1] if _runs else active("log()"))).log(data, step, commit)


def finish(exit_code: int | None = None, quiet: Any = None) -> None:
    """End the current run, if there is one."""
    if run := current():
        run.finish(exit_code)


def span(category: str) -> TimedSpan:
    """Charge the time within to a category of the ledger. Without a run it does nothing."""

    def record(seconds: float) -> None:
        if run := current():
            run.span(category)._record(seconds)

    return TimedSpan(record)


def termlog(string: str = "", *arguments: Any, **options: Any) -> None:
    warn(string)


termwarn = termerror = termlog


def login(*arguments: Any, **options: Any) -> bool:
    """There is no account."""
    return True


def _of_the_run(method: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        return getattr(active(f"{method}()"), method)(*arguments, **options)

    call.__name__, call.__doc__ = method, getattr(Run, method).__doc__
    return call


alert, define_metric, save = map(_of_the_run, ("alert", "define_metric", "save"))
log_artifact, log_model, use_artifact = map(_of_the_run, ("log_artifact", "log_model", "use_artifact"))
