import csv
import io
import json
import os
import shutil
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import train_here
from stores import STORED, add_artifact, answer, contents, invoke, refused
from workspace import T0, readings, write_run

import stoker
from stoker.common.errors import UserError
from stoker.housekeeping.garbage import Collector, Policy, take
from stoker.record.artifacts import all_versions, find_version, object_path, store_object
from stoker.record.events import Heartbeat
from stoker.record.store import RunInfo
from stoker.record.submission import JobFolder
from stoker.train.checkpoints import stripping
from stoker.train.checkpoints.checkpoint import Base, Checkpoint, Manifest
from stoker.train.checkpoints.saved_model import read_model
from stoker.train.checkpoints.writer import replace_manifest, write_checkpoint

ARRAYS = {"model.w": np.ones(100, np.float32), "optimizer.m": np.ones(200, np.float32)}


def save(run, *steps, **fields):
    for step in steps:
        write_checkpoint(run.checkpoints / f"step-{step:08d}", Manifest(step, {}, **fields), ARRAYS, None)
    return run


def running(store, name, **labels):
    return write_run(store, name, [Heartbeat(T0), Heartbeat(time.time())], outcome=None, **labels)


def left(run):
    """Its checkpoints' steps, negative where only the weights remain."""
    manifests = [Checkpoint(path).manifest() for path in sorted(run.checkpoints.iterdir())]
    return [-one.step if one.weights_only else one.step for one in manifests]


def merged_weights(name):
    return {key: np.asarray(array) for key, array in read_model(name).weights.items()}


def age(path, days):
    for one in (path, *path.rglob("*")):
        os.utime(one, (time.time() - days * 86400,) * 2)


def test_gc_takes_nothing_that_is_needed(store):
    plain = save(save(write_run(store, "plain"), 1, 3, 4), 2, eval_loss=0.1)
    parent = save(write_run(store, "parent"), 1, 2, 3, 4)
    write_run(store, "fork", forked_from="p/parent?_step=1")
    save(write_run(store, "adapter"), 1, base=Base(str(parent.path), "", 2))
    live = save(running(store, "live", config={"init_from": "source"}), 1, 2)
    source, awaited = (save(write_run(store, name), 1, 2) for name in ("source", "awaited"))
    job = JobFolder(store.open_run(RunInfo("queued")).path / "job-1")
    job.path.mkdir()
    job.add("queued", "")
    (job.path / "config.yaml").write_text("fork_from: awaited@1")
    stopped = save(write_run(store, "stopped", outcome="interrupted"), 1, 2, 4, 5, safe_step=3)
    runs, before = (plain, parent, live, source, awaited, stopped), contents(store)

    planned = answer("gc", "--dry-run")
    assert "--yes" in refused("gc") and answer("gc", "-y", "--project", "")["items"] == []
    assert contents(store) == before
    assert {item["bytes"] for item in planned["items"] if item["kind"] == "optimizer-states"} == {800}
    assert answer("gc", "--yes") == planned | {"deleted": True}
    assert list(map(left, runs)) == [[-2, 4], [1, -2, 4], [1, 2], [1, 2], [1, 2], [2, 4, 5]]
    answer("gc", "--yes", "--weights-only", "plain", "stopped")
    assert (left(plain), left(parent), left(stopped)) == ([-2, -4], [1, -2, 4], [2, 4, 5])
    answer("gc", "--yes", "--keep=0")
    assert list(map(left, runs)) == [[], [1, -2], [1, 2], [1, 2], [1, 2], [2, 4, 5]]


@pytest.mark.parametrize("stored", ["format-1/checkpoints/step-00000004", "format-2-mirrored/step-00000002-6f03992d"])
def test_released_checkpoints_keep_their_weights_through_a_kill(stored, tmp_path, monkeypatch):
    checkpoint = Checkpoint(Path(shutil.copytree(STORED / stored, tmp_path / "checkpoint")))
    weights = checkpoint.arrays("model.")
    states = []

    def replacing(*arguments):
        states.append(shutil.copytree(checkpoint.path, tmp_path / "before"))
        replace_manifest(*arguments)
        states.append(shutil.copytree(checkpoint.path, tmp_path / "after"))

    with monkeypatch.context() as patch:
        patch.setattr(stripping, "replace_manifest", replacing)
        stripping.strip_optimizer(checkpoint)
    for killed in map(Checkpoint, states):
        np.testing.assert_equal(killed.arrays("model."), weights)
        stripping.strip_optimizer(killed)
        assert sorted(os.listdir(killed.path)) == sorted(os.listdir(checkpoint.path))  # noqa: PTH208
    assert len(checkpoint.arrays()) == len(weights) and stripping.strippable_bytes(checkpoint) == 0


