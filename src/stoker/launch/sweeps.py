"""The points of a sweep: a grid, or random draws."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from stoker.common.errors import UserError

MAX_POINTS = 1000  # Slurm's usual limit on an array
_RANGE = re.compile(r"(log:)?(-?[\d.]+(?:[eE][-+]?\d+)?)\.\.(-?[\d.]+(?:[eE][-+]?\d+)?)")


class Range(NamedTuple):
    low: float
    high: float
    logarithmic: bool
    whole: bool

    def draw(self, rng: random.Random) -> str:
        if self.whole and not self.logarithmic:
            return str(rng.randint(int(self.low), int(self.high)))
        ends = map(math.log, self[:2]) if self.logarithmic else self[:2]
        value = math.exp(rng.uniform(*ends)) if self.logarithmic else rng.uniform(*ends)
        return str(round(value)) if self.whole else f"{value:.4g}"


def _axis(text: str) -> tuple[str, list[str] | Range]:
    key, _, values = text.partition("=")
    if found := _RANGE.fullmatch(values):
        try:
            low, high = float(found[2]), float(found[3])
        except ValueError:
            low = high = 0
        if not low < high < math.inf or low == -math.inf or (found[1] and low <= 0):
            raise UserError(f"--sweep {text}: a range goes from a lower number to a higher, and with log: above 0.")
        return key, Range(low, high, bool(found[1]), all(end.lstrip("-").isdecimal() for end in found.groups()[1:]))
    choices = list(dict.fromkeys(value.strip() for value in values.split(",")))
    if not key or not all(choices):
        raise UserError(f"--sweep should be like model.width=64,128 or optim.lr=log:1e-4..1e-2, not '{text}'.")
    return key, choices


def points(axes: Sequence[str], draws: int | None, seed: int) -> list[dict[str, str]]:
    """Without axes, the one point that changes nothing."""
    space = dict(map(_axis, axes))
    if len(space) < len(axes):
        raise UserError("--sweep names one key twice. Give all its values at once, with commas.")
    if draws and not axes:
        raise UserError("--draws needs a --sweep to draw from.")
    grid = {key: values for key, values in space.items() if isinstance(values, list)}
    size, rng = math.prod(map(len, grid.values())), random.Random(seed)
    if len(grid) < len(space) and not draws:
        raise UserError("A range has no grid. Add --draws N, or list the values.")
    if (count := min(draws, size) if draws and len(grid) == len(space) else draws or size) > MAX_POINTS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_POINTS:,}. Sample it with --draws N.")
    if count == size and len(grid) == len(space):
        return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    drawn: list[dict[str, str]] = []
    for _ in range(100 * count):  # a narrow range may have fewer values than were asked for
        point = {key: own.draw(rng) if isinstance(own, Range) else rng.choice(own) for key, own in space.items()}
        drawn += [point] * (point not in drawn)
        if len(drawn) == count:
            break
    return drawn
