import os
import signal
import subprocess
import sys

import pytest
from helpers import STOKER, refusal, stoker, stoker_json, strict_loads, wait_for

from stoker import open_run, runs


def wrapped(code, *options, **pipes):
    command = [*STOKER, "exec", "--id", "r", *options, "--", sys.executable, "-c", f"import os, sys, time\n{code}"]
    return subprocess.Popen(command, **({"stdin": -1, "stdout": -1, "stderr": -1, "text": True} | pipes))


def test_readings_come_live_and_the_output_and_status_pass_through(store):
    process = wrapped(
        "for n in range(1, 6): print(f'step {n} loss {1 / n}')\nprint(input())\nprint('val loss 0.5', "
        "end='')\nsys.exit(3)"
    )
    wait_for(lambda: store.matches("r") and "loss" in open_run("r").keys)
    assert open_run("r").state == "running"
    output = process.communicate("typed\n")[0]
    assert process.returncode == 3 and output.endswith("loss 0.2\ntyped\nval loss 0.5")
    run, report = open_run("r"), stoker_json("doctor", "r")
    assert run.history("loss")["step"].tolist() == [1, 2, 3, 4, 5] and run.history("val loss")["step"].tolist() == [5]
    assert (report["outcome"], report["cause"]) == ("failed", "exception") and "exit status 3" in report["findings"][0][
        "summary"
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_is_passed_on(number):
    process = wrapped(
        f"import signal\nsignal.signal({number}, lambda *_: sys.exit(print('saved')))\nprint('up')\ntime.sleep(99)"
    )
    assert process.stdout.readline() == "up\n"
    process.send_signal(number)
    assert (process.communicate(timeout=60)[0], process.returncode) == ("saved\n", 0)


@pytest.mark.parametrize(
    "number, outcome, cause", [(9, "failed", "host-oom"), (11, "failed", "exception"), (15, "interrupted", "cancelled")]
)
def test_a_death_without_a_word_is_explained_by_its_signal(number, outcome, cause):
    assert wrapped(f"print('last words'); os.kill(os.getpid(), {number})").wait(60) == 128 + number
    report = stoker_json("doctor", "r")
    assert (report["outcome"], report["cause"]) == (outcome, cause) and open_run("r").logs()[-1].text == "last words"


def test_a_debugger_works_on_a_terminal():
    ours, theirs = os.openpty()
    process = wrapped(
        "print('tty', os.isatty(1)); breakpoint(); print('after')", stdin=theirs, stdout=theirs, stderr=theirs
    )
    shown = b""
    while b"(Pdb)" not in shown:
        shown += os.read(ours, 1000)
    os.write(ours, b"p 6 * 7\nc\n")
    assert process.wait(60) == 0
    lines = "\n".join(line.text for line in open_run("r").logs())
    assert "tty True" in lines and "42" in lines and "after" in lines


def test_a_script_that_logs_for_itself_shares_the_run():
    wrapped(
        "import stoker\nstoker.init(name='mine')\nfor n in range(4): stoker.log({'loss': n}); print('step', n, "
        "'loss', n)"
    ).wait(60)
    (listed,) = stoker_json("ls")
    assert (listed["name"], listed["state"]) == ("mine", "finished")
    assert len(open_run("r").history("loss", everything=True)["value"]) == len(open_run("r").logs()) == 4


def test_a_process_that_is_left_behind_does_not_hold_the_run_open():
    assert wrapped("import subprocess; subprocess.Popen(['cat', '-', '/dev/null'])").wait(60) == 0
    assert "not a command" in refusal("exec", "--", "no-such-command")


def test_logs_tags_and_removal():
    code = (
        "print('[rank1]: \\x1b[31mred'); print('same\\n' * 3, end=''); time.sleep(0.2); print('Error', "
        "file=sys.stderr); input(); print('end')"
    )
    process = wrapped(code)
    wait_for(lambda: process.stderr.readline() == "Error\n")
    follower = subprocess.Popen([*STOKER, "logs", "r", "--follow"], stdout=-1, text=True)
    assert follower.stdout.readline() == "[rank1]: red\n"
    assert "still running" in refusal("rm", "r", "--yes")
    process.communicate("\n")
    assert follower.stdout.read() == "same  (x3)\nError\nend\n"
    assert stoker("logs", "r", "--rank", "1").stdout == "[rank1]: red\n"
    assert strict_loads(stoker("logs", "r", "--search", "error", "--json").stdout)["stream"] == "stderr"
    assert stoker("logs", "r", "-t", "--tail", "1").stdout[:2] == "20"
    stoker("tag", "r", "a", "b")
    assert stoker("tag", "r", "a", "--remove").stdout == "b\n" and stoker_json("ls", "--tag", "a") == []
    assert "--yes" in refusal("rm", "r")
    stoker("rm", "r", "--yes")
    assert stoker_json("ls") == []


def test_further_runs_of_the_command_are_their_own():
    wrapped("import stoker\nfor n in range(3):\n with stoker.init(name=str(n)): stoker.log({'loss': n})").wait(60)
    assert [(run.name, run.summary) for run in runs()] == [(str(n), {"loss": n}) for n in range(3)]


def test_a_restart_by_the_launcher_is_the_next_attempt():
    worker = (
        "import os, stoker; stoker.init(); stoker.log({'loss': 1}); 1 / int(os.environ['TORCHELASTIC_RESTART_COUNT'])"
    )
    launcher = f"""
for restarts in '01':
    for rank in '01':
        os.environ.update(RANK=rank, WORLD_SIZE='2', TORCHELASTIC_RESTART_COUNT=restarts)
        os.spawnl(os.P_WAIT, sys.executable, sys.executable, '-c', {worker!r})"""
    wrapped(launcher).communicate()
    assert [(run["state"], run["attempts"]) for run in stoker_json("ls")] == [("finished", 2)]


def test_a_reader_that_leaves_ends_the_command_as_it_would_unwrapped():
    process = wrapped("while True: print('more')")
    process.stdout.close()
    assert process.wait(60) != 0
