"""Remarks on the curves: spikes, overfitting, and memory that keeps growing."""

from collections.abc import Iterator

import numpy as np

from stoker.common.units import number
from stoker.doctor.case import Case, of_one_rank
from stoker.doctor.finding import Finding
from stoker.doctor.roles import memory_keys
from stoker.doctor.trend import block_medians, local_median, noise
from stoker.doctor.wording import ADVICE
from stoker.record.history import Series

_WINDOW = 20


def loss_spikes(case: Case) -> Iterator[Finding]:
    """A reading far above those both before and after it."""
    if (loss := case.loss) is None or len(loss) < 5:
        return
    loss = loss if np.isfinite(loss.values).all() else loss[np.isfinite(loss.values)]
    values = loss.values
    usual = local_median(values, _WINDOW)
    spikes: list[tuple[float, int, float]] = []
    suspects = np.flatnonzero((values > 1.3 * usual) & (usual > 0))
    for row in sorted(suspects[np.argsort(usual[suspects] - values[suspects])[:200]].tolist()):
        before, after = values[max(0, row - _WINDOW) : row], values[row + 1 : row + 1 + _WINDOW]
        if not len(before) or not len(after) or loss.attempts[row] != loss.attempts[row - len(before)]:
            continue
        level, around = float(np.median(before)), values[max(0, row - 5 * _WINDOW) : row + 5 * _WINDOW]
        height = values[row] - max(level, before[-1] if len(before) < 5 else level)
        far = height > (10 * noise(around) if len(before) >= 5 else 2 * level) and height > max(
            0.3 * level, 0.1 * values[0], 0.01
        )
        if far and (len(loss) < 10 or noise(around) < 0.3 * level) and after.min() < level + height / 2:
            if spikes and row - spikes[-1][1] <= 5:
                spikes[-1] = max(spikes[-1], (height, row, level))
            else:
                spikes.append((height, row, level))
    if 0 < len(spikes) <= max(3, min(50, len(loss) / 100)):  # more are the loss's usual scatter
        _, row, level = max(spikes)
        times = f" {len(spikes)} times, most" * (len(spikes) > 1)
        summary = (
            f"The loss spiked{times} at {case.position(loss, row)}: from {number(level)} to {number(values[row])}."
        )
        advice = "If spikes grow or linger, lower the rate or clip harder, and look at those batches."
        places = [int(loss.places[row]) for _, row, _ in sorted(spikes, reverse=True)[:3]]
        yield Finding("loss-spike", "info", summary, advice, places, count=len(spikes))


def _level_near(loss: Series, evaluation: Series, row: int) -> float:
    by_step = np.isfinite(evaluation.steps[row]) and np.isfinite(loss.steps).all()
    at = int(
        np.searchsorted(loss.steps, evaluation.steps[row], "right")
        if by_step
        else np.searchsorted(loss.places, evaluation.places[row], "right")
    )
    return float(np.median(loss.values[max(0, at - max(1, len(loss) // 20)) : max(1, at)]))


def overfitting(case: Case) -> Iterator[Finding]:
    if (held_out := case.role("eval_loss")) is None or (loss := case.loss) is None:
        return
    held_out = of_one_rank(held_out).latest()
    values = held_out.values
    if len(values) < 2 or not np.isfinite(values).all() or (best := int(values.argmin())) == len(values) - 1:
        return
    then, now = _level_near(loss, held_out, best), _level_near(loss, held_out, -1)
    since = values[best + 1 :]
    recent = float(np.median(since[-max(1, len(since) // 4) :]))
    clear = recent - values[best] > max(0.02 * abs(values[best]), 3 * noise(values) * (len(values) > 5))
    stalled_far_above = len(values) <= 5 and now < 0.9 * values[-1]
    if now < then - 0.02 * abs(then) and (clear or stalled_far_above):
        summary = (
            f"The evaluation loss was lowest at {case.position(held_out, best)} ({values[best]:.5g}) and is now "
            f"{values[-1]:.5g}, "
            f"while the training loss fell from {number(then)} to {number(now)}."
        )
        summary += (
            f" This rests on only {len(values)} evaluations, so it is at most probable." if len(values) <= 3 else ""
        )
        advice = (
            "Use the checkpoint with the lowest evaluation loss. More data, dropout or weight decay would let it "
            "train longer."
        )
        yield Finding(
            "overfitting",
            "warning" if clear and recent > 1.1 * values[best] else "info",
            summary,
            advice,
            [int(held_out.places[row]) for row in (best, -1)],
        )


def memory_leak(case: Case) -> Iterator[Finding]:
    """Memory that rises through nearly every tenth of the last attempt. Warming up rises early and then stops."""
    for key in memory_keys(case.series):
        memory = of_one_rank(case.series[key])
        memory = memory[memory.by_attempt()[-1]]
        if len(memory) < 8 or (case.timed_itself and len(memory) < 1000):
            continue
        levels = block_medians(memory.values, 10)
        rises = np.diff(levels[1:])
        if np.mean(rises > 0.25 * rises.mean()) >= 0.85 and levels[-1] > 1.15 * levels[1] > 0:
            summary = (
                f"'{key}' grew steadily, from {number(memory.values[0])} at {case.position(memory, 0)} to "
                f"{number(memory.values[-1])} at {case.position(memory, -1)}."
            )
            places = [int(memory.places[row]) for row in (0, len(memory) // 2, -1)]
            yield Finding("memory-leak", "warning", summary, ADVICE["memory-leak"], places)
            return
