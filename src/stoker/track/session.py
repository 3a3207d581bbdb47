"""All that runs beside a tracked script, from `init` to the way it ends."""

import contextlib
import os
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING

from stoker.record.events import Console, Exit, Outcome, Start
from stoker.record.files import append_events
from stoker.track.console import ConsoleCapture
from stoker.track.faults import Faults
from stoker.track.joining import Seat
from stoker.track.monitor import Monitor
from stoker.track.recorder import Recorder, warn

if TYPE_CHECKING:
    from stoker.track.saving import SavedFiles

FILES_WAIT_S = 30.0


def _ending(exit_code: int | None, error: BaseException | None) -> tuple[Outcome, str, int | None]:
    if isinstance(error, SystemExit):
        exit_code, error = error.code if isinstance(error.code, int | None) else 1, None
    if error:
        return (
            "interrupted" if isinstance(error, KeyboardInterrupt) else "failed",
            f"{type(error).__name__}: {error}"[:1000],
            None,
        )
    return ("failed", f"exit status {exit_code}", exit_code) if exit_code else ("finished", "", None)


class Session:
    def __init__(self, seat: Seat, start: Start, watch_host: bool, capture_console: bool) -> None:
        self.pid = os.getpid()
        self.recorder = Recorder(seat.run, seat.attempt, seat.rank, start, seat.guest)
        self.faults = Faults(self.recorder)
        self.passing_error: BaseException | None = None  # that was on its way up when the script called `finish`
        self._files: SavedFiles | None = None
        self._capture: ConsoleCapture | None = None
        self._monitor = Monitor(self.recorder, watch_host, self._refresh_files)
        if capture_console:
            with self.faults.catching("the console"):
                self._capture = ConsoleCapture(seat.attempt.console_file(seat.rank))

    def saved_files(self) -> "SavedFiles":
        from stoker.track.saving import SavedFiles

        self._files = self._files or SavedFiles(self.recorder)
        return self._files

    def _refresh_files(self, ending: bool = False) -> None:
        if self._files:
            with self.faults.catching("saved files"):
                self._files.refresh(ending)

    def _record_traceback(self, error: BaseException) -> None:
        """For one that Python prints only after the capture has ended."""
        if not isinstance(error, SystemExit) and not self.recorder.guest:
            lines = "".join(traceback.format_exception(error)).splitlines()
            with contextlib.suppress(OSError):
                file = self.recorder.attempt.console_file(self.recorder.rank)
                append_events(file, (Console(time.time(), "stderr", line) for line in lines))

    def _copy_last_files(self) -> None:
        copier = threading.Thread(target=self._refresh_files, args=(True,), daemon=True)
        try:
            copier.start()
        except RuntimeError:  # Python 3.12 starts no thread at exit
            self._refresh_files(ending=True)
            return
        copier.join(FILES_WAIT_S)
        if copier.is_alive():
            warn(f"saved files were still being copied after {FILES_WAIT_S:.0f} s, so the run has their earlier state.")

    def close(self, exit_code: int | None, error: BaseException | None) -> None:
        if isinstance(error, SystemExit) and error.code and isinstance(error.__context__, Exception):
            error = error.__context__  # a wrapper, such as PyTorch's for workers, caught it and exited
        self.passing_error = None if error else sys.exception()
        printed = self._capture is not None and error is getattr(sys, "last_value", None)
        if self._files:
            self._copy_last_files()
        self._monitor.stop()
        self.faults.close()
        if self._capture:
            self._capture.close()
        if error and not printed:
            self._record_traceback(error)
        self.recorder.finish(*_ending(exit_code, error))

    def died_after_all(self, error: BaseException) -> None:
        """`finish` was called in a `finally`, and the error then ended the process."""
        self._record_traceback(error)
        if not self.recorder.guest:
            self.recorder.write(Exit(time.time(), *_ending(None, error)))
