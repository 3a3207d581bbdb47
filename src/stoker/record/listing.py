"""A line's worth about each run, read from the ends of its files."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from stoker.common.errors import UserError
from stoker.record.events import Media, Metrics, System
from stoker.record.files import last_events
from stoker.record.liveness import run_state
from stoker.record.store import RunFolder


def _last_step(run: RunFolder) -> int | None:
    for attempt in reversed(run.attempts()):
        for rank in attempt.ranks():
            for event in reversed(last_events(attempt.events_file(rank))):
                if isinstance(event, Metrics | System | Media) and event.step is not None:
                    return event.step
    return None


def list_runs(folders: Iterable[RunFolder], on_unreadable: Callable[[str], None]) -> list[dict[str, Any]]:
    runs = []
    for run in folders:
        try:
            facts = {"state": run_state(run), "step": _last_step(run), "attempts": len(run.attempts())}
            runs.append(msgspec.structs.asdict(run.info()) | facts | {"path": str(run.path)})
        except (UserError, OSError) as error:  # one run must not hide the others
            on_unreadable(str(error))
    return runs
