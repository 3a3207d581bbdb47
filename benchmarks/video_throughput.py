"""Frames a second of `stoker train video-tokenizer`, beside the same model in PyTorch.

    make peer && .venv/bin/python benchmarks/video_throughput.py VIDEO_FILE

The contenders take turns, as in `throughput.py`. Stoker reads its clips from its cache and also computes PSNR, SSIM
and the codebook's usage; the peer has all frames in memory, and computes only the loss.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
from throughput import ROOT, TUNED_ALLOCATOR, Contender, follow, start_stoker

from stoker.record.loading import load_run
from stoker.record.store import RunFolder
from stoker.train.video.frames import Size, from_video

FRAMES = 8


def start_peer(frames: Path, batch: int, compiled: bool, tuned: bool) -> Contender:
    name = f"torch {'compiled' if compiled else 'eager'}{', tuned allocator' if tuned else ''}"
    log, script = frames.with_name(name), ROOT / "benchmarks/torch_video.py"
    command = [ROOT / ".venv-peer/bin/python", script, frames, log, f"--batch={batch}", *["--compile"] * compiled]
    process = subprocess.Popen(command, env=os.environ | ({"GLIBC_TUNABLES": TUNED_ALLOCATOR} if tuned else {}))
    return Contender(name, process, follow(log, lambda line: float(line.split()[0])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a turn")
    args, contenders = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        np.save(frames := Path(scratch, "frames.npy"), list(from_video(Path(args.video), Size(64, 64), None)))
        own, settings = (
            SimpleNamespace(text=args.video, preset="video-tokenizer"),
            [f"batch={args.batch}", "sample.every=0"],
        )
        try:
            for mode in (None, (False, False), (False, True), (True, True)):
                started = (
                    start_peer(frames, args.batch, *mode)
                    if mode
                    else start_stoker(own, Path(scratch), "Stoker", settings)
                )
                contenders.append(started)
                started.run_for(2)
            for turn in range(args.rounds):
                for contender in contenders[:: 1 if turn % 2 else -1]:
                    contender.take_turn(args.steps)
            print("| Contender | frames/s | Stoker's speed over it (range) | Peak memory |\n|---|---|---|---|")
            for one in contenders:
                ratios = [a / b for a, b in zip(one.seconds_a_step, contenders[0].seconds_a_step, strict=True)]
                rate = args.batch * FRAMES / statistics.median(one.seconds_a_step)
                spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"| {one.name} | {rate:.1f} | {spread} | {one.peak_memory_mb():,.0f} MB |")
            history = load_run(RunFolder(next(Path(scratch).glob("*/default/bench"))))
            between, step = (np.median(history.series[f"perf/{key}_s"].values) for key in ("between_steps", "step"))
            print(f"Stoker spends {between / (between + step):.2%} of a step on data and logging together")
        finally:
            for one in (one for one in contenders if one.process.poll() is None):
                for process in (*psutil.Process(one.process.pid).children(recursive=True), one.process):
                    process.kill()


if __name__ == "__main__":
    main()
