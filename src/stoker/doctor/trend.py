"""Robust summaries of a noisy series."""

import numpy as np

from stoker.record.history import Floats


def noise(values: Floats) -> float:
    """The standard deviation from one reading to the next, which a trend and a few spikes do not change."""
    return float(1.05 * np.median(np.abs(np.diff(values)))) if len(values) > 1 else 0.0


def block_medians(values: Floats, blocks: int) -> Floats:
    return np.array([np.median(part) for part in np.array_split(values, min(blocks, len(values)))])


def local_median(values: Floats, width: int) -> Floats:
    """For each value, the median of the stretch of about `width` that it lies in."""
    whole = len(values) // width * width
    if whole <= width:
        return np.full(len(values), np.median(values))
    medians = np.median(values[:whole].reshape(-1, width), axis=1)
    return np.append(np.repeat(medians, width), np.full(len(values) - whole, np.median(values[-width:])))


def tail_start(holds: "np.ndarray") -> int:
    """The first index from which a condition holds to the end. The length, if it does not hold there."""
    return (
        len(holds)
        if not len(holds) or not holds[-1]
        else 0
        if holds.all()
        else len(holds) - int(np.argmin(holds[::-1]))
    )
