"""A run in MLflow's file store: a file for each metric, with a line of time, value and step for each reading."""

import re
from pathlib import Path

from stoker.common.textfile import decode_whole
from stoker.common.units import counted
from stoker.ingest.sheet import Records, Scan
from stoker.record.events import Outcome
from stoker.record.history import place

_MAX_SETTING_BYTES = 1 << 16
_OUTCOMES: dict[str, Outcome] = {"3": "finished", "4": "failed", "5": "interrupted"}


def is_run(folder: Path) -> bool:
    return (folder / "meta.yaml").is_file() and (folder / "metrics").is_dir() and (folder / "params").is_dir()


def metric_files(run: Path) -> list[Path]:
    return sorted(path for path in (run / "metrics").rglob("*") if path.is_file() and not path.name.startswith("."))


def _setting(file: Path) -> str:
    with file.open("rb") as stream:
        return decode_whole(stream.read(_MAX_SETTING_BYTES))


def read(run: Path, files: list[Path], first_source: int, scan: Scan, records: Records) -> None:
    for source, file in enumerate(files, first_source):
        key, bad = file.relative_to(run / "metrics").as_posix(), 0
        with file.open(errors="replace", encoding="utf-8-sig") as lines:
            for number, line in enumerate(iter(lambda: lines.readline(1000), ""), 1):
                try:
                    milliseconds, value, step = map(float, line.split()[:3])
                    records.add_at_step(place(source, number), {key: value}, step, milliseconds / 1000)
                except ValueError:
                    bad += bool(line.strip())
        if bad:
            scan.skipped.append(f"{counted(bad, 'damaged line')} of {key}")
    params = run / "params"
    scan.config |= {file.relative_to(params).as_posix(): _setting(file) for file in params.rglob("*") if file.is_file()}
    if status := re.search(r"(?m)^status: (\d)", _setting(run / "meta.yaml")):
        scan.outcome = _OUTCOMES.get(status[1], "unknown")
