"""One thing that the workspace shows as a run: a run's folder, or the files of a logged job."""

import os
import zlib
from pathlib import Path

import msgspec


class LogPath(msgspec.Struct, frozen=True):
    path: bytes  # a file's name need not be Unicode
    rank: int | None
    context: str


class Target(msgspec.Struct, frozen=True):
    place: bytes  # the run's folder, or the job's name
    logs: tuple[LogPath, ...] | None = None
    mlflow_run: bytes | None = None
    found_in_folder: bool = False

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.place))

    def files(self) -> list[Path]:
        """Those that hold its events or lines."""
        if self.logs is not None:
            return [Path(os.fsdecode(log.path)) for log in self.logs]
        folders = [entry.path for entry in os.scandir(self.path) if entry.name.startswith(("attempt-", "job-"))]
        return sorted(
            Path(entry.path)
            for folder in folders
            for entry in os.scandir(folder)
            if entry.name.startswith(("rank-", "stages.", "job.json"))
        )


def stamp_of(files: list[Path]) -> int:
    """A number that changes when any of the files does."""
    facts = [(str(file), (found := file.stat()).st_size, found.st_mtime_ns, found.st_ino) for file in files]
    return zlib.crc32(ascii(facts).encode())
