"""Curves in a terminal, drawn with Braille dots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rich.text import Text

from stoker.common.units import number
from stoker.record.history import Floats

_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])  # a cell is four dots by two
_LOG_SCALE_RATIO = 3


@dataclass(frozen=True)
class Curve:
    label: str
    x: Floats
    y: Floats


def _column_means(curve: Curve, left: float, right: float, columns: int) -> tuple[Floats, Floats]:
    column = np.rint((curve.x - left) / (right - left or 1) * (columns - 1)).astype(int)
    counts = np.bincount(column, minlength=columns)
    return np.flatnonzero(counts).astype(float), np.bincount(column, curve.y / counts[column], columns)[counts > 0]


def draw(line: Curve, marks: Curve | None, x_label: str, width: int, height: int = 10) -> Text | None:
    """A curve as a line, and a sparser one as marks. Values that are not finite leave a gap."""
    curves: Sequence[Curve] = [line, marks] if marks else [line]
    left, right = min(c.x.min() for c in curves), max(c.x.max() for c in curves)
    finite = [Curve(c.label, c.x[np.isfinite(c.y)], c.y[np.isfinite(c.y)]) for c in curves]
    cells = max(20, width - 12)
    points = [_column_means(curve, left, right, 2 * cells) for curve in finite]
    shown = np.concatenate([y for _, y in points])
    if len(shown) < 2:
        return None
    logarithmic = shown.min() > 0 and shown.max() / _LOG_SCALE_RATIO > shown.min()
    scaled = np.log if logarithmic else lambda y: y / 2  # halved, so that the widest range of floats has a finite width
    low, high = scaled(shown.min()), scaled(shown.max())

    def dot_rows(y: Floats) -> np.ndarray:
        rows: np.ndarray = np.rint((high - scaled(y)) / (high - low or 1) * (4 * height - 1)).astype(int)
        return rows.clip(0, 4 * height - 1)

    grid = np.zeros((height, cells), int)
    if len(x := points[0][0]):
        columns = np.arange(int(x[0]), int(x[-1]) + 1)
        rows = np.rint(np.interp(columns, x, dot_rows(points[0][1]))).astype(int)
        for column, row, before in zip(columns, rows, [rows[0], *rows[:-1]], strict=True):
            for dot in range(min(row, before + 1), max(row, before - 1) + 1):
                grid[dot // 4, column // 2] |= _DOT_BITS[dot % 4, column % 2]
    marked = {(row // 4, int(x) // 2) for xs, ys in points[1:] for x, row in zip(xs, dot_rows(ys), strict=True)}

    text = Text(" " * 11)
    text.append(f"⣀⣀ {line.label}", "cyan")
    text.append(f"   ● {marks.label}" if marks else "", "magenta")
    text.append("   (log scale)\n" if logarithmic else "\n", "dim")
    labels = {0: shown.max(), height - 1: shown.min()}
    for row in range(height):
        text.append(f"{number(labels[row]):>9.9} ┤" if row in labels else " " * 10 + "│", "dim")
        for cell, bits in enumerate(grid[row].tolist()):
            text.append(*(("●", "magenta") if (row, cell) in marked else (chr(0x2800 + bits) if bits else " ", "cyan")))
        text.append("\n")
    first, last = f"{x_label} {number(left)}", number(right)
    return text.append(f"{' ' * 10}└{'─' * cells}\n{' ' * 11}{first}{last:>{max(1, cells - len(first))}}", "dim")