def test_weights_alone_serve_all_but_a_resume_or_a_fork(store, text_file):
    settings = ("steps=2", "cpu_kernels=false", "recovery.rollbacks=1")
    train_here(text_file, "run.id=r", *settings)
    weights = read_model("r").weights
    assert Checkpoint(store.find("r").checkpoints / "step-00000002").manifest().safe_step == 0
    answer("gc", "--yes", "--weights-only")
    np.testing.assert_equal(read_model("r").weights, weights)
    for more in (["run.id=r"], ["run.id=f", "fork_from=r"]):
        with pytest.raises(UserError, match=r"holds only weights.*init_from"):
            train_here(text_file, *settings, "steps=4", *more)
    assert left(store.find("r")) == [-2]


def test_gc_of_artifacts_spares_what_a_script_is_adding(store, tmp_path):
    write_run(store, "user")
    versions = [add_artifact(store, content) for content in (b"old", b"aliased", b"used", b"again", b"latest")]
    versions[1].add_alias("best")
    versions[2].mark_used("p/user")
    objects = {}
    for content in ("orphan", "coming", "again"):
        time.sleep(0.01)
        (tmp_path / "file").write_text(content)
        objects[content] = object_path(store, store_object(store, tmp_path / "file").sha256)
    age(objects["orphan"], 2)
    answer("gc", "--yes")
    assert [version.number for version in all_versions(store)] == [1, 2, 4]
    stored = {path.read_text() for path in store.root.glob(".objects/*/*")}
    assert stored == {"aliased", "used", "again", "latest", "coming"}

    age(objects["again"], 2)
    (item,) = Collector(store, Policy(frozenset(["artifacts"])), None).garbage.items
    store_object(store, tmp_path / "file")
    assert not take(item) and objects["again"].exists()
    age(objects["again"], 2)
    running(store, "long")  # it began before the object was stored
    assert answer("gc", "--yes")["items"] == []


@pytest.mark.parametrize("linked", ["q", "q/fork", "q/.artifacts", "q/.artifacts/data"])
def test_gc_deletes_nothing_while_a_linked_disk_is_away(store, tmp_path, linked):
    save(write_run(store, "parent"), 1, 2)
    write_run(store, "fork", project="q", forked_from="p/parent?_step=1")
    add_artifact(store, b"only copy", project="q")
    age(store.root / ".objects", 2)
    (store.root / linked).symlink_to((store.root / linked).rename(tmp_path / "disk"))
    assert answer("gc", "--yes")["items"] == []
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    assert "leads nowhere" in refused("gc", "--yes")


def test_a_damaged_checkpoints_day_begins_when_it_is_set_aside(store, monkeypatch):
    (path,) = save(write_run(store, "r"), 1).checkpoints.iterdir()
    age(path, 3)
    path.rename(path.with_name(f"damaged-{path.name}-00"))
    assert answer("gc", "--dry-run")["items"] == []
    later = time.time() + 2 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert [item["kind"] for item in answer("gc", "--dry-run")["items"]] == ["leftovers"]


def test_a_run_that_logged_a_version_again_counts_for_gc_mv_and_sync(store, tmp_path):
    write_run(store, "again")
    running(store, "live")
    for run in ("p/first", "p/again", "p/live"):
        version = add_artifact(store, b"same", made_by=run)
    add_artifact(store, b"newer")
    assert answer("gc", "--yes")["items"] == []
    invoke("mv", "again", "moved")
    assert sorted(version.logged_by()) == ["p/first", "p/live", "p/moved"]
    assert answer("sync", store.root, tmp_path / "copy", "--name", "moved")["artifacts"] == ["p/.artifacts/data/v0"]


def test_du_and_caches(store, tmp_path):
    run = save(write_run(store, "r", readings([1])), 1)
    for name, days in (("tokens/old", 40), ("tokens/new", 1), ("not-ours/old", 40)):
        (tmp_path / "cache" / name).mkdir(parents=True)
        (tmp_path / "cache" / name / "file").write_text("12345")
        age(tmp_path / "cache" / name, days)
    usage = answer("du")
    assert usage["runs"][0]["bytes"] == sum(map(len, contents(store).values()))
    assert usage["by_kind"]["events"] == run.attempt(1).events_file(0).stat().st_size
    assert usage["caches"]["tokens"] == 10 and "cache: tokens" in invoke("du").stdout
    assert [item["path"] for item in answer("gc", "--yes")["items"]] == [f"{tmp_path}/cache/tokens/old"]


