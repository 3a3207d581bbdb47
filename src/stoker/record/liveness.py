"""Whether an attempt is still running, and starting the next one, without a lock."""

import errno
import os
import shutil
import socket
import time

from stoker.common.errors import UserError
from stoker.record.events import Exit, Outcome, Start
from stoker.record.files import EventReader, encode_line, last_events
from stoker.record.store import AttemptFolder, RunFolder

HEARTBEAT_S = 10.0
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


def _rank_state(attempt: AttemptFolder, rank: int) -> tuple[Outcome, Start | None]:
    file = attempt.events_file(rank)
    first = next(EventReader(file).poll(), None)
    start = first if isinstance(first, Start) else None
    tail = last_events(file)
    if ended := next((event for event in reversed(tail) if isinstance(event, Exit)), None):
        return ended.outcome, start
    last_seen = max((event.time for event in tail if event.time), default=file.stat().st_mtime)
    return ("running" if start and is_alive(start, last_seen) else "interrupted"), start


def attempt_state(attempt: AttemptFolder) -> Outcome:
    """An attempt whose process vanished without an exit event was interrupted."""
    states = {_rank_state(attempt, rank)[0] for rank in attempt.ranks()}
    worst_first: tuple[Outcome, ...] = ("running", "failed", "interrupted", "unknown", "finished")
    return next((state for state in worst_first if state in states), "unknown")


def run_state(run: RunFolder) -> Outcome:
    attempts = run.attempts()
    return attempt_state(attempts[-1]) if attempts else "unknown"


def refuse_if_running(run: RunFolder) -> int:
    """The number of the run's last attempt, or 0."""
    attempts = run.attempts() if run.path.is_dir() else []
    if not attempts:
        return 0
    for rank in attempts[-1].ranks():
        state, start = _rank_state(attempts[-1], rank)
        if state == "running" and start:
            wait = "" if start.host == socket.gethostname() else f" If it died, wait {SILENCE_S:.0f} seconds."
            raise UserError(
                f"Run '{run.info().id}' is already running, as process {start.pid} on {start.host}. "
                f"Stop that first, or choose another run id.{wait}"
            )
    return attempts[-1].number


def claim_attempt(run: RunFolder, start: Start) -> AttemptFolder:
    """Begin the run's next attempt. Of two processes that try at once, one wins and the other is refused.

    The folder is filled under another name and renamed, which fails if a rival's folder is there.
    """
    draft = AttemptFolder(run.path / f".attempt-{os.urandom(6).hex()}", 0)
    draft.path.mkdir()
    try:
        for file in (draft.events_file(0), draft.console_file(0)):
            file.write_bytes(encode_line(start))
        while True:
            attempt = run.attempt(refuse_if_running(run) + 1)
            try:
                draft.path.rename(attempt.path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            else:
                return attempt
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
