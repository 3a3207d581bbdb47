"""Stretches of time that a script names for the ledger."""

import threading
import time
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Self, get_args

from stoker.record.events import Category

CATEGORIES = get_args(Category)
_open = threading.local()


class TimedSpan(ContextDecorator):
    """Time within an inner span is that span's alone. Other threads run beside the main one, so they are not timed."""

    def __init__(self, record: Callable[[float], None]) -> None:
        self._record = record

    def __enter__(self) -> Self:
        vars(_open).setdefault("spans", []).append([time.perf_counter(), 0.0])
        return self

    def __exit__(self, *_: object) -> None:
        began, inner = _open.spans.pop()
        seconds = time.perf_counter() - began
        if _open.spans:
            _open.spans[-1][1] += seconds
        if threading.current_thread() is threading.main_thread():
            self._record(seconds - inner)