def test_rm_and_tag_by_filter(store):
    for name in ("a", "parent", "grandparent"):
        write_run(store, name, outcome="failed", forked_from="p/grandparent?_step=1" if name == "parent" else None)
    write_run(store, "fork", forked_from="p/parent?_step=1")
    running(store, "live")
    assert invoke("tag", "--name", "[al]*", "x", "y").stdout == "p/a: x, y\np/live: x, y\n"
    assert "Name a run" in refused("rm", "--yes") and "p/fork is a fork of it" in refused("rm", "parent", "-y")
    assert answer("rm", "--name", "", "-y")["runs"] == []
    assert [one["run"] for one in answer("rm", "--tag", "x", "--dry-run")["runs"]] == ["p/a"]
    done = answer("rm", "--state", "failed", "--yes")
    assert ([one["run"] for one in done["runs"]], len(done["kept"])) == (["p/a"], 2)
    answer("rm", "parent", "fork", "--yes")
    assert sorted(path.name for path in (store.root / "p").iterdir()) == ["grandparent", "live"]


def test_mv_keeps_forks_adapters_and_artifacts_working(store):
    base, adapter = write_run(store, "base"), write_run(store, "adapter")
    for run, name in ((base, "base"), (adapter, "adapter")):
        shutil.copytree(STORED / "format-3-tuned" / name, run.checkpoints / "step-00000002")
    tuned = Checkpoint(adapter.checkpoints / "step-00000002")
    manifest = tuned.manifest()
    manifest.base = msgspec.structs.replace(manifest.base, name=str(base.path))
    replace_manifest(tuned.path, manifest)
    weights = merged_weights("adapter")
    fork = write_run(store, "fork", forked_from="p/base?_step=2")
    add_artifact(store, b"x", made_by="p/base").mark_used("p/base")
    running(store, "live")

    assert "still running" in refused("mv", "live", "other") and "already" in refused("mv", "base", "fork")
    assert invoke("mv", "base", "q/").stdout == "Moved p/base to q/base\n"
    assert invoke("mv", "base", "new name", "--name", "Shown").exit_code == 0
    assert "It is now q/new name" in refused("tag", "p/base")
    assert stoker.open_run("new name").name == "Shown" and fork.info().forked_from == "q/new name?_step=2"
    version = find_version(store, "data")
    assert (version.manifest().made_by, version.used_by()) == ("q/new name", ["q/new name"])
    np.testing.assert_equal(merged_weights("adapter"), weights)
    assert "p/adapter is an adapter" in refused("rm", "new name", "fork", "-y")


def test_a_world_models_tokenizer_is_kept_wherever_it_moves(store):
    tokenizer = save(write_run(store, "tokenizer"), 1, 2, 3)
    config = {"task": "dynamics", "options.tokenizer": f"{tokenizer.path}@2", "options.action_model": None}
    write_checkpoint(write_run(store, "world").checkpoints / "step-00000001", Manifest(1, config), ARRAYS, None)
    invoke("mv", "tokenizer", "moved")
    answer("gc", "--yes")
    assert left(store.find("moved")) == [-2, 3]
    assert "p/world is a world model" in refused("rm", "moved", "-y")


def test_a_copied_folder_has_one_name_and_labels_can_be_set(store):
    shutil.copytree(write_run(store, "r").path, store.root / "q" / "r copy")
    assert [(run["project"], run["id"]) for run in answer("ls")] == [("p", "r"), ("q", "r copy")]
    assert invoke("tag", "r copy", "x").stdout == "x\n"
    stoker.open_run("q/r copy").name = "second"
    assert [run.name for run in stoker.runs()] == [None, "second"]
    with pytest.raises(UserError, match="cannot be a run's label"):
        stoker.open_run("r").tags = "text"


def test_export_of_several_runs_and_onto_its_input(store, tmp_path):
    write_run(store, "a", readings([1], key="x\x1b[2J"))
    write_run(store, "b", readings([2]))
    write_run(store, "b", readings([3]), project="q")
    assert list(csv.reader(io.StringIO(invoke("export", "a", "p/b", "q/b", "--format=csv").stdout))) == [
        ["run", "key", "value", "step", "time", "rank", "attempt"],
        ["a", "x\\x1b[2J", "1.0", "0", str(T0), "0", "1"],
        ["p/b", "loss", "2.0", "0", str(T0), "0", "1"],
        ["q/b", "loss", "3.0", "0", str(T0), "0", "1"],
    ]
    assert "run" not in json.loads(invoke("export", "a").stdout)
    assert json.loads(invoke("export", "--project", "q").stdout)["run"] == "b"
    assert "not stored runs" in refused("export", "a", "p/b", "--one-job")
    (tmp_path / "mine.csv").write_text("step,loss\n1,2\n2,1\n")
    assert "one of the inputs" in refused("export", "mine.csv", "-o", "./mine.csv")
    assert (tmp_path / "mine.csv").read_text() == "step,loss\n1,2\n2,1\n"
