"""Wall time to a held-out loss: `stoker train fast` beside PyTorch with tuned AdamW on `tiny`'s shape.

Each side is timed from the launch of its process to the end of its evaluation, with empty caches, so imports,
tokenizing and compiling count. They take turns, a seed at a time. Needs `make peer`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from throughput import TUNED_ALLOCATOR

import stoker
from stoker.train.config_loading import load_config

HERE = Path(__file__).parent


def run_stoker(text, seed, folder, *settings):
    environment = os.environ | {"STOKER_DIR": str(folder), "STOKER_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "stoker", "train", *settings, f"data.path={text}", f"seed={seed}", "run.id=r"]
    began = time.time()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    exited, run = time.time() - began, stoker.open_run("r", folder)
    held_out, losses = run.history("eval/loss"), run.history("train/loss")
    curve = {"seconds": (losses["time"] - began).tolist(), "train": losses["value"].tolist()}
    return {"loss": held_out["value"][-1], "reached_s": held_out["time"][-1] - began, "exited_s": exited} | curve


def run_torch(text, seed, folder, compiled):
    tiny, log = load_config("tiny"), folder / "torch.log"
    shape = {name: getattr(tiny.model, name) for name in ("layers", "heads", "width", "context")}
    options = shape | {
        "text": text,
        "log": log,
        "batch": tiny.batch,
        "steps": tiny.steps,
        "seed": seed,
        "tuned": tiny.optim.lr,
    }
    command = [
        HERE.parent / ".venv-peer/bin/python",
        HERE / "torch_gpt.py",
        *(f"--{key}={value}" for key, value in options.items()),
    ]
    environment = os.environ | {"GLIBC_TUNABLES": TUNED_ALLOCATOR, "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    began = time.time()
    ended, loss = map(float, subprocess.check_output(command + ["--compile"] * compiled, env=environment).split())
    rows = [line.split() for line in log.read_text().splitlines()]
    curve = {"seconds": [float(row[0]) - began for row in rows], "train": [float(row[2]) for row in rows]}
    return {"loss": loss, "reached_s": ended - began, "exited_s": time.time() - began} | curve


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--compile", action="store_true", help="Use torch.compile, which pays only in longer runs.")
    parser.add_argument("--curves", type=Path, help="Keep every run's curve in this JSON file.")
    options = parser.parse_args()
    runs = {"PyTorch, AdamW": [], "Stoker, fast": []}
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            runs["PyTorch, AdamW"].append(run_torch(options.text, seed, Path(folder), options.compile))
            runs["Stoker, fast"].append(run_stoker(options.text, seed, Path(folder), "fast"))
        for name, (*_, last) in runs.items():
            times = f"after {last['reached_s']:.1f} s; exit at {last['exited_s']:.1f} s"
            print(f"{name}, seed {seed}: {last['loss']:.4f} {times}", flush=True)
    for key in ("reached_s", "exited_s"):
        ratio = mean(theirs[key] / ours[key] for theirs, ours in zip(*runs.values(), strict=True))
        print(f"{key}: {ratio:.2f} times sooner")
    if options.curves:
        options.curves.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
