"""What a run noted about itself: caught errors, recompiles, skipped updates and trouble with checkpoints."""

import re
from collections.abc import Iterator

from stoker.common.units import counted
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding, Severity
from stoker.record.history import PlacedNote


def _caught_errors(notes: list[PlacedNote], advice: str) -> Iterator[Finding]:
    totals: dict[str, dict[tuple[int, int], PlacedNote]] = {}
    for placed in notes:  # each process notes its running total
        totals.setdefault(placed.note.text, {})[placed.attempt, placed.rank] = placed
    for text, latest in totals.items():
        count, places = sum(p.note.count for p in latest.values()), [next(iter(latest.values())).place]
        yield Finding(
            "repeated-error", "warning", f"{text.rstrip('.')} ({counted(count, 'time')}).", advice, places, count=count
        )


def noted(case: Case) -> Iterator[Finding]:
    history = case.history

    def of_kind(kind: str) -> list[PlacedNote]:
        return [placed for placed in history.notes if placed.note.kind == kind]

    last = history.attempts[-1] if history.attempts else None
    died = last is not None and last.outcome == "failed"
    yield from _caught_errors(of_kind("error"), "Its traceback is in the run's console. Training went on without it.")
    yield from _caught_errors(
        of_kind("not-recorded") + of_kind("lost-events"), "Training went on, and the record lacks it."
    )
    if recompiles := of_kind("recompile"):
        summary = f"{counted(len(recompiles), 'recompile')}. {recompiles[0].note.text}"
        places = [placed.place for placed in recompiles[:3]]
        yield Finding(
            "recompilation", "warning", summary, "Keep shapes and types fixed.", places, count=len(recompiles)
        )
    if skips := of_kind("skipped-update"):
        fatal = [placed for placed in of_kind("diverged") if last and placed.attempt == last.number]
        summary = f"{counted(len(skips), 'update')} had a non-finite gradient, the first at step {skips[0].note.step}."
        summary += f" {fatal[0].note.text}" if fatal else " Training skipped them and went on."
        advice = "Lower optim.lr, lengthen optim.warmup, or try model.float32_attention=true and model.z_loss=1e-4."
        places = [placed.place for placed in (skips[0], *fatal)]
        yield Finding("nan-loss", "error" if fatal else "warning", summary, advice, places, count=len(skips))
    if failures := of_kind("checkpoint-failed"):
        text = failures[-1].note.text
        kind = "disk-full" if re.search("No space|quota|too large", text) else "exception"
        severity: Severity = "error" if died and last and last.reason == text else "warning"
        advice = "Free some space or lower checkpoint.keep, then resume." if kind == "disk-full" else "Check the disk."
        yield Finding(kind, severity, text, advice, [failures[-1].place], count=len(failures))
    if failures := of_kind("mirror-failed"):
        mirrored = max((placed.note.step or 0 for placed in of_kind("mirrored")), default=0)
        behind = mirrored < max(placed.note.step or 0 for placed in failures)
        state = f"The newest step that reached the bucket is {mirrored}." if mirrored else "No step reached the bucket."
        summary = f"{failures[-1].note.text} {state}"
        advice = (
            "Check the bucket, then run the same command to upload." if behind else "The mirror caught up by itself."
        )
        yield Finding(
            "repeated-error",
            "warning" if behind else "info",
            summary,
            advice,
            [failures[-1].place],
            count=len(failures),
        )
    if damaged := of_kind("checkpoint-damaged"):
        advice = "It was set aside. Check the disk or the bucket if this happens again."
        yield Finding(
            "corrupt-checkpoint", "warning", damaged[0].note.text, advice, [damaged[0].place], count=len(damaged)
        )
