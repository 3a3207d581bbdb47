"""What a run's jobs add to its history: waits in the queue, Slurm's own words, and endings that no rank saw."""

import time

from stoker.record.history import Attempt, History, Line, Requeue, Wait, place
from stoker.record.store import RunFolder
from stoker.record.submission import Stage, is_over, jobs_of

QUEUED = "it waits in the queue"


def _attempt_for(history: History, number: int, when: float) -> Attempt:
    """An allocation in which no process began stands as an attempt without ranks."""
    if found := next((attempt for attempt in history.attempts if attempt.number == number), None):
        return found
    history.attempts.append(Attempt(number, when, when))
    return history.attempts[-1]


def _close(history: History, stage: Stage, number: int) -> None:
    """Ranks on other hosts count as alive for a while after their last word, and this knows better."""
    attempt = _attempt_for(history, number, stage.time)
    if is_over(stage) and (not attempt.lives or stage.kind != "finished" or attempt.outcome == "interrupted"):
        attempt.outcome = stage.kind  # type: ignore[assignment]
        attempt.reason = attempt.reason if attempt.status or ": " in attempt.reason else stage.text
    elif attempt.outcome == "running" or any(
        "*** JOB" in line.text for line in history.lines if line.attempt == number
    ):
        attempt.outcome = "interrupted"
    attempt.hung_s = None


def _add_stages(history: History, stages: dict[int, Stage], source: int, job: str, newest: bool) -> dict[int, str]:
    recorded = max((attempt.number for attempt in history.attempts if attempt.lives), default=0)
    placed = [(place(source, number), stage) for number, stage in stages.items()]
    queued: tuple[int, Stage] | None = None
    number = 0  # of the attempt that the stages are about
    for index, (where, stage) in enumerate(placed):
        if queued and stage.kind != "said":
            history.waits.append(Wait(queued[1].time, max(queued[1].time, stage.time), job, [queued[0], where]))
        began = next((later.attempts for _, later in placed[index:] if later.kind == "allocated"), recorded) >= number
        last = newest and not any(later.kind in ("queued", "allocated") for _, later in placed[index + 1 :])
        if stage.kind in ("queued", "allocated"):
            if stage.cause and began:
                history.requeues.append(Requeue(number, stage.cause, stage.text, where))
            queued, number = (where, stage) if stage.kind == "queued" else None, stage.attempts + 1
        elif stage.kind == "said":
            if (began and not queued) or (last and number > recorded):
                history.lines.append(Line(stage.text, where, stage.time, None, number))
        else:
            if (began and not queued) or (last and number > recorded):
                _close(history, stage, number)
            queued = None
    final = next((stage for _, stage in reversed(placed) if stage.kind != "said"), None)
    if newest and final and final.kind in ("queued", "allocated") and final.attempts >= recorded:
        attempt = _attempt_for(history, number, now := max(time.time(), final.time))
        attempt.outcome, attempt.reason = "running", QUEUED if queued else ""
        history.waits += [Wait(final.time, now, job, [queued[0]])] if queued else []
    return {where: stage.text for where, stage in placed}


def add_jobs(history: History, run: RunFolder) -> None:
    quotes: dict[int, str] = {}
    for job in (jobs := jobs_of(run)):
        submission = job.submission()
        history.config = (submission.settings if submission else {}) | history.config
        history.sources.append(job.stages_file.relative_to(run.path).as_posix())
        job_id = submission.job_id if submission else ""
        quotes |= _add_stages(history, job.stages(), len(history.sources) - 1, job_id, job is jobs[-1])
    if jobs:
        history.lines.sort(key=lambda line: line.attempt)
        of_ranks = history.quote
        history.quote = lambda places: of_ranks(set(places) - quotes.keys()) | quotes
