"""`stoker doctor` on large logs of several kinds, beside a Python loop that runs one key-value regex over each line.

    .venv/bin/python benchmarks/reading_logs.py

Both are whole processes, and they take turns. The logs are generated with a fixed seed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

PEER = r"""
import re, sys
pair = re.compile(r"([A-Za-z_][\w/]*)['\"]?\s*[:=]\s*(-?\d+\.?\d*(?:[eE][-+]?\d+)?)")
for line in open(sys.argv[1]):
    pair.findall(line)
"""
RANDOM = random.Random(0)


def loss(step: int) -> float:
    return 2 + 8 / (1 + step / 500) + RANDOM.gauss(0, 0.03)


def stamp(step: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1.7e9 + 2 * step))


def megatron(step: int) -> str:
    return (
        f" [{stamp(step)}] iteration {step:8d}/ 9000000 | consumed samples: {256 * step:12d} | elapsed time per "
        f"iteration (ms): {RANDOM.gauss(2000, 9):.1f} | learning rate: {3e-4 / (1 + step / 1e5):.6E} | global batch "
        f"size:   256 | lm loss: {loss(step):.6E} | loss scale: 1.0 | grad norm: {RANDOM.random():.3f} |\n"
    )


def own_print(step: int) -> str:
    return f"step {step}: loss={loss(step):.4f} lr={3e-4 / (1 + step / 1e5):.2e}\n"


def hugging_face(step: int) -> str:
    clock = f"{step // 1800}:{step // 30 % 60:02d}:{2 * step % 60:02d}"
    bar = f"\r {step // 90000:2d}%|██▍       | {step}/9000000 [{clock}<11:02:13,  {RANDOM.gauss(2, 0.02):.2f}s/it]"
    readings = {"loss": round(loss(step), 4), "grad_norm": RANDOM.random(), "epoch": round(step / 1e5, 2)}
    return f"{bar}\r{' ' * 70}\r{readings}\n{bar}"


def json_lines(step: int) -> str:
    train = {"loss": loss(step), "lr": 3e-4, "grad_norm": RANDOM.random()}
    return json.dumps({"step": step, "timestamp": 1.7e9 + 2 * step, "train": train}) + "\n"


def eight_ranks(step: int) -> str:
    """Every rank logs the step, among messages that never repeat."""
    line = (
        f"{stamp(step)},417 - train - INFO - step: {step}  loss: {loss(step):.4f}  tps: {RANDOM.randint(9000, 11000):,}"
    )
    noise = f"{stamp(step)},902 - data - INFO - opened shard /data/{RANDOM.getrandbits(64):x}.tar for 512 samples\n"
    return "".join(f"[rank{rank}]:{line}\n" for rank in range(8)) + noise * (step % 10 == 0)


def table(step: int) -> str:
    return "step,loss,lr,grad_norm\n" * (step == 1) + f"{step},{loss(step)},0.0003,{RANDOM.random()}\n"


KINDS = {kind.__name__: kind for kind in (megatron, own_print, hugging_face, json_lines, eight_ranks, table)}


def write_log(file: Path, kind: Callable[[int], str], megabytes: float) -> int:
    steps = size = 0
    with file.open("wb") as out:
        while size < megabytes * 1e6:
            size += out.write(kind(steps := steps + 1).encode())
    return steps


def measure(*command: str | Path) -> tuple[float, float, bytes]:
    """Seconds, peak megabytes and the output."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss / 1024, output


def doctor(file: Path, steps: int) -> tuple[float, float]:
    seconds, peak, output = measure("-m", "stoker", "doctor", file, "--json")
    report = json.loads(output)
    if (count := report["metrics"][report["roles"]["train_loss"]]["count"]) != steps:
        sys.exit(f"{file.name}: read {count} losses of {steps}")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=list(KINDS))
    args = parser.parse_args()
    print(
        "| Log | Stoker | Over the regex loop | Peak memory | Over a tenth of the size | 20 kB |\n" + "|---" * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.kinds:
            sizes = (args.megabytes, args.megabytes / 10, 0.02)
            logs = [(file := Path(scratch, str(size)), write_log(file, KINDS[name], size)) for size in sizes]
            rounds = [(measure("-c", PEER, logs[0][0])[0], *(doctor(*log) for log in logs)) for _ in range(args.rounds)]
            rows = [(big[0], big[0] / peer, big[1], big[0] / tenth[0], small[0]) for peer, big, tenth, small in rounds]
            medians = map(statistics.median, zip(*rows, strict=True))
            print("| {} | {:.1f} s | {:.2f} | {:.0f} MB | {:.1f} | {:.2f} s |".format(name, *medians), flush=True)


if __name__ == "__main__":
    main()
