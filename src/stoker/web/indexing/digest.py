"""The small documents of a run's cache: its row in the table, what it has to chart, and its diagnosis."""

import zlib
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from stoker.common.safetext import printable, strict
from stoker.doctor.case import of_one_rank
from stoker.doctor.marks import marks
from stoker.doctor.report import Report
from stoker.record.events import Media
from stoker.record.history import NO_RANK, History
from stoker.record.meaning import evaluation_loss, training_loss
from stoker.record.query import flattened, summary_of
from stoker.web.axes import Axes
from stoker.web.cache import pages, tracks
from stoker.web.cache.context import Context
from stoker.web.cache.database import Cache
from stoker.web.diagnosis import described, printable_throughout

MAX_CELLS = 2000  # of a run's config, and of its summary, in the table
MAX_CELL_CHARS = 500


class Verdict(msgspec.Struct):
    """What the last diagnosis adds to the other documents."""

    stamp: tuple[int, str]  # of the files and the state that it judged
    brief: dict[str, Any]
    shows_training: bool
    roles: dict[str, str | None]
    summary: dict[str, Any]  # what is not simply a key's last value
    total_s: float | None
    marks: list[dict[str, Any]]
    tokens: list[tuple[float, float]]


def _cells(values: dict[str, Any]) -> dict[str, Any]:
    def cell(value: Any) -> Any:
        if isinstance(value, list | dict):
            value = msgspec.json.encode(value).decode()
        return f"{value[:MAX_CELL_CHARS]}…" if isinstance(value, str) and len(value) > MAX_CELL_CHARS else value

    return {key: cell(value) for key, value in list(strict(flattened(values)).items())[:MAX_CELLS]}


def _token_knots(report: Report) -> list[tuple[float, float]]:
    """Steps and the tokens seen by then, where the run counts them."""
    if (seen := report.case.role("tokens_seen")) is None:
        return []
    seen = of_one_rank(seen).latest()
    seen = seen[np.isfinite(seen.steps) & np.isfinite(seen.values)]
    steps, rows = np.unique(seen.steps, return_index=True)
    chosen = np.unique(np.linspace(0, len(steps) - 1, min(len(steps), 500)).astype(int))
    return list(zip(steps[chosen].tolist(), np.maximum.accumulate(seen.values[rows][chosen]).tolist(), strict=True))


def put_diagnosis(cache: Cache, report: Report, stamp: tuple[int, str]) -> None:
    cache.put("diagnosis", content := described(report))
    brief = {
        "outcome": report.outcome,
        "cause": content["cause"],
        "summary": printable(report.cause.summary) if report.cause else None,
        "warnings": [
            finding.kind for finding in report.findings if finding.severity != "info" and finding is not report.cause
        ],
    }
    summary = {key: value for key, value in summary_of(report.history).items() if not isinstance(value, float)}
    total = report.time.total_s if report.time else None
    found = printable_throughout([asdict(mark) for mark in marks(report)])
    cache.put(
        "verdict",
        Verdict(stamp, brief, report.shows_training, report.roles, strict(summary), total, found, _token_knots(report)),
    )


def _origin(cache: Cache, history: History) -> float | None:
    """When the run began, by the clock of its readings."""
    first = cache.execute("SELECT MIN(min_time) FROM chunks WHERE first = 0").fetchone()[0]
    start = next((attempt.start for attempt in history.attempts if attempt.start is not None), None)
    return (
        first if start is None or (history.from_log and first is not None and not 0 <= first - start < 2e5) else start
    )


def _media_keys(cache: Cache) -> dict[str, tuple[str, int]]:
    query = "SELECT key, COUNT(*), MAX(rowid) FROM events WHERE kind = 'media' GROUP BY key"
    found: dict[str, tuple[str, int]] = {}
    for key, count, last in cache.execute(query).fetchall():
        content = cache.execute("SELECT content FROM events WHERE rowid = ?", (last,)).fetchone()[0]
        found[key] = msgspec.json.decode(content, type=Media).kind, count
    return found


