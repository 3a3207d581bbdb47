"""`doctor`, `import` and `export` on paths, as a user runs them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, STOKER, refusal, stoker, stoker_json, strict_loads
from logs import clock, report_of, training

from stoker.record.loading import load_run

DEATH = "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"


def test_the_doctor_writes_nothing_loads_no_jax_and_checks_on_request(store):
    Path("slurm-1.out").write_text(training() + DEATH)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *STOKER[1:], "doctor", "slurm-1.out"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Cause: device-oom" in done.stdout and " jax" not in done.stderr
    assert not store.root.exists()
    stoker("doctor", "slurm-1.out", "--check", status=1)
    stoker("doctor", "--check", input=training())


def test_standard_input_is_quoted_too():
    report = stoker_json("doctor", "-", input=training(loss=lambda step: "nan" if step > 50 else 9 - step / 10))
    assert report["findings"][0]["evidence"][0] == {
        "file": "stdin",
        "line": 51,
        "text": f"{clock(510)} INFO step 51/1000 | loss nan",
    }


def test_a_folder_gives_a_line_a_job_and_totals():
    for name, text in {
        "a-1.out": training(),
        "a-1.err": DEATH,
        "a-2.out": training() + DEATH,
        "a-3.out": training(990, 1000),
    }.items():
        Path(name).write_text(text)
    Path("notes.txt").write_text("buy 2 more GPUs\n")
    overview = stoker_json("doctor", ".")
    assert overview["totals"] == {"device-oom": 2, "finished": 1}
    assert overview["jobs"][0]["metrics"]["loss"]["count"] == 60
    assert overview["jobs"][0]["findings"][0]["evidence"][0]["file"] == "a-1.err"
    assert "3 jobs: 2 device-oom, 1 finished" in stoker("doctor", ".").stdout


@pytest.mark.parametrize("names", [("run/0/stdout.log", "run/1/stdout.log"), ("workerlog.0", "workerlog.1")])
def test_a_file_a_rank(names):
    for name, ending in zip(names, ("", "KeyError: 'x'\n"), strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(training() + ending)
    report = report_of(*names)
    assert (len(report.series["loss"]), report.cause.rank) == (60, 1)


def test_explain_shows_what_was_read_and_what_was_not():
    Path("job.log").write_text(training(extra=lambda step: f"\n<<{step}>> ~ {step * 2}"))
    (file,) = stoker_json("doctor", "job.log", "--explain")["files"]
    assert (file["read"][0]["lines"], file["read"][0]["position"], list(file["read"][0]["readings"])) == (
        60,
        {"step": 1, "total": 1000},
        ["loss"],
    )
    assert (file["unread"][0]["example"], file["unread_lines"]) == ("<<1>> ~ 2", 60)


def test_mistakes_get_one_message():
    Path("job.log").write_text(training())
    assert "Did you mean 'loss'" in refusal("doctor", "job.log", "--loss-key", "los")
    assert "'tick'" in refusal("doctor", "job.log", "--step-key", "tick")
    assert "not a regular expression" in refusal("doctor", "job.log", "--pattern", "(")
    assert "neither a path nor a run" in refusal("doctor", "jbo.log")


def eventful():
    sample = "\nsample:\nValueError: said the model"
    first = training(extra=lambda step: sample * (step == 60)) + f"{clock(700)} Resuming\n"
    return first + training(41, 90, seconds=lambda step: 400 + 10 * step) + "val loss 3.5\n" + DEATH


def test_an_imported_run_gets_the_report_of_its_log(store):
    Path("slurm-5.out").write_text(eventful())
    (imported,) = stoker_json("import", "slurm-5.out", "--tag", "old")
    assert stoker_json("doctor", imported["id"]) == stoker_json("doctor", "slurm-5.out") | {"run": "slurm-5"}
    assert stoker("export", "slurm-5").stdout == stoker("export", "slurm-5.out").stdout
    (listed,) = stoker_json("ls")
    assert (listed["state"], listed["step"], listed["attempts"], listed["tags"]) == ("failed", 90, 2, ["old"])
    assert len(load_run(store.find("slurm-5")).lines) == len(eventful().splitlines()) - 1


def test_importing_again_adds_only_what_is_new(store):
    text, log = eventful(), Path("slurm-5.out")
    for size in (text.index("step 31/") + 22, text.index("Resuming"), len(text)):  # the first ends within a number
        log.write_text(text[:size])
        (imported,) = stoker_json("import", log)
    assert stoker("export", "slurm-5").stdout == stoker("export", log).stdout
    before = {file: file.read_bytes() for file in store.root.rglob("*.json*")}
    Path("moved").mkdir()
    (imported,) = stoker_json("import", shutil.copy(log, "moved"))
    assert (imported["id"], imported["new_readings"], imported["new_lines"]) == ("slurm-5", 0, 0)
    assert before == {file: file.read_bytes() for file in store.root.rglob("*.json*")}
    log.write_text(training(loss=lambda step: 100 - step))
    assert stoker_json("import", log)[0]["id"] == "slurm-5-2"


def test_follow_reports_as_the_file_grows_and_ends_with_the_job():
    Path("job.log").write_text(training(last=5))
    command = [*STOKER, "doctor", "job.log", "--follow", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "step 5," in process.stderr.readline()
            with Path("job.log").open("a") as log:
                log.write(training(6, 9) + DEATH)
            report = strict_loads(process.communicate(timeout=60)[0])
        finally:
            process.kill()
    assert (report["cause"], report["metrics"]["loss"]["count"]) == ("device-oom", 9)


def test_a_stored_import_of_format_1_opens_whole():
    report = stoker_json("doctor", ROOT / "tests/stored/format-1-imported")
    assert (report["cause"], report["attempts"], report["metrics"]["loss"]["count"]) == ("device-oom", 2, 7)
    assert report["findings"][0]["evidence"] == [{"file": "slurm-5.out", "line": 9, "text": DEATH.strip()}]


def test_a_rerun_behind_the_same_banner_is_another_run_and_a_half_line_is_made_whole(store):
    log = Path("job.log")
    for first in (1, 2):
        log.write_text("banner\n" * 25 + "".join(f"step {n} loss {first}.{n} lr 0.1\n" for n in range(40)))
        (imported,) = stoker_json("import", log)
    assert imported["id"] == "job-2"
    for end in ("1", "1.25\n"):
        Path("half.log").write_text(f"step 1 loss 3\nstep 2 loss 2\nstep 3 loss {end}")
        stoker("import", "half.log")
    assert load_run(store.find("half")).series["loss"].values.tolist() == [3, 2, 1.25]
    assert stoker("logs", "half", "--search", "step 3").stdout == "step 3 loss 1.25\n"


def test_a_wandb_file_hides_its_own_folders_and_no_other_log():
    Path("files").mkdir()
    Path("run-a.wandb").touch()
    for name in ("files/output.log", "a.out", "b.out"):
        Path(name).write_text(training())
    assert [job["run"] for job in stoker_json("doctor", ".")["jobs"]] == ["a.out", "b.out"]
