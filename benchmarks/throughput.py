"""Tokens a second of Stoker's whole training loop, beside every mode of a lean PyTorch GPT-2 of the same shape.

    make peer && .venv/bin/python benchmarks/throughput.py TEXT_FILE --preset tiny

Every contender is a real training process. All are started and compiled, and then take turns: one runs for a few
steps while the others are paused, so that a noisy machine treats them alike. A contender's speed in a turn comes
from the times at which its own log gained steps. Stoker runs with no setting at all.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import psutil

from stoker.train.config import Config
from stoker.train.config_loading import load_config
from stoker.train.models.size import flops_per_token

ROOT = Path(__file__).parent.parent
PEER = [str(ROOT / ".venv-peer/bin/python"), str(ROOT / "benchmarks/torch_gpt.py")]
TUNED_ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", "trim_threshold=17179869184", "arena_max=1", "hugetlb=1")
)
ENDLESS = 1_000_000
WARM_STEPS = 3


@dataclass
class Contender:
    name: str
    process: subprocess.Popen[bytes]
    step_ends: Callable[[], list[float]]
    seconds_a_step: list[float] = field(default_factory=list)

    def run_for(self, steps: int) -> list[float]:
        """The times at which its next steps ended."""
        done = len(self.step_ends())
        self.process.send_signal(signal.SIGCONT)
        time.sleep(0.9 * steps * min(self.seconds_a_step, default=0))  # polling would take a core from it
        while len(ends := self.step_ends()) < done + steps:
            if self.process.poll() is not None:
                sys.exit(f"{self.name} died")
            time.sleep(0.2)
        self.process.send_signal(signal.SIGSTOP)
        return ends[done:]

    def take_turn(self, steps: int) -> None:
        ends = self.run_for(steps + 1)  # the first step was cut by the pause
        self.seconds_a_step.append((ends[-1] - ends[0]) / (len(ends) - 1))

    def peak_memory_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def follow(file: Path, time_of: Callable[[str], float | None]) -> Callable[[], list[float]]:
    ends: list[float] = []
    offset = 0

    def step_ends() -> list[float]:
        nonlocal offset
        if file.exists():
            with file.open("rb") as stream:
                stream.seek(offset)
                lines = [line for line in stream if line.endswith(b"\n")]
            offset += sum(map(len, lines))
            ends.extend(filter(None, (time_of(line.decode()) for line in lines)))
        return ends

    return step_ends


def start_stoker(args: argparse.Namespace, folder: Path, name: str, settings: list[str]) -> Contender:
    # The peer neither evaluates nor saves, so Stoker does not either.
    fixed = [f"data.path={args.text}", f"steps={ENDLESS}", "eval.every=0", "checkpoint.every=0", "run.id=bench"]
    command = [sys.executable, "-m", "stoker", "train", args.preset, *fixed, *(s for s in settings if s[0].islower())]
    variables = dict(setting.split("=", 1) for setting in settings if setting[0].isupper())
    store = Path(tempfile.mkdtemp(dir=folder))
    process = subprocess.Popen(
        command, env=os.environ | variables | {"STOKER_DIR": str(store)}, stderr=subprocess.DEVNULL
    )
    events = store / "default/bench/attempt-1/rank-0.events.jsonl"
    return Contender(
        name, process, follow(events, lambda line: json.loads(line)["time"] if "train/loss" in line else None)
    )


def start_peer(text: str, config: Config, folder: Path, precision: str, compiled: bool, tuned: bool) -> Contender:
    name = f"torch {'compiled' if compiled else 'eager'} {precision}{', tuned allocator' if tuned else ''}"
    model, log = config.model, folder / name
    shape = {"layers": model.layers, "heads": model.heads, "width": model.width, "context": model.context}
    options = shape | {"batch": config.batch, "steps": ENDLESS, "precision": precision, "text": text, "log": log}
    command = [*PEER, *(f"--{key}={value}" for key, value in options.items()), *["--compile"] * compiled]
    process = subprocess.Popen(command, env=os.environ | ({"GLIBC_TUNABLES": TUNED_ALLOCATOR} if tuned else {}))
    return Contender(name, process, follow(log, lambda line: float(line.split()[0])))


def print_results(contenders: list[Contender], config: Config, peaks: dict[str, float]) -> None:
    stoker = contenders[0]
    flops = flops_per_token(config.model.model_copy(update={"vocab": 256})) * config.tokens_per_step
    print("| Contender | tokens/s | Stoker's speed over it (quartiles) | Share of matmul peak | Peak memory |")
    print("|---|---|---|---|---|")
    for contender in contenders:
        seconds = statistics.median(contender.seconds_a_step)
        ratios = [theirs / ours for theirs, ours in zip(contender.seconds_a_step, stoker.seconds_a_step, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(
            f"| {contender.name} | {config.tokens_per_step / seconds:,.0f} | {middle:.2f} ({low:.2f} to {high:.2f}) "
            f"| {flops / seconds / 1e12 / max(peaks.values()):.0%} | {contender.peak_memory_mb():,.0f} MB |"
        )
    print("Matmul peak, TFLOP/s:", {precision: round(peak, 3) for precision, peak in peaks.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--steps", type=int, default=10, help="timed steps in a turn")
    has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()  # without it, one large bf16 product takes PyTorch a minute
    parser.add_argument(
        "--precisions", nargs="+", default=["fp32", "bf16"] if has_bf16 else ["fp32"], help="of the peer"
    )
    parser.add_argument(
        "--variant", action="append", default=[], help="a further Stoker, as 'key=value VARIABLE=value'"
    )
    args = parser.parse_args()
    config = load_config(args.preset)
    peaks = json.loads(subprocess.check_output([*PEER, "--matmul-peak", *args.precisions]))
    contenders: list[Contender] = []

    def enter(contender: Contender) -> None:
        contenders.append(contender)
        contender.run_for(WARM_STEPS)

    with tempfile.TemporaryDirectory() as scratch:
        try:
            for variant in ("", *args.variant):
                enter(start_stoker(args, Path(scratch), f"Stoker {variant}".strip(), variant.split()))
            for mode in product(args.precisions, (False, True), (False, True)):
                enter(start_peer(args.text, config, Path(scratch), *mode))
            for turn in range(args.rounds):
                for contender in contenders[:: 1 if turn % 2 else -1]:
                    contender.take_turn(args.steps)
            print_results(contenders, config, peaks)
        finally:
            for contender in contenders:
                if contender.process.poll() is None:
                    for process in (*psutil.Process(contender.process.pid).children(recursive=True), contender.process):
                        process.kill()


if __name__ == "__main__":
    main()
