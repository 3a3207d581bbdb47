"""Jobs' ways through Slurm's queue, from what salloc, srun, sbatch and squeue print."""

import re
from collections.abc import Iterable

import msgspec

from stoker.record.history import Line

TOPIC = "queue"  # of the facts that hold them, by job id

_JOB = r"(\d{1,12}(?:_\d{1,7})?)"
_WORDS = (
    (
        "requested",
        re.compile(rf"(?:Pending job allocation|Submitted batch job) {_JOB}|: job {_JOB} queued and waiting"),
    ),
    ("granted", re.compile(rf"Granted job allocation {_JOB}|: job {_JOB} has been allocated resources")),
    ("ended", re.compile(rf"Relinquishing job allocation {_JOB}|Job allocation {_JOB} has been revoked")),
)
_READY = re.compile(r"(?:salloc|srun): Nodes \S+ are ready for job")
_ASKS = re.compile(r"\$ (?:salloc|srun|sbatch)\b")
_SQUEUE_ROW = re.compile(
    rf"\s*{_JOB}\s+\S+\s+\S.{{0,80}}?\s(PD|PENDING|R|RUNNING)\s+((?:\d{{1,3}}-)?\d{{1,2}}(?::\d\d){{1,2}})\s.*?(\S+)\s*$"
)


class QueuedJob(msgspec.Struct, omit_defaults=True):
    """A time is None where the output does not show it."""

    requested: float | None = None
    granted: float | None = None
    ready: float | None = None
    ended: float | None = None
    last_pending: float | None = None  # when it was last seen to wait
    reason: str = ""
    waited: bool = False
    places: list[int] = []

    @property
    def wait(self) -> tuple[float, float] | None:
        end = next((time for time in (self.granted, self.ended, self.last_pending) if time is not None), None)
        return (
            (self.requested, end) if self.requested is not None and end is not None and end > self.requested else None
        )


def jobs_in(facts: dict[str, dict[str, object]]) -> dict[str, QueuedJob]:
    try:
        return msgspec.convert(facts.get(TOPIC, {}), dict[str, QueuedJob])
    except msgspec.ValidationError:
        return {}


def seconds_of(clock: str) -> int:
    """Of Slurm's [days-][hours:]minutes:seconds."""
    days, _, rest = clock.rpartition("-")
    return int(days or 0) * 86400 + sum(int(part) * 60**at for at, part in enumerate(reversed(rest.split(":"))))


def _see_row(job: QueuedJob, row: re.Match[str], line: Line) -> None:
    if row[2].startswith("P"):
        job.last_pending, job.reason, job.waited = line.time, row[4].strip("()"), True
    elif job.granted is None and line.time is not None:
        job.granted = max(line.time - seconds_of(row[3]), job.last_pending or job.requested or 0)


def queued_jobs(lines: Iterable[Line]) -> dict[str, QueuedJob]:
    jobs: dict[str, QueuedJob] = {}
    asked: Line | None = None
    granted: QueuedJob | None = None
    for line in lines:
        text = line.text[:400]
        if _ASKS.match(text):
            asked = line
        elif granted and _READY.search(text):
            granted.ready, granted = line.time, None
        elif row := _SQUEUE_ROW.match(text):
            if row[1] in jobs:  # a listing may hold anybody's jobs
                _see_row(jobs[row[1]], row, line)
        elif found := next(((name, match) for name, pattern in _WORDS if (match := pattern.search(text))), None):
            name, job = found[0], jobs.setdefault(found[1][1] or found[1][2], QueuedJob())
            job.waited |= "queued and waiting" in text
            if getattr(job, name) is None and not (job.places and job.places[-1] >> 20 == line.place >> 20):
                setattr(job, name, asked.time if asked and name == "requested" else line.time)
                job.places.append(line.place)
            asked, granted = None, job if name == "granted" else granted
    return jobs
