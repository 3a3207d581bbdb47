"""Runs and checkpoints that earlier releases stored. The samples in `stored/` never change."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from chats import curve, tune
from helpers import ROOT, stoker_json, train_here
from videos import train

import stoker
from stoker.train.checkpoints.checkpoint import Checkpoint
from stoker.train.checkpoints.mirror import MirroredCheckpoint
from stoker.train.tasks.video.coding import decode_tokens, encode_video
from stoker.train.trained import load_model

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


@pytest.mark.parametrize(("name", "loss"), [("shampoo", 5.532538), ("soap", 5.455189), ("muon", 5.369704)])
def test_a_llama_checkpoint_of_format_1_resumes_with_each_optimizer(store, name, loss):
    stored = ROOT / "tests/stored/format-1-optimizers" / name
    shutil.copytree(stored, store.root / "default/format-1/checkpoints/step-00000002")
    settings = json.loads((stored / "checkpoint.json").read_text())["config"]
    own = [f"{key}={settings[key]}" for key in ("model.block", "model.qk_norm", "optim.name", "optim.lr")]
    blocks = ["optim.block_size=4"] * (name != "muon")
    _, report = train_here(SAMPLE / "text.txt", *SETTINGS, *own, *blocks, "steps=4")
    assert report.series["train/loss"].steps.tolist() == [3, 4]
    assert report.series["train/loss"].values[-1] == pytest.approx(loss, abs=1e-4)


def test_a_tracked_run_and_an_artifact_of_format_1_open_whole(monkeypatch):
    monkeypatch.setenv("STOKER_DIR", str(ROOT / "tests/stored/format-1-tracked"))
    run = stoker.open_run("r")
    assert (run.state, run.config, run.summary) == ("finished", {"lr": 0.1}, {"loss": {"min": 2}, "best": 1})
    assert [one["kind"] for one in run.media] == ["image", "histogram"] and run.media[0]["file"].exists()
    assert run.environment and run.system_keys and run.files[0].read_text() == "kept\n"
    assert stoker_json("artifacts", "notes:first", "--download", "out")["used_by"] == ["p/r"]
    assert Path("out/a.txt").read_text() == "kept\n"


MIRRORED = ROOT / "tests/stored/format-2-mirrored"


def test_a_checkpoint_of_format_2_resumes_with_its_optimizer(store):
    shutil.copytree(next(MIRRORED.iterdir()), store.root / "default/format-1/checkpoints/step-00000002")
    _, report = train_here(SAMPLE / "text.txt", *SETTINGS, "steps=4")
    assert report.series["train/loss"].values.tolist() == pytest.approx([5.5065, 5.476463], abs=1e-4)


def test_a_mirror_of_format_1_opens_whole():
    """The folder stands in for its bucket."""
    bucket = SimpleNamespace(url="s3://runs", read=lambda name: (MIRRORED / name).read_bytes())
    bucket.download = lambda name, size, file: file.parent.mkdir(exist_ok=True) or shutil.copy(MIRRORED / name, file)
    folder = next(MIRRORED.iterdir())
    ours, local = MirroredCheckpoint(Path(folder.name), bucket), Checkpoint(folder).arrays()
    assert ours.marker.eval_loss == pytest.approx(5.5065, abs=1e-4) and len(local) == 49
    assert {name: array.tobytes() for name, array in ours.arrays().items()} == {
        n: a.tobytes() for n, a in local.items()
    }


def test_a_job_of_format_1_opens_whole():
    report = stoker_json("doctor", ROOT / "tests/stored/format-1-job")
    assert (report["outcome"], report["cause"]) == ("interrupted", "cancelled")
    assert report["time"]["by_category"]["queued"] == pytest.approx(90)


def test_a_video_tokenizer_and_its_tokens_of_format_1_open_whole():
    stored = ROOT / "tests/stored/format-1-video"
    trained = load_model(str(stored / "checkpoint"))
    encode_video(trained.model, trained.config, str(stored / "clip.npy"), Path("tokens.npz"))
    np.testing.assert_array_equal(np.load("tokens.npz")["tokens"], np.load(stored / "tokens.npz")["tokens"])
    assert decode_tokens(trained.model, trained.config, stored / "tokens.npz", Path("out.mp4")) == (3, False)


def test_a_video_tokenizer_of_format_1_resumes_and_is_tuned_as_the_model_that_it_is(store):
    stored = ROOT / "tests/stored/format-1-video"
    shutil.copytree(stored / "checkpoint", store.root / "default/video/checkpoints/step-00000002")
    shape = (
        "model.layers=1",
        "model.heads=2",
        "model.width=4",
        "model.context=2",
        "model.codes=8",
        "model.code_width=2",
    )
    settings = (f"data.path={stored}/clip.npy", "data.height=8", "data.width=8", "batch=2", "optim.lr=0", "steps=3")
    for name, start in (("video", shape), ("tuned", (f"init_from={stored}/checkpoint", "model.context=2"))):
        train(*settings, *start, f"run.id={name}")
        trained = load_model(name)
        encode_video(trained.model, trained.config, str(stored / "clip.npy"), Path("tokens.npz"))
        np.testing.assert_array_equal(np.load("tokens.npz")["tokens"], np.load(stored / "tokens.npz")["tokens"])
        assert trained.config.model.version == 1


def test_checkpoints_of_format_3_keep_their_template_and_their_adapters_base(store):
    shutil.copytree(ROOT / "tests/stored/format-3-tuned", ".", dirs_exist_ok=True)
    assert "Assistant:" in load_model("adapter/").tokenizer.origin.template
    shutil.copytree("adapter", store.root / "default/adapter/checkpoints/step-00000002")
    chats = ("data.path=chats.jsonl", "data.val_fraction=0", "model.context=32", "batch=2", "sample.tokens=0")
    rates = ("precision=fp32", "optim.schedule=constant", "optim.warmup=0", "optim.lr=0.1")
    _, report = tune(*chats, *rates, "init_from=base/", "lora.rank=2", "steps=4", "run.id=adapter", preset="tiny")
    assert curve(report)[-1] == pytest.approx(5.590498, abs=1e-4) and len(curve(report)) == 2


def test_a_run_that_rolled_back_and_was_moved_opens_and_resumes_under_its_decision(store):
    sample = ROOT / "tests/stored/format-3-recovered"
    shutil.copytree(sample, store.root / "default/recovered")
    report, run = stoker_json("doctor", "recovered"), stoker.open_run("recovered")
    assert (report["outcome"], report["attempts"], report["skipped"]) == ("finished", 2, [])
    assert [one["action"] for one in report["recovery"]] == ["rollback", *["skip"] * 10]
    assert run.folder.former_places() == [("default", "first")]
    assert run.history("of_another_rank")["rank"].tolist() == [3] and [item["kind"] for item in run.media] == ["html"]
    settings = (*SETTINGS[:-2], "precision=fp32", "optim.lr=0.02", "recovery.rollbacks=1", "recovery.skip_spikes=true")
    _, resumed = train_here(sample / "text.txt", *settings, "run.id=recovered", "steps=202")
    assert resumed.history.config["info.rollbacks"] == run.config["info.rollbacks"] != []
    assert resumed.series["train/loss"].steps[-2:].tolist() == [201, 202]