def _log_checksum(cache: Cache) -> int:
    """A count is not enough: the last line may have been finished or redrawn, or the file replaced."""
    count = pages.line_count(cache)
    return zlib.crc32(pages.page_holding(cache, count - 1).text, count) if count else 0


def put_digest(cache: Cache, history: History, state: str) -> dict[str, Any]:
    """Gives the run's row. The history need not hold readings."""
    verdict, by_key = cache.get("verdict", Verdict), defaultdict(list)
    for track in tracks.all_tracks(cache):
        by_key[track.key].append(track)
    own = {key: found for key, found in by_key.items() if not found[0].of_system}
    lasts = {key: tracks.leading(found)[-1] for key, found in own.items()}
    counts = {key: sum(track.length for track in found) for key, found in own.items()}
    roles = verdict.roles if verdict and verdict.roles["train_loss"] else {}
    losses = {
        "train_loss": roles.get("train_loss") or training_loss(counts),
        "eval_loss": roles.get("eval_loss") or evaluation_loss(counts),
    }

    each = history.config.get("info.tokens_per_step")
    knots = (
        [(0.0, 0.0), (1.0, float(each))]
        if isinstance(each, int | float) and each > 0
        else verdict.tokens
        if verdict
        else []
    )
    axes = Axes(_origin(cache, history), knots if len(knots) > 1 else [])
    ranks = {track.rank for found in by_key.values() for track in found} - {NO_RANK}
    ranks |= {rank for attempt in history.attempts for rank in attempt.lives if not history.from_log}
    ranks |= {line.rank for line in history.lines if line.rank is not None}
    media, sources = _media_keys(cache), list(map(printable, history.sources))
    details = {
        "metrics": list(own),
        "system": [key for key in by_key if key not in own],
        "media": {key: kind for key, (kind, _) in media.items()},
        "marks": [mark | {"x": axes.moment(mark["step"], mark["time"])} for mark in (verdict.marks if verdict else [])],
        "ranks": sorted(ranks),
        "sources": sources,
        "environment": strict(history.facts.get("environment", {})),
        "skipped": list(map(printable, history.skipped)),
    }
    cache.put("details", details)
    cache.put("axes", axes)
    progress = losses["train_loss"] or max(counts, key=counts.__getitem__, default=None)
    cache.put("context", Context(sources, history.from_log, progress, losses))

    times = [time for attempt in history.attempts for time in (attempt.start, attempt.end) if time is not None]
    total = (verdict.total_s if verdict else None) if history.from_log else max(times) - min(times) if times else None
    summary = {key: float(track.last[tracks.VALUE]) for key, track in lasts.items()}
    steps = [
        track.last[tracks.STEP]
        for key, track in lasts.items()
        if not track.stepless and losses["train_loss"] in (key, None)
    ]
    ends = [(track.length, track.last.tobytes()) for found in by_key.values() for track in found]
    row = {
        "state": state,
        "verdict": verdict.brief if verdict else None,
        "step": int(max(steps)) if steps else None,
        "duration_s": total,
        "attempts": len(history.attempts),
        "ranks": len(ranks) or 1,
        "readings": sum(track.length for found in by_key.values() for track in found),
        "lines": pages.line_count(cache),
        "media": sum(count for _, count in media.values()),
        "roles": losses,
        "config": _cells(history.config),
        "summary": _cells(summary | (verdict.summary if verdict else {}) | history.facts.get("summary", {})),
        "curves": zlib.crc32(msgspec.json.encode([axes, losses, ends])),
        "log": _log_checksum(cache),
        "details": zlib.crc32(cache.raw("details") or b""),
        "diagnosis": zlib.crc32(cache.raw("diagnosis") or b""),
    }
    cache.put("row", row)
    return row
