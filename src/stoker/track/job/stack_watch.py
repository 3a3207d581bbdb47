"""Records stacks when somebody asks for them, and asks for them itself when the whole job has fallen silent."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from stoker.common.units import counted, duration
from stoker.record.events import Note, ProcessStack, Stacks
from stoker.record.live import POLL_S, LiveFolder, Request, live_ranks
from stoker.record.state import HANG_S
from stoker.record.store import RunFolder
from stoker.track.job.rendezvous import ATTEMPT_VARIABLE
from stoker.track.recording.recorder import Recorder
from stoker.track.recording.tally import Faults

NEWS_DELAY_S = 2 * POLL_S  # until one process learns that another was active
_LONGEST_TICK_S = 5.0  # more between two looks means that the job was suspended, which is no silence
_LONGEST_SILENCES = 3  # a job with long pauses is given so many times its longest, as for the state `hung`


def take_all_stacks(recorder: Recorder, key: str, seconds: float) -> None:
    """Before a hung job is stopped: have every rank record its stacks, and wait until they have."""
    folder = LiveFolder(recorder.run)
    request = Request("hang", f"{recorder.attempt.number}-{key}")
    with contextlib.suppress(OSError):  # the job must stop all the same. Its report says that stacks are missing
        folder.ask(request)
        folder.wait_for_answers(request, live_ranks(recorder.attempt), seconds)


class StackWatch:
    def __init__(self, recorder: Recorder, faults: Faults, take: Callable[[], list[ProcessStack]]) -> None:
        """`take` gives the stacks of the processes that this one answers for."""
        self.silent_s = 0.0  # since any process of the job last logged or printed
        self._recorder = recorder
        self._faults = faults
        self._take = take
        self._folder = LiveFolder(recorder.run)
        self._own_activity = 0.0
        self._job_activity = 0
        self._longest_silence_s = 0.0
        self._asked = False  # in this silence
        self._answered: set[Request] = set()
        with contextlib.suppress(OSError):
            self._answered.update(self._folder.requests())  # those of earlier attempts
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="stoker-stacks", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    @property
    def silence_key(self) -> str:
        """The same in all processes of the job during one silence, and another in the next."""
        return str(self._job_activity)

    def _tell_wrapper(self) -> None:
        """A `stoker exec` around this process must not take a job for silent that logs to a run of its own."""
        attempt = os.environ.get(ATTEMPT_VARIABLE)
        if attempt and Path(attempt).parent != self._recorder.run.path:
            LiveFolder(RunFolder(Path(attempt).parent)).mark_activity()

    def _was_active(self) -> bool:
        """Whether any process of the job was, since the last look."""
        own = self._recorder.last_activity()
        here = own != self._own_activity
        self._own_activity = own
        elsewhere = False
        with contextlib.suppress(OSError):  # the recorder reports a failing disk
            elsewhere = self._folder.activity() != self._job_activity
            if here and not elsewhere:  # of a thousand busy ranks, few need to write
                self._folder.mark_activity()
            self._job_activity = self._folder.activity()
            if here:
                self._tell_wrapper()
        return here or elsewhere

    def _follow_silence(self, seconds: float) -> None:
        if self._was_active():
            if self._asked:
                self._recorder.note("silence-ended", f"The job went on after {duration(self.silent_s)} of silence.")
            self._longest_silence_s = max(self._longest_silence_s, self.silent_s)
            self._asked = False
            self.silent_s = 0.0
            return
        self.silent_s += seconds
        limit = max(HANG_S, _LONGEST_SILENCES * self._longest_silence_s) + NEWS_DELAY_S
        if self.silent_s > limit and not self._asked:
            self._asked = True
            self._folder.ask(Request("silence", f"{self._recorder.attempt.number}-{self.silence_key}"))

    def _answer(self, request: Request) -> None:
        recorder = self._recorder
        now = time.time()
        processes = self._take()
        stacks = Stacks(request.name, request.trigger, round(self.silent_s, 1), processes)
        living = sum(process.state != "exited" for process in processes)
        which = "one process" if living == 1 else f"{living:,} processes"
        threads = counted(sum(len(process.threads) for process in processes), "thread")
        recorder.write(Note(now, "stacks", f"Took the stacks of {which}: {threads}.", recorder.step, stacks=stacks))
        recorder.beat()  # a state is read from the end of the file, which stacks may fill
        if not recorder.guest:
            self._folder.acknowledge(request, recorder.rank)

    def _run(self) -> None:
        looked_at = time.monotonic()
        while not self._stopped.wait(POLL_S):
            now = time.monotonic()
            requests: list[Request] = []
            with contextlib.suppress(OSError):
                self._follow_silence(min(now - looked_at, _LONGEST_TICK_S))
                requests = self._folder.requests()
            looked_at = now
            for request in requests:
                # After a hang's stacks the job is stopped, and those of its dying processes would hide them.
                superseded = request.trigger == "silence" and Request("hang", request.key) in self._answered
                if request not in self._answered and not superseded:
                    self._answered.add(request)
                    with self._faults.catching("stacks"):
                        self._answer(request)
