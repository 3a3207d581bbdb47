"""The user's jobs as Slurm and their records see them, and stopping them."""

import contextlib
import getpass
import os
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.common.errors import UserError
from stoker.doctor.report import diagnose
from stoker.doctor.signatures import is_notable
from stoker.launch.slurm import commands
from stoker.launch.slurm.commands import ACTIVE, Listed, SlurmError
from stoker.launch.slurm.endings import listing_of, open_jobs, settle
from stoker.record.liveness import is_live, rank_state, run_state
from stoker.record.loading import load_run
from stoker.record.queueing import seconds_of
from stoker.record.store import RunFolder, Store
from stoker.record.submission import JobFolder, Submission, is_over, jobs_of

RECENT_S = 24 * 3600  # for which a job that has ended stays on the board
_RATE_STEPS = 50


def _mine(jobs: Mapping[JobFolder, Submission]) -> dict[JobFolder, Submission]:
    return {job: submission for job, submission in jobs.items() if submission.user == getpass.getuser()}


def settle_quietly(runs: Sequence[RunFolder]) -> None:
    """Before a run is judged. Slurm is asked only about a job that has no ending and shows no life."""
    silent = [run for run in runs if jobs_of(run) and not (is_live(run_state(run)) and _living(run))]
    with contextlib.suppress(SlurmError, OSError):
        if jobs := _mine(open_jobs(silent)):
            settle(jobs, commands.my_jobs() if any(own.job_id for own in jobs.values()) else {})


def _living(run: RunFolder) -> list[tuple[str, int]]:
    states = (rank_state(attempt, rank) for attempt in run.attempts()[-1:] for rank in attempt.ranks())
    return [(one.start.host, one.start.pid) for one in states if one.start and is_live(one.state)]


def _from_slurm(listed: Listed | None) -> dict[str, Any]:
    waiting = listed is not None and listed.state == "PENDING"
    timed = listed is not None and listed.state in ACTIVE and listed.time_left[:1].isdigit()
    return {
        "slurm_state": listed and listed.state,
        "reason": listed.reason if listed and waiting and listed.reason != "None" else None,
        "expected_start": listed.start if listed and waiting and listed.start[:1].isdigit() else None,
        "partition": listed and listed.partition,
        "time_left_s": seconds_of(listed.time_left) if listed and timed else None,
    }


class Board:
    def __init__(self, store: Store, everything: bool) -> None:
        self._store, self._everything = store, everything
        self._known: dict[JobFolder, tuple[object, dict[str, Any]]] = {}

    def _progress(self, job: JobFolder) -> dict[str, Any]:
        """Read again only if the run may have changed."""
        stage = job.last_stage()
        stamp = (stage, job.attempts(), time.time() if stage and stage.kind == "allocated" else 0)
        if self._known.get(job, (None,))[0] != stamp:
            report = diagnose(load_run(job.run, is_notable))
            loss, steps = report.case.loss, report.history.config.get("steps")
            step = int(loss.steps[-1]) if loss and loss.steps[-1] >= 0 else None
            pace = report.throughput.get("steps_per_s") or (loss and _pace(loss[loss.attempts == loss.attempts[-1]]))
            to_go = (
                steps - step if isinstance(steps, int) and step is not None and report.outcome == "running" else None
            )
            warnings = [finding.kind for finding in report.findings if finding.severity == "warning"]
            self._known[job] = (
                stamp,
                {
                    "step": step,
                    "steps": steps if isinstance(steps, int) else None,
                    "loss": float(loss.values[-1]) if loss else None,
                    "needs_s": to_go / pace if to_go is not None and pace else None,
                    "parameters": report.history.config.get("info.parameters.total"),
                    "cause": report.cause and report.cause.kind,
                    "warnings": list(dict.fromkeys(warnings)),
                },
            )
        return self._known[job][1]

    def _row(self, job: JobFolder, submission: Submission, listed: Listed | None) -> dict[str, Any]:
        info = job.run.info()
        names = {"run": info.id, "project": info.project, "group": info.group, "name": info.name}
        return (
            {"job": submission.job_id or None, **names, "state": run_state(job.run)}
            | _from_slurm(listed)
            | self._progress(job)
        )

    def look(self) -> dict[str, Any]:
        """It costs one call of squeue and one of sinfo, and one of sacct when a job has left the queue unseen."""
        newest = (job for run in self._store.runs() for job in jobs_of(run)[-1:])
        jobs = _mine({job: submission for job in newest if (submission := job.submission())})
        unsettled, asks = _mine(open_jobs(job.run for job in jobs)), commands.is_present() or not jobs
        listed = commands.my_jobs() if asks else {}
        with contextlib.suppress(OSError):  # a store that cannot be written can still be shown
            settle({job: own for job, own in unsettled.items() if asks or not own.job_id}, listed)
        rows = []
        for job, submission in sorted(jobs.items(), key=lambda item: item[0].run.info().created):
            stage = job.last_stage()
            if self._everything or not (stage and is_over(stage) and time.time() - stage.time > RECENT_S):
                rows.append(self._row(job, submission, listing_of(submission, listed)))
        own = {found.id for submission in jobs.values() if (found := listing_of(submission, listed))}
        for other in (one for one in listed.values() if one.id not in own and one.state in ACTIVE):
            state = "queued" if other.state == "PENDING" else other.state.lower()
            rows.append({"job": other.id, "run": None, "name": other.name, "state": state} | _from_slurm(other))
        return {"jobs": rows, "partitions": commands.idle_nodes() if asks else {}}


def _pace(loss: Any) -> float | None:
    steps, times = loss.steps[-_RATE_STEPS:], loss.times[-_RATE_STEPS:]
    return (
        float((steps[-1] - steps[0]) / (times[-1] - times[0]))
        if times[-1] > times[0] and steps[-1] > steps[0]
        else None
    )


def cancel(runs: Sequence[RunFolder]) -> list[RunFolder]:
    """Gives those that were queued or running. Each gets SIGTERM, on which the trainer saves."""
    jobs = open_jobs(runs)
    listed = commands.my_jobs() if any(own.job_id for own in jobs.values()) else {}
    queued = {
        job.run: found.id for job, own in jobs.items() if (found := listing_of(own, listed)) and found.state in ACTIVE
    }
    if queued:
        commands.call("scancel", *queued.values())
    stopped = list(queued)
    for run in (run for run in runs if run not in queued):
        keepers = [
            (s.host, s.pid) for job in jobs if job.run == run and (s := job.last_stage()) and s.kind == "allocated"
        ]
        if not (living := _living(run)):
            continue
        here = [pid for host, pid in keepers or living if host == socket.gethostname()]
        if not here:
            raise UserError(
                f"Run '{run.info().id}' is not in Slurm's queue, and runs on {living[0][0]}. Stop it there."
            )
        for pid in here:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        stopped.append(run)
    if any(own.job_id for own in jobs.values()):
        settle(_mine(jobs), commands.my_jobs())
    return stopped
