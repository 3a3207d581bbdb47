"""The process behind console capture: copies two pipes to stdout and stderr, and appends their lines to a file.

It runs as a script on the standard library alone, so that it starts at once and stays small.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import sys
import termios
import time

JOB_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
MAX_LINE_BYTES = 1 << 20


def copy_window_size(terminal: int, pseudo_terminal: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(pseudo_terminal, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def _last_drawn(line: bytes) -> bytes:
    """What is left of a progress bar that redraws itself after carriage returns."""
    return line[line.rfind(b"\r", 0, len(line.rstrip(b"\r"))) + 1 :]


class _Stream:
    def __init__(self, name: str, destination: int) -> None:
        self.name, self.destination = name, destination
        self._unfinished = b""

    def lines(self, data: bytes) -> list[bytes]:
        """The lines that this data completes. No data means the end."""
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = _last_drawn(rest)
        if len(self._unfinished) > (MAX_LINE_BYTES if data else 0):
            lines.append(self._unfinished)
            self._unfinished = b""
        return [_last_drawn(line).rstrip(b"\r") for line in lines]

    def pass_on(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # nobody reads it any more, but the record still wants it
            while data:
                select.select([], [self.destination], [])
                data = data[os.write(self.destination, data) :]


def main(file: str, stdout_pipe: int, stderr_pipe: int) -> None:
    streams = {stdout_pipe: _Stream("stdout", 1), stderr_pipe: _Stream("stderr", 2)}

    def resize(*_: object) -> None:
        for pipe, stream in streams.items():
            copy_window_size(stream.destination, pipe)

    signal.signal(signal.SIGWINCH, resize)
    record, torn = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), False
    while streams:
        for pipe in select.select(list(streams), [], [])[0]:
            try:
                data = os.read(pipe, 1 << 16)
            except OSError:  # how a pseudo-terminal says that its last writer is gone
                data = b""
            stream = streams[pipe] if data else streams.pop(pipe)
            event = {"event": "console", "time": time.time(), "stream": stream.name}
            texts = (line.decode(errors="replace") for line in stream.lines(data))
            if events := "".join(json.dumps(event | {"text": text}) + "\n" for text in texts).encode():
                events = b"\n" * torn + events
                with contextlib.suppress(OSError):  # the recorder reports a failing disk
                    torn = os.write(record, events) < len(events)
            stream.pass_on(data)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
