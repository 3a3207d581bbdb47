"""Run every rule, and decide which finding is the cause."""

from collections.abc import Callable, Iterator

from stoker.common.units import counted, duration
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding
from stoker.doctor.log_ledger import unsaved_work
from stoker.doctor.rules import curves, death, errors, job_scripts, notes, process, ruin, scheduling, speed
from stoker.record.events import Outcome

Rule = Callable[[Case], Iterator[Finding]]

# Where several ruin a run, the earlier here explains the later.
RUINS: tuple[Rule, ...] = (
    notes.noted,
    ruin.endless_overflow,
    ruin.loss_scale_collapse,
    ruin.nan_loss,
    ruin.lr_zero,
    ruin.loss_stuck,
    ruin.resume_jump,
    ruin.divergence,
)
REMARKS: tuple[Rule, ...] = (
    errors.recompilation,
    curves.memory_leak,
    errors.repeated_errors,
    speed.misleading_rate,
    speed.straggler,
    speed.input_bound,
    speed.slowdown,
    speed.periodic_stalls,
    curves.overfitting,
    curves.loss_spikes,
    job_scripts.script_bugs,
    scheduling.planned_requeues,
    scheduling.queue_wait,
)
_FROM_OUTSIDE = ("time-limit", "preempted", "cancelled", "node-failure")
_SEVERITIES = ("error", "warning", "info")


def _cause(ending: Finding | None, ruined: Finding | None, remarks: list[Finding]) -> Finding | None:
    if ending is None:
        return ruined or next((finding for finding in remarks if finding.severity == "error"), None)
    if ruined and ruined.kind != ending.kind != "loss-scale-collapse":
        explains_a_crash = ruined.kind == "nan-loss" or (ruined.kind, ending.kind) == (
            "loss-scale-collapse",
            "exception",
        )
        if explains_a_crash or ending.kind in _FROM_OUTSIDE:
            return ruined
    leak = next((finding for finding in remarks if finding.kind == "memory-leak"), None)
    if leak and ending.kind in ("device-oom", "host-oom"):
        leak.severity, leak.summary = "error", f"{leak.summary} Running out of memory was the result."
        leak.places.append(ending.places[0])
        return leak
    return ending


def _without_doubles(findings: list[Finding]) -> list[Finding]:
    """A message and a curve may show the same error. The first keeps the evidence of both."""
    errors_by_kind: dict[str, Finding] = {}
    kept = []
    for finding in findings:
        first = errors_by_kind.setdefault(finding.kind, finding) if finding.severity == "error" else finding
        if first is finding:
            kept.append(finding)
        else:
            first.places += [where for where in finding.places[:2] if where not in first.places]
    return kept


def judge(case: Case) -> tuple[Outcome, Finding | None, list[Finding]]:
    """The outcome, the cause, and all findings with the cause first."""
    deaths = list(death.deaths(case))
    ruins, remarks = ([finding for rule in rules for finding in rule(case)] for rules in (RUINS, REMARKS))
    if not any(finding.severity == "error" for finding in deaths):
        noted = any(finding.severity == "error" for finding in notes.noted(case))
        deaths += [*process.stuck(case), *(() if noted else process.wordless_ending(case))]
    ending, ruined = (next((f for f in found if f.severity == "error"), None) for found in (deaths, ruins))
    cause = _cause(ending, ruined, remarks)
    if ending and case.history.from_log and (unsaved := unsaved_work(case)):
        ending.figures |= unsaved
        amounts = [
            counted(int(value), "step") if name.endswith("steps") else duration(value)
            for name, value in unsaved.items()
        ]
        ending.summary += f" Lost since the last checkpoint: {', '.join(amounts)}."
    findings = sorted(deaths + ruins + remarks, key=lambda f: (f is not cause, _SEVERITIES.index(f.severity)))
    outcome = case.history.attempts[-1].outcome if case.history.attempts else "unknown"
    if case.history.from_log:
        stopped = ending is not None and any(f.kind in _FROM_OUTSIDE and f.severity == "error" for f in deaths)
        outcome = "interrupted" if stopped else "failed" if ending else "finished" if case.finished else outcome
    return outcome, cause, _without_doubles(findings)
