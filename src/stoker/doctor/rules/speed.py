"""Remarks on speed: stalls, slowing down, a slow rank, waiting for data, and a printed rate that is not true."""

from collections.abc import Iterator

import numpy as np

from stoker.common.units import counted, duration, number
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding, Severity
from stoker.doctor.pauses import Pauses, find_pauses
from stoker.doctor.throughput import rate_behind_average
from stoker.doctor.trend import block_medians
from stoker.record.history import NO_RANK
from stoker.record.meaning import OWN_TIME

_MIN_STALLS = 4
_MIN_SHARE = 0.01  # of the run. A cheaper stall is not worth a remark


def _periods(pauses: Pauses) -> Iterator[tuple[int, "np.ndarray"]]:
    """Each period with the pauses that keep to it. Every pause belongs to one period at most."""
    left, steps = np.arange(len(pauses.steps)), pauses.steps
    while len(left) >= _MIN_STALLS:
        dearest = np.sort(steps[left[np.argsort(-pauses.seconds[left])[:40]]])
        gaps = np.concatenate(
            [np.diff(dearest), np.diff(steps[left])[:200], (steps[left][2:] - steps[left][:-2])[:200]]
        )
        best: tuple[float, int, np.ndarray] | None = None
        for period in np.unique(gaps[gaps >= 2 * pauses.stride]).astype(int).tolist()[:100]:
            phases = (steps[left] % period).astype(np.int64)
            found, counts = np.unique(phases, return_counts=True)
            kept = left[phases == found[counts.argmax()]]
            hits = len(np.unique(steps[kept]))
            if hits >= max(_MIN_STALLS, 0.7 * (pauses.span // period)) and (
                best is None or pauses.seconds[kept].sum() > best[0]
            ):
                best = pauses.seconds[kept].sum(), period, kept
        if best is None:
            return
        yield best[1:]
        left = np.setdiff1d(left, best[2])


def periodic_stalls(case: Case) -> Iterator[Finding]:
    if case.timed_itself or (pauses := find_pauses(case)) is None:
        return  # the trainer's ledger already says what its pauses were
    for period, rows in sorted(_periods(pauses), key=lambda found: -pauses.seconds[found[1]].sum())[:3]:
        lost = float(pauses.seconds[rows].sum())
        if lost < _MIN_SHARE * pauses.total_s:
            continue
        causes = [pauses.categories[row] for row in rows]
        usual = max(set(causes), key=causes.count)
        at_epochs = (
            (epochs := case.series.get("epoch")) is not None
            and np.ptp(epochs.values) > 0
            and abs(np.ptp(epochs.steps) / np.ptp(epochs.values) / period - 1) < 0.05
        )
        reason, advice = {
            "checkpoint": (" for a checkpoint", "Save less often, or in the background."),
            "eval": (" for an evaluation", "Evaluate less often, or on fewer batches."),
        }.get(usual) or (
            (
                ", once an epoch",
                "Look at what ends an epoch: left-over batches, reshuffling, or restarting the loader's workers.",
            )
            if at_epochs
            else ("", "Look for what runs at that interval: evaluation, saving, logging or garbage collection.")
        )
        summary = (
            f"Training pauses for {duration(float(np.median(pauses.seconds[rows])))} every {period:,} steps{reason}: "
            f"{counted(len(rows), 'time')}, {duration(lost)} in all ({lost / pauses.total_s:.1%})."
        )
        severity: Severity = "warning" if lost > 0.1 * pauses.total_s else "info"
        figures = {"period_steps": period, "lost_s": lost}
        yield Finding(
            "periodic-stall",
            severity,
            summary,
            advice,
            pauses.places[rows[:2]].tolist(),
            count=len(rows),
            figures=figures,
        )


def slowdown(case: Case) -> Iterator[Finding]:
    if (pace := case.pace) is None:
        return
    rows = pace.series.by_attempt()[-1]
    series, gaps = pace.series[rows], np.nan_to_num(pace.strides[rows])
    if len(series) < 20:
        return
    levels = block_medians(series.values, 10)
    early, late = float(np.median(levels[:3])), float(levels[-2:].min())
    lost = float(((series.values - early) * gaps).sum())
    if early > 0 and late > 1.3 * early and lost > 60:
        row = int((np.argmax(levels > (early + late) / 2) + 0.5) * len(series) / 10)
        summary = (
            f"A step took {early:.3g} s at first and takes {levels[-1]:.3g} s now. It had slowed by "
            f"{case.position(series, row)}."
        )
        advice = (
            "Look for a list or graph that grows, a throttled or shared device, a busy file system, or a batch that "
            "grows by design."
        )
        yield Finding(
            "slowdown",
            "warning",
            summary,
            advice,
            [int(series.places[at]) for at in (len(series) // 10, row, -1)],
            figures={"lost_s": lost},
        )


_STRAGGLER_ADVICE = (
    "Check that rank's device for throttling and its share of the data. If the node is at fault, exclude it."
)


def _late_rank(case: Case) -> Iterator[Finding]:
    """In a job that steps in time, all ranks' steps take equally long. Their own work does not."""
    series, step_s = case.history.series[OWN_TIME], case.in_seconds("step_time")
    for rows in reversed(series.by_attempt()):  # ranks may be on other hosts in each
        times = series[rows]
        own = {int(rank): one for rank in np.unique(times.ranks) if len(one := times[times.ranks == rank]) >= 5}
        if len(own) < 2 or step_s is None or not len(steps := step_s[step_s.attempts == times.attempts[0]]):
            continue
        slowest = max(own, key=lambda rank: np.median(own[rank].values))
        others = float(np.median([np.median(one.values) for rank, one in own.items() if rank != slowest]))
        usual, step = float(np.median(own[slowest].values)), float(np.median(steps.values))
        if np.quantile(own[slowest].values, 0.25) > 1.2 * others > 0 and usual - others > max(0.15 * step, 0.002):
            summary = (
                f"Rank {slowest} takes {usual / others:.2f} times as long for its own part of a step as the others, "
                f"which wait {duration(usual - others)} a step for it."
            )
            figures = {"lost_s": (usual - others) * float(np.ptp(own[slowest].steps))}
            yield Finding(
                "straggler", "warning", summary, _STRAGGLER_ADVICE, [int(own[slowest].places[-1])], slowest, 1, figures
            )
            return


def straggler(case: Case) -> Iterator[Finding]:
    if OWN_TIME in case.history.series:
        yield from _late_rank(case)
        return
    key = case.roles["step_time"]
    if key is None or len(ranks := np.setdiff1d((times := case.history.series[key]).ranks, [NO_RANK])) < 2:
        return
    own = {int(rank): times[times.ranks == rank] for rank in ranks}
    medians = {rank: float(np.median(series.values)) for rank, series in own.items() if len(series) >= 5}
    if len(medians) < 2:
        return
    slowest = max(medians, key=medians.__getitem__)
    others = float(np.median([median for rank, median in medians.items() if rank != slowest]))
    if others > 0 and medians[slowest] > 1.2 * others and np.quantile(own[slowest].values, 0.25) > 1.1 * others:
        summary = (
            f"Rank {slowest} takes {medians[slowest] / others:.2f} times as long for a step as the others, which must "
            "wait for it."
        )
        yield Finding("straggler", "warning", summary, _STRAGGLER_ADVICE, [int(own[slowest].places[-1])], slowest)


def input_bound(case: Case) -> Iterator[Finding]:
    data, step = case.in_seconds("data_time"), case.in_seconds("step_time")
    spans = [span for attempt in case.history.attempts for span in attempt.spans]
    waited, worked = (sum(span.seconds for span in spans if span.category == name) for name in ("data", "steps"))
    if waited and not case.timed_itself and case.clock is not None:
        worked = max(0, sum(np.ptp(case.clock.values[rows]) for rows in case.clock.by_attempt()) - waited)
    if worked and waited + worked > 10:
        share, places = waited / (waited + worked), []
    elif data is not None and step is not None and len(data) >= 3 and len(step) >= 3:
        waited, whole = float(np.median(data.values[1:])), float(np.median(step.values[1:]))
        share, places = (
            waited / (whole if whole >= waited else whole + waited) if waited > 0 else 0,
            [int(data.places[len(data) // 2])],
        )
    else:
        return
    if share > 0.3:
        advice = "Use more loader workers, prefetch, or move the data to a local disk."
        yield Finding(
            "input-bound",
            "warning",
            f"{share:.0%} of each step is spent waiting for data.",
            advice,
            places,
            figures={"share": share},
        )


def misleading_rate(case: Case) -> Iterator[Finding]:
    for role in ("tokens_per_s", "samples_per_s"):
        if (printed := case.role(role)) is not None and (true := rate_behind_average(case, printed)):
            summary = (
                f"'{case.roles[role]}' shows {number(printed.values[0])} and then {number(printed.values[-1])}, while "
                "steps take equally long. "
                f"It divides all work since step 0 by this process's age. The true rate is {number(true)}."
            )
            advice = "Divide the work since the last reading by the time since then."
            yield Finding(
                "misleading-rate",
                "warning",
                summary,
                advice,
                [int(printed.places[row]) for row in (0, -1)],
                figures={role: true},
            )
