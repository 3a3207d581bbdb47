"""Writes one process's events for one attempt. A failing disk never stops the caller."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from stoker import __version__
from stoker.common.safetext import strict, strict_number
from stoker.record.events import FORMAT, Config, Event, Exit, Heartbeat, Metrics, Note, Outcome, Start
from stoker.record.files import EventWriter
from stoker.record.liveness import HEARTBEAT_S, claim_attempt, process_start_time
from stoker.record.store import RunFolder

FINISH_WAIT_S = 5.0


def warn(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # stderr may be closed, or on the same full disk
        print(f"stoker: {message}", file=sys.stderr, flush=True)


class Recorder:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.started = process_start_time(os.getpid()) or time.time()
        start = Start(self.started, FORMAT, socket.gethostname(), os.getpid(), sys.argv, __version__)
        self.attempt = claim_attempt(run, start)
        self.lost_events = 0
        self._writer = EventWriter(self.attempt.events_file(0))
        self._finished = threading.Event()
        self._keeper = threading.Thread(target=self._beat_and_sync, name="stoker-heartbeat", daemon=True)
        self._keeper.start()

    def write(self, event: Event) -> None:
        try:
            self._writer.write(event)
        except OSError as error:
            self.lost_events += 1
            if self.lost_events == 1:
                warn(f"cannot write the run's record ({error}). The run goes on, and so will the record when it can.")

    def metrics(self, values: Mapping[str, float], step: int | None) -> None:
        numbers: dict[str, Any] = {key: strict_number(float(value)) for key, value in values.items()}
        self.write(Metrics(time.time(), numbers, step))

    def config(self, values: dict[str, Any]) -> None:
        self.write(Config(time.time(), strict(values)))

    def note(self, kind: str, text: str, step: int | None = None, count: int = 1) -> None:
        self.write(Note(time.time(), kind, text, step, count))

    def finish(self, outcome: Outcome, reason: str = "") -> None:
        if self.lost_events:
            self.note("lost-events", "Events could not be written to the record.", count=self.lost_events)
        self.write(Exit(time.time(), outcome, reason))
        self._finished.set()
        self._keeper.join(FINISH_WAIT_S)

    def _beat_and_sync(self) -> None:
        finished = False
        while not finished:
            finished = self._finished.wait(HEARTBEAT_S)
            if not finished:
                self.write(Heartbeat(time.time()))
            with contextlib.suppress(OSError):  # a disk that fails here fails the next write, which is reported
                self._writer.sync()
        self._writer.close()
