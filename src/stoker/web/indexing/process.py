"""The server's handle on a worker. Reading is done apart so that it cannot slow the pages or take the server down."""

import contextlib
import os
import subprocess
import sys

import msgspec
import psutil

from stoker.web.indexing.tasks import Result, Task

_MAX_IDLE_BYTES = 130 << 20  # Python keeps much of what a large run took, so such a worker is replaced


class WorkerProcess:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def started(self) -> bool:
        return self._process is not None

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            # -P: a file such as numpy.py in the folder of logs must not be imported. Its own group: Ctrl-C is ours.
            command = [sys.executable, "-P", "-m", "stoker.web.indexing.worker"]
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            self._process = subprocess.Popen(command, stdin=-1, stdout=-1, env=environment, process_group=0)
        return self._process

    def perform(self, task: Task) -> Result:
        process = self.start()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(msgspec.json.encode(task) + b"\n")
            process.stdin.flush()
            result = msgspec.json.decode(process.stdout.readline(), type=Result)
        except (OSError, ValueError, msgspec.DecodeError):
            self.stop()
            return Result(
                error=f"The process that read this run ended with status {process.returncode}.", lost_worker=True
            )
        with contextlib.suppress(psutil.Error):
            if psutil.Process(process.pid).memory_info().rss > _MAX_IDLE_BYTES:
                self.stop()
        return result

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            for pipe in (process.stdin, process.stdout):
                with contextlib.suppress(OSError):
                    pipe.close()  # type: ignore[union-attr]
