"""Time in a scheduler's queue, and allocations that ended as planned."""

from collections.abc import Iterator

from stoker.common.units import counted, duration
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding

_WORTH_A_WORD_S = 60
_ADVICE = "A shorter time limit or fewer nodes start sooner. `stoker jobs` shows why a job waits, and the idle nodes."


def queue_wait(case: Case) -> Iterator[Finding]:
    waits = sorted(case.waits, key=lambda wait: wait.start - wait.end)
    if (total := case.queued_s) >= _WORTH_A_WORD_S or (total >= 10 and case.queue):
        longest, job = waits[0], case.queue.get(waits[0].job)
        who = f"Job {longest.job}" if longest.job else "The job"
        summary = f"{who} waited {duration(longest.end - longest.start)} in the queue"
        summary += f" ({job.reason})" if job and job.reason else ""
        if job and job.granted is None and job.ended is None:
            summary += ", and was still waiting when last seen"
        elif job and job.ready is not None and job.granted is not None and job.ready - job.granted >= 1:
            summary += f", and {duration(job.ready - job.granted)} more for its nodes"
        summary += f". In all, {counted(len(waits), 'wait')} took {duration(total)}." if len(waits) > 1 else "."
        yield Finding("queue-wait", "info", summary, _ADVICE, longest.places[:3], None, len(waits), {"lost_s": total})
    elif untimed := {name: job for name, job in case.queue.items() if job.waited and job.requested is None}:
        name, job = next(iter(untimed.items()))
        reason = f" ({job.reason})" if job.reason else ""
        summary = f"Job {name} waited in the queue{reason}. The output does not show for how long."
        yield Finding("queue-wait", "info", summary, _ADVICE, job.places[:3], count=len(untimed))


def planned_requeues(case: Case) -> Iterator[Finding]:
    for kind, why in (("time-limit", "at its time limit"), ("preempted", "when Slurm took its nodes")):
        if own := [one for one in case.history.requeues if one.cause == kind]:
            summary = f"The job was requeued {counted(len(own), 'time')} {why}."
            advice = "The ledger shows what that cost, as queued, startup and redone."
            yield Finding(kind, "info", summary, advice, [one.place for one in own[:3]], count=len(own))
