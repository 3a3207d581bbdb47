"""Ways in which a run is ruined while it goes on running."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from stoker.common.units import counted, number
from stoker.doctor.case import Case, of_one_rank
from stoker.doctor.finding import Finding
from stoker.doctor.trend import block_medians, noise, tail_start
from stoker.doctor.wording import ADVICE
from stoker.record.history import Series
from stoker.record.meaning import is_eval, is_loss, is_whole_loss

_OVERFLOW = re.compile(r"(?i)overflow.{0,120}(?:scale|reducing) to:? (\d+(?:\.\d+)?(?:e-?\d+)?)")


def _places(series: Series, *rows: int) -> list[int]:
    return list(dict.fromkeys(int(series.places[row]) for row in rows if -len(series) <= row < len(series)))


def _wasted(series: Series, row: int) -> dict[str, float]:
    seconds = series.times[-1] - series.times[row]
    return {"lost_s": float(seconds)} if seconds > 0 else {}


def nan_loss(case: Case) -> Iterator[Finding]:
    if (loss := case.loss) is None or any(placed.note.kind == "skipped-update" for placed in case.history.notes):
        return
    bad, hidden = ~np.isfinite(loss.values), False
    norm = case.role("grad_norm")
    if norm is not None and loss.values[-1] == 0 and np.isnan(norm.values[-1]):  # Hugging Face's trainer logs NaN as 0
        bad, hidden = bad | (loss.values == 0), True
    if not bad.any():
        return
    start, count = tail_start(bad), int(bad.sum())
    if start == len(loss) or (start == len(loss) - 1 and count > 3 and case.finished):
        first = int(bad.argmax())
        summary = (
            f"The loss was not finite at {counted(count, 'reading')}, first at {case.position(loss, first)}, and "
            "recovered."
        )
        yield Finding(
            "nan-loss",
            "warning",
            summary,
            "Check those batches for empty targets or overflow.",
            _places(loss, first),
            count=count,
        )
        return
    summary = (
        f"The loss is not finite from {case.position(loss, start)} to the end "
        f"({counted(len(loss) - start, 'reading')})."
    )
    summary += " The log shows it as 0, beside a gradient norm of NaN." if hidden else ""
    advice = (
        ADVICE["nan-loss"]
        if start
        else "It was never finite. Check the data, the labels and the precision; try bf16 or fp32."
    )
    places = _places(loss, start, *([start - 1] if start else []), -1)
    yield Finding("nan-loss", "error", summary, advice, places, count=len(loss) - start, figures=_wasted(loss, start))


def endless_overflow(case: Case) -> Iterator[Finding]:
    """Overflows since the last reading that took the loss scale to 1 or below. Start-up's stop far above that."""
    falls = [(line, match) for line in case.history.lines[-3000:] if (match := _OVERFLOW.search(line.text))]
    last = [(line, float(match[1])) for line, match in falls if not case.went_on_after(line)[0]]
    if len({scale for _, scale in last}) >= 5 and last[-1][1] <= 1 and not case.finished:
        summary = (
            f"Every step{case.position_before(last[0][0])} overflowed, and the loss scale fell to "
            f"{number(last[-1][1])}."
        )
        places = [last[-1][0].place, last[0][0].place]
        yield Finding("loss-scale-collapse", "error", summary, ADVICE["loss-scale-collapse"], places, count=len(last))


def loss_scale_collapse(case: Case) -> Iterator[Finding]:
    scale = case.role("loss_scale")
    if scale is None or len(scale) < 5 or case.progress is None:
        return
    values = scale.values
    recent = case.progress.places[-min(3, len(case.progress))]
    if (
        0 <= values[-1] <= 1
        and values.max() >= 256
        and scale.places[-1] >= recent
        and (values[-1] < 1e-2 or not case.finished)
        and values[-50:].max() >= 256 * values[-1]
    ):
        last_high = int(np.flatnonzero(values >= 256)[-1])
        summary = (
            f"The loss scale fell from {number(values[last_high])} at {case.position(scale, last_high)} to "
            f"{number(values[-1])}: gradients overflow at any scale."
        )
        yield Finding(
            "loss-scale-collapse", "error", summary, ADVICE["loss-scale-collapse"], _places(scale, -1, last_high)
        )


def _began_at_the_start(loss: Series) -> bool:
    return len(loss) < 2 or not loss.steps[0] > 3 * (loss.steps[1] - loss.steps[0]) + 1


def loss_stuck(case: Case) -> Iterator[Finding]:
    if (loss := case.loss) is None or len(loss) < 10 or not np.isfinite(loss.values[-1]):
        return
    key = case.roles["train_loss"] or ""
    if not is_whole_loss(key) and sum(is_loss(other) and not is_eval(other) for other in case.series) > 1:
        return  # one term of several may rest
    values = loss.values
    start = tail_start(values == values[-1])
    # A loss that was already within a few of its last digits has converged.
    sudden = start == 0 or (np.abs(values[max(0, start - 5) : start] - values[-1]) > 0.05).all()
    if len(values) - start >= 10 and sudden:
        summary = (
            f"The loss is exactly {number(values[-1])} from {case.position(loss, start)} to the end, so nothing is "
            "learned."
        )
        advice = (
            "Check that the labels are not all masked."
            if values[-1] == 0
            else "Check that the optimizer steps and the weights are not frozen."
        )
        hints = [line.place for line in case.history.lines if re.search(r"(?i)mismatch|ignored", line.text)]
        places = [*_places(loss, start), *(hints[:1] if len(hints) >= 3 else []), *_places(loss, -1)]
        yield Finding("loss-stuck", "error", summary, advice, places, figures=_wasted(loss, start))
    elif len(values) >= 30 and _began_at_the_start(loss) and np.isfinite(values).all() and not loss.steps[-1] < 200:
        level, levels = float(np.median(values)), block_medians(values, 6)
        if level > 0 and np.ptp(levels) < 0.003 * level and noise(values) < 0.01 * level:
            classes = np.exp(min(level, 20))
            chance = (
                f", which is chance among {round(classes)} classes"
                if classes < 200 and abs(np.log(max(2, round(classes))) - level) < 0.01
                else ""
            )
            summary = f"The loss has probably never moved: it stays near {number(level)}{chance}."
            advice = (
                "Check that gradients reach the weights, that the rate is sensible, and that labels match their inputs."
            )
            yield Finding("loss-stuck", "error", summary, advice, _places(loss, 0, -1))


