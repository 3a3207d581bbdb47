"""Runs and checkpoints that earlier releases stored. The samples in `stored/` never change."""

import shutil

import pytest
from helpers import ROOT, stoker_json, train_here

SAMPLE = ROOT / "tests/stored/format-1"
SETTINGS = (
    "model.width=4",
    "model.context=8",
    "optim.schedule=constant",
    "optim.warmup=0",
    "run.id=format-1",
    "precision=fp32",
)


def test_a_run_of_format_1_opens_whole():
    report = stoker_json("doctor", SAMPLE)
    assert (report["outcome"], report["attempts"], report["skipped"]) == ("finished", 2, [])
    assert report["metrics"]["train/loss"]["count"] == 4
    assert report["metrics"]["train/loss"]["last"] == 5.476463317871094
    assert report["time"]["total_s"] == pytest.approx(11.868, abs=0.01)


def test_a_checkpoint_of_format_1_resumes_with_its_optimizer(store):
    shutil.copytree(SAMPLE, store.root / "default/format-1")
    _, report = train_here(SAMPLE / "text.txt", *SETTINGS, "steps=7")
    assert report.series["train/loss"].values[4:].tolist() == pytest.approx([5.457628, 5.425467, 5.400147], abs=1e-5)
