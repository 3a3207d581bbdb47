"""Find the run and the attempt that a starting process belongs to, with no word between the ranks."""

import itertools
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from stoker.common.errors import UserError
from stoker.record.events import Start
from stoker.record.liveness import RankState, attempt_state, begin_attempt, is_live, join_attempt, rank_state, run_state
from stoker.record.store import AttemptFolder, RunFolder, RunInfo, Store, new_run_id
from stoker.track.launcher import Launch

HOST_VARIABLE = "STOKER_ATTEMPT"  # set by `stoker exec` for its command
GUEST_MARKS = ".guest-*"  # in its attempt's folder, once a script has joined
_LATE_RANK_S = 300  # a rank may start this long after all the others were last heard of


class Seat(NamedTuple):
    run: RunFolder
    attempt: AttemptFolder
    rank: int
    guest: bool = False
    founder: bool = False  # it began the run's first attempt
    hosted: bool = False  # it is part of the run of a `stoker exec` around it


def _last_attempt(run: RunFolder) -> tuple[AttemptFolder | None, RankState | None]:
    """With the state of its lowest rank that has written its start."""
    if not (attempts := run.attempts() if run.path.is_dir() else []):
        return None, None
    states = (rank_state(attempts[-1], rank) for rank in attempts[-1].ranks())
    return attempts[-1], next((state for state in states if state.start), None)


def _join(run: RunFolder, attempt: AttemptFolder, other: RankState, launch: Launch, start: Start) -> Seat | None:
    """A seat beside the ranks that were started with this process."""
    together = other.start and launch.world > 1 and other.start.launch == launch.launch
    recent = is_live(other.state) or (start.time or 0) < other.last_seen + _LATE_RANK_S
    return (
        Seat(run, attempt, launch.rank) if together and recent and join_attempt(attempt, launch.rank, start) else None
    )


def _seat(store: Store, info: RunInfo, launch: Launch, start: Start, resume: str | None) -> Seat | None:
    """`resume` is None for an id that was made up, whose run is this job's only after a restart."""
    run = store.folder(info.project, info.id)
    while True:
        attempt, other = _last_attempt(run)
        if attempt and other and (seat := _join(run, attempt, other, launch, start)):
            return seat
        if attempt and resume is None and not (other and other.start and launch.follows(other.start.launch)):
            return None
        if attempt and resume == "never":
            raise UserError(f"Run '{info.id}' exists already in {store.root}, and resume is \"never\".")
        if not attempt and resume == "must":
            raise UserError(f"There is no run '{info.id}' in project '{info.project}' of {store.root} to resume.")
        restarted = other and other.start and other.start.job == launch.job and launch.follows(other.start.launch)
        if attempt and launch.world == 1 and not restarted and is_live(attempt_state(attempt)[0]):  # another writer
            free = itertools.count(max(attempt.ranks()) + 1)
            return Seat(run, attempt, next(rank for rank in free if join_attempt(attempt, rank, start)))
        store.open_run(info)
        if begin_attempt(fresh := run.attempt(attempt.number + 1 if attempt else 1), launch.rank, start):
            return Seat(run, fresh, launch.rank, founder=not attempt)


def _unfinished_run(store: Store, project: str, start: Start) -> str | None:
    """The id of the project's newest run of the same command, unless that finished."""
    for run in sorted((run for run in store.runs() if run.info().project == project), key=lambda r: -r.info().created):
        if (other := _last_attempt(run)[1]) and other.start and other.start.command == start.command:
            return None if run_state(run) == "finished" else run.info().id
    return None


def _as_guest(info: RunInfo, launch: Launch, start: Start) -> Seat | None:
    """The first job that `stoker exec`'s command tracks is that run. Others are runs of their own."""
    folder = Path(os.environ.get(HOST_VARIABLE) or os.devnull)
    if not folder.is_dir() or info.id not in ("", (host := RunFolder(folder.parent)).info().id):
        return None
    job, restarts = launch.job or os.urandom(4).hex(), launch.launch.partition("/")[0]
    mine = GUEST_MARKS.replace("*", f"{job}+{restarts}")
    if (marks := [mark.name for mark in folder.glob(GUEST_MARKS)]) and mine not in marks:
        if marks[0].partition("+")[0] != mine.partition("+")[0]:
            return None
        seat = _seat(Store(host.path.parent.parent), host.info(), launch, start, "allow")  # torchrun has restarted it
        return seat and seat._replace(hosted=True)
    (folder / mine).touch()
    attempt = AttemptFolder(folder, int(folder.name.rpartition("-")[2]))
    return Seat(host, attempt, launch.rank, guest=not join_attempt(attempt, launch.rank, start), hosted=True)


def take_seat(store: Store, info: RunInfo, launch: Launch, start: Start, resume: str | None) -> Seat:
    """`info.id` is empty unless the user chose it."""
    if seat := _as_guest(info, launch, start):
        return seat
    if run_id := info.id or (resume == "auto" and _unfinished_run(store, info.project, start)):
        seat = _seat(store, msgspec.structs.replace(info, id=run_id), launch, start, resume or "allow")
    elif resume == "must":
        raise UserError('resume="must" needs the id of the run.')
    for copy in itertools.count(1):
        if seat:
            break
        made_up = (launch.job if copy == 1 else f"{launch.job}-{copy}") if launch.job else new_run_id()
        seat = _seat(store, msgspec.structs.replace(info, id=made_up), launch, start, None)
    assert seat
    return seat