def divergence(case: Case) -> Iterator[Finding]:
    if (loss := case.loss) is None or not is_whole_loss(case.roles["train_loss"] or ""):
        return
    loss = loss[loss.by_attempt()[-1]]
    loss = loss if np.isfinite(loss.values).all() else loss[np.isfinite(loss.values)]
    if len(loss) < 12 or loss.values.min() <= 0:
        return
    levels = block_medians(loss.values, min(50, len(loss) // 3))
    best = int(levels.argmin())
    size = len(loss) / len(levels)
    calm = loss.values[: max(6, int((best + 1) * size))][-200:]
    margin = max(0.5 * levels[best], 0.3 * (levels[0] - levels[best]), 6 * noise(calm))
    tail = loss.values[-max(5, int(size)) :]
    recovering = (
        levels[-1] - levels[best] < 0.5 * (levels[best:].max() - levels[best]) and levels[-1] < 0.9 * levels[-2]
    )
    if np.quantile(tail, 0.2) > levels[best] + margin and not recovering:
        low = int((best + 0.5) * size)
        start = min(len(loss) - 1, max(low, tail_start(loss.values > levels[best] + margin / 2)))
        summary = (
            f"The loss rose from {number(levels[best])} to {number(levels[-1])}, beginning at "
            f"{case.position(loss, start)}, and did not come back."
        )
        advice = "Resume from before the rise with a lower rate, a longer warm-up or tighter clipping."
        yield Finding(
            "divergence", "error", summary, advice, _places(loss, start, low, -1), figures=_wasted(loss, start)
        )


def lr_zero(case: Case) -> Iterator[Finding]:
    if (rate := case.role("lr")) is None or (loss := case.loss) is None:
        return
    rate = of_one_rank(rate).latest()
    start = tail_start(rate.values == 0)
    if len(rate) - start < max(5, 0.1 * len(rate)):
        return
    before = rate.values[:start][rate.values[:start] > 0]
    # With few decimals a small rate shows as 0, and the rates before it are small multiples of the last digit.
    rounded = not len(before) or (
        f"{before[-1]:.5e}"[2:7] == "00000"
        and before.max() < 100 * before[-1]
        and before[-1] >= 1e-6
        and (before == before[-1]).sum() > 1
    )
    if not len(before) and re.search(r"\b0\.0{2,}\b", "".join(case.history.quote(_places(rate, -1)).values())):
        return
    after = loss.values[loss.places >= rate.places[start]]
    if rounded and (
        len(after) < 10
        or len(before)
        or not -np.diff(block_medians(after, 2))[0] < 3 * noise(after) / np.sqrt(len(after))
    ):
        return
    summary = (
        f"The learning rate is {'probably ' * bool(rounded)}0 from {case.position(rate, start)} on, so the last "
        f"{1 - start / len(rate):.0%} of the run changed nothing."
    )
    advice = "Check the schedule's length, and that it is stepped once an update, not once a process or micro-batch."
    yield Finding(
        "lr-zero", "error", summary, advice, _places(rate, start, max(0, start - 1), -1), figures=_wasted(rate, start)
    )


def resume_jump(case: Case) -> Iterator[Finding]:
    if (loss := case.role("train_loss")) is None:
        return
    loss = of_one_rank(loss)
    for earlier, later in pairwise(loss.by_attempt()):
        old, new = loss[earlier], loss[later]
        if np.isfinite(new.steps[0]):
            old = old[old.steps <= new.steps[0]]
        elif (
            (epochs := case.series.get("epoch")) is None
            or len(epochs) != len(loss)
            or epochs.values[later.start] < epochs.values[later.start - 1] - 1
        ):
            continue
        if len(old) < 5 or len(new) < 2:
            continue  # it began afresh
        recent = old.values[-20:]
        level, spread = np.median(recent[-7:]), noise(recent)
        if new.values[:3].min() > max(level + 5 * spread, level + 0.08 * abs(level), recent[-7:].max()):
            recovered = np.median(new.values[-5:]) < level + 3 * spread
            summary = (
                f"After the resume at {case.position(new, 0)} the loss jumped from {number(level)} to "
                f"{number(new.values[0])}"
            )
            summary += ", and later came back." if recovered else ", and has not come back."
            advice = (
                "Check that the optimizer's state, the schedule and the data's position are restored with the weights."
            )
            yield Finding(
                "resume-jump",
                "warning" if recovered else "error",
                summary,
                advice,
                [*_places(new, 0), *_places(old, -1)],
            )
