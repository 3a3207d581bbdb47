"""The report: everything that the doctor can say about a history."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.doctor.finding import Finding
from stoker.doctor.ledger import Ledger, measured_ledger
from stoker.doctor.rules.notes import noted
from stoker.record.events import Outcome
from stoker.record.history import History, Series, source_and_line

MAX_QUOTE_CHARS = 500


@dataclass(frozen=True)
class Evidence:
    file: str
    line: int
    text: str


@dataclass(frozen=True)
class Report:
    history: History
    outcome: Outcome
    cause: Finding | None
    findings: list[Finding]
    series: dict[str, Series]
    roles: dict[str, str | None]
    throughput: dict[str, float | None]
    time: Ledger | None

    def evidence(self, finding: Finding) -> list[Evidence]:
        located = ((source_and_line(where), self.history.quote(where)) for where in finding.places)
        return [
            Evidence(self.history.sources[source], line, text[:MAX_QUOTE_CHARS]) for (source, line), text in located
        ]

    def as_dict(self) -> dict[str, Any]:
        return {
            "run": self.history.name,
            "outcome": self.outcome,
            "cause": self.cause.kind if self.cause else None,
            "findings": [
                {key: value for key, value in vars(finding).items() if key != "places"}
                | {"evidence": [vars(evidence) for evidence in self.evidence(finding)]}
                for finding in self.findings
            ],
            "metrics": {key: summary(series) for key, series in self.series.items()},
            "roles": self.roles,
            "throughput": self.throughput,
            "time": vars(self.time) if self.time else {"total_s": None, "by_category": {}},
            "attempts": len(self.history.attempts),
            "skipped": self.history.skipped,
        }


def summary(series: Series) -> dict[str, Any]:
    numbers = series.values[~np.isnan(series.values)]
    first_step, last_step = (int(step) if np.isfinite(step) else None for step in series.steps[[0, -1]])
    return {
        "count": len(series),
        "first": float(series.values[0]),
        "last": float(series.values[-1]),
        "min": float(numbers.min()) if len(numbers) else None,
        "max": float(numbers.max()) if len(numbers) else None,
        "first_step": first_step,
        "last_step": last_step,
    }


def _steady_rate(rates: Series | None) -> float | None:
    if rates is None:
        return None
    warm = rates.values[1:][np.diff(rates.attempts) == 0]
    return float(1 / np.mean(1 / (warm if len(warm) else rates.values)))


def diagnose(history: History) -> Report:
    series = {key: one.without_rank_repeats() for key, one in history.series.items()}
    roles = {
        role: key if key in series else None for role, key in (("train_loss", "train/loss"), ("eval_loss", "eval/loss"))
    }
    findings = list(noted(history))
    cause = next((finding for finding in findings if finding.severity == "error"), None)
    outcome = history.attempts[-1].outcome if history.attempts else "unknown"
    throughput = {"tokens_per_s": _steady_rate(series.get("perf/tokens_per_s"))}
    return Report(history, outcome, cause, findings, series, roles, throughput, measured_ledger(history))
