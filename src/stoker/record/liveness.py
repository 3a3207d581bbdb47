"""Whether an attempt is still running, and starting the next one, without a lock."""

import errno
import os
import shutil
import socket
import time
from collections.abc import Collection
from typing import Literal, NamedTuple

from stoker.common.errors import UserError
from stoker.record.events import Exit, Heartbeat, Metrics, Outcome, Start
from stoker.record.files import EventReader, encode_line, last_events
from stoker.record.store import AttemptFolder, RunFolder
from stoker.record.submission import Stage, current_stage, jobs_of

HANG_S = float(os.environ.get("STOKER_HANG_S") or 600)  # the least idleness that counts as hung
HEARTBEAT_S = min(10.0, HANG_S / 10)
SILENCE_S = 60.0  # a process on another host that is silent for this long counts as dead


def process_start_time(pid: int) -> float | None:
    """When a living process began, to a hundredth of a second."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        started: float = process.create_time()
    except psutil.Error:
        return None
    if hasattr(time, "CLOCK_BOOTTIME"):  # psutil counts from a boot time that Linux rounds to whole seconds
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started


def is_alive(start: Start, last_seen: float) -> bool:
    if start.host != socket.gethostname():
        return time.time() - last_seen < SILENCE_S
    started = process_start_time(start.pid)
    # Process ids are used again, but never by a process that began before the last event of the former owner.
    return started is not None and (started < last_seen or abs(started - (start.time or 0)) < 0.5)


State = Outcome | Literal["dead", "hung"]


class RankState(NamedTuple):
    state: State
    start: Start | None
    last_seen: float
    idle_s: float = 0.0  # 0 for a rank that has logged nothing


def rank_state(attempt: AttemptFolder, rank: int) -> RankState:
    file = attempt.events_file(rank)
    first = next(EventReader(file).poll(), None)
    start = first if isinstance(first, Start) else None
    tail = last_events(file)
    last_seen = max((event.time for event in tail if event.time), default=file.stat().st_mtime)
    if ended := next((event for event in reversed(tail) if isinstance(event, Exit)), None):
        return RankState(ended.outcome, start, last_seen)
    if not start or not is_alive(start, last_seen):
        return RankState("dead", start, last_seen)
    beat = next((event for event in reversed(tail) if isinstance(event, Heartbeat)), Heartbeat(last_seen))
    logged = max((event.time or 0 for event in tail if isinstance(event, Metrics)), default=0)
    active = max(logged, (beat.time or 0) - beat.idle_s if beat.idle_s or logged else 0)
    idle = time.time() - active if active else 0.0
    return RankState("hung" if idle > max(HANG_S, 3 * beat.longest_idle_s) else "running", start, last_seen, idle)


def attempt_state(attempt: AttemptFolder) -> tuple[State, float]:
    """Also for how long it has been idle. It is hung only if every living rank that has logged is."""
    ranks = [rank_state(attempt, rank) for rank in attempt.ranks()]
    states = {rank.state for rank in ranks if rank.state != "running" or rank.idle_s}
    if "running" not in states and "hung" in states:
        return "hung", min(rank.idle_s for rank in ranks if rank.state == "hung")
    worst_first: tuple[State, ...] = ("running", "failed", "interrupted", "dead", "unknown", "finished")
    return next((state for state in worst_first if any(rank.state == state for rank in ranks)), "unknown"), 0.0


def run_state(run: RunFolder) -> State | Literal["queued"]:
    if stage := current_stage(run):
        return "running" if stage.kind in ("allocated", "released", "said") else stage.kind
    attempts = run.attempts()
    return attempt_state(attempts[-1])[0] if attempts else "unknown"


def is_live(state: str) -> bool:
    return state in ("running", "hung")


def _stages(run: RunFolder) -> list[Stage]:
    return [stage for job in jobs_of(run) for stage in job.stages().values()]


def refuse_if_running(run: RunFolder, hosts_that_ask: Collection[str] = ()) -> int:
    """The number of the run's last attempt, or 0. A host that asks too knows better whether its processes live."""
    attempts = run.attempts() if run.path.is_dir() else []
    if not attempts:
        return 0
    if any(stage.kind == "released" and stage.attempts >= attempts[-1].number for stage in _stages(run)):
        return attempts[-1].number  # its job has seen it end
    for rank in attempts[-1].ranks():
        state, start, *_ = rank_state(attempts[-1], rank)
        if is_live(state) and start and (start.host == socket.gethostname() or start.host not in hosts_that_ask):
            wait = "" if start.host == socket.gethostname() else f" If it died, wait {SILENCE_S:.0f} seconds."
            raise UserError(
                f"Run '{run.info().id}' is already running, as process {start.pid} on {start.host}. "
                f"Stop that first, or choose another run id.{wait}"
            )
    return attempts[-1].number


def begin_attempt(attempt: AttemptFolder, rank: int, start: Start) -> bool:
    """False if a rival was first. The folder is filled under another name and renamed, which then fails."""
    draft = AttemptFolder(attempt.path.with_name(f".attempt-{os.urandom(6).hex()}"), 0)
    draft.path.mkdir()
    try:
        join_attempt(draft, rank, start)
        draft.path.rename(attempt.path)
    except OSError as error:
        shutil.rmtree(draft.path, ignore_errors=True)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def join_attempt(attempt: AttemptFolder, rank: int, start: Start) -> bool:
    """False if another process has that rank."""
    try:
        for file in (attempt.events_file(rank), attempt.console_file(rank)):
            with file.open("xb") as stream:
                stream.write(encode_line(start))
    except FileExistsError:
        return False
    return True


def claim_attempt(run: RunFolder, start: Start) -> AttemptFolder:
    """Begin the run's next attempt. Of two processes that try at once, one wins and the other is refused."""
    while not begin_attempt(attempt := run.attempt(refuse_if_running(run) + 1), 0, start):
        pass
    return attempt
