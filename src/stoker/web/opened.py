"""What `stoker ui` was given, and the runs that are in it now."""

import os
from collections.abc import Sequence
from pathlib import Path

from stoker.common.errors import UserError
from stoker.common.safetext import printable
from stoker.record.store import RunFolder, Store
from stoker.web.confinement import OutsideError, resolved_within
from stoker.web.target import LogPath, Target


def _subfolders(folder: str | Path) -> list[str]:
    try:
        return sorted(entry.path for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith("."))
    except OSError:  # one unreadable project must not hide the others
        return []


def _run_folders(store: Path) -> list[str]:
    runs = (run for project in _subfolders(store) for run in _subfolders(project))
    return [run for run in runs if os.path.lexists(f"{run}/run.json")]


class Opened:
    def __init__(self, paths: Sequence[Path], one_job: bool = False) -> None:
        """With no path, the store."""
        if missing := next((path for path in paths if not path.is_file() and not path.is_dir()), None):
            raise UserError(
                f"{missing} is neither a file nor a folder." if missing.exists() else f"{missing} does not exist."
            )
        self.stores = [Store(path) for path in paths if path.is_dir() and _run_folders(path)] if paths else [Store()]
        self._others = [path for path in paths if all(store.root != path.absolute() for store in self.stores)]
        self._one_job = one_job
        self.names = [printable(str(path)) for path in paths or [self.stores[0].root]]
        self.roots = [os.path.realpath(path) for path in paths or [self.stores[0].root]]

    def targets(self) -> dict[str, Target]:
        """By the key that names each in the API."""
        folders = [folder for store in self.stores for folder in _run_folders(store.root)]
        jobs: list[tuple[str, Target]] = []
        if self._others:
            from stoker.ingest.jobs import find_jobs

            for found in find_jobs([path for path in self._others if path.exists()], self._one_job):
                if isinstance(found, RunFolder):
                    folders.append(str(found.path))
                elif files := [file for file in found.files if self._holds(file.path)]:
                    logs = tuple(LogPath(os.fsencode(file.path), file.rank, file.context) for file in files)
                    mlflow_run = os.fsencode(found.mlflow_run) if found.mlflow_run else None
                    jobs.append((found.name, Target(os.fsencode(found.name), logs, mlflow_run, found.found_in_folder)))
        runs = [("/".join(Path(folder).parts[-2:]), Target(os.fsencode(folder))) for folder in dict.fromkeys(folders)]
        targets: dict[str, Target] = {}
        for name, target in runs + jobs:
            key = printable(name)
            while key in targets:
                key += "+"
            targets[key] = target
        return targets

    def _holds(self, path: Path) -> bool:
        try:
            return bool(resolved_within(path, self.roots))
        except OutsideError:
            return False
