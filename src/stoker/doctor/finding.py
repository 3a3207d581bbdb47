"""What a rule reports."""

from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass
class Finding:
    kind: str
    severity: Severity
    summary: str
    advice: str
    places: list[int] = field(default_factory=list)  # of the lines that prove it, the plainest first
    rank: int | None = None
    count: int = 1
    figures: dict[str, float] = field(default_factory=dict)
