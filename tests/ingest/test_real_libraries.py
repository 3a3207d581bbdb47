"""What real libraries print and store gives the values that they recorded themselves."""

import json
from pathlib import Path

import pytest
from helpers import run_peer, without_network
from logs import curve, kinds, read, report_of


def run(library):
    Path("console.log").write_bytes(run_peer("real_runs.py", library, prefix=without_network()))
    return json.loads(Path("truth.json").read_text())


def agrees(report, truth, digits, shift=0):
    for role, expected in truth.items():
        assert [step - shift for step, _ in curve(report, role)] == [step for step, _ in expected]
        assert [value for _, value in curve(report, role)] == pytest.approx(
            [v for _, v in expected], rel=10**-digits, abs=10**-digits / 2
        )
    assert kinds(report) == [] and report.history.skipped == []


def gives_a_start_when_cut(file, whole):
    content = file.read_bytes()
    report = read(content[: len(content) * 2 // 3])
    assert 0 < len(curve(report)) < len(whole) and curve(report) == whole[: len(curve(report))]
    assert "cut short" in report.history.skipped[0]


def test_transformers():
    truth = run("transformers")
    (events,) = Path().rglob("*tfevents*")
    for path, digits in (("console.log", 3), ("out/checkpoint-24/trainer_state.json", 12), (events, 6)):
        agrees(report := report_of(path), truth, digits)
        assert report.outcome == "finished"
    gives_a_start_when_cut(events, curve(report))


def test_lightning():
    truth = run("lightning")
    agrees(report_of("console.log"), truth, 2, shift=1)  # the bar counts steps from 1, and the loggers from 0
    agrees(report_of(*Path().rglob("metrics.csv")), truth, 12)
    agrees(report_of("events"), truth, 6)


def test_wandb():
    truth = run("wandb")
    agrees(report := report_of("wandb"), truth, 12)
    assert (report.outcome, report.history.config["width"]) == ("finished", 8)
    gives_a_start_when_cut(next(Path("wandb").glob("offline-run*/*.wandb")), curve(report))


def test_mlflow():
    truth = run("mlflow")
    agrees(report := report_of("mlruns"), truth, 12)
    assert (report.outcome, report.history.config["width"]) == ("finished", "8")
