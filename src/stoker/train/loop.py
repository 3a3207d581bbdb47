"""The training loop."""

import gc
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np

from stoker.record.events import Category, Outcome
from stoker.track.error_tally import ErrorTally
from stoker.track.recorder import Recorder
from stoker.train import hardware
from stoker.train.allocator import HeapTrimmer
from stoker.train.compiled import Compiled
from stoker.train.data.batches import Batch, TrainBatches
from stoker.train.data.dataset import eval_set
from stoker.train.evaluation import evaluate
from stoker.train.job import Job
from stoker.train.progress import ProgressDisplay
from stoker.train.saver import Saver
from stoker.train.speed import Speedometer
from stoker.train.step import Readings, make_gradient_step, make_update_step, score_batch
from stoker.train.stop_request import StopRequest
from stoker.train.stopwatch import Stopwatch


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Loop:
    def __init__(
        self, job: Job, recorder: Recorder, watch: Stopwatch, display: ProgressDisplay, stop: StopRequest
    ) -> None:
        self.job, self.recorder, self.watch, self.display, self.stop = job, recorder, watch, display, stop
        self.config = config = job.config
        self.step = job.done_steps  # the last one whose result has come back
        self.skipped_in_a_row = 0
        self.in_flight: deque[tuple[int, jax.Array, Readings]] = deque()  # with the results of each half
        self.heap = HeapTrimmer()
        self.errors = ErrorTally(recorder)
        self.saver = Saver(recorder, config, job.data, job.done_steps)
        self.speed = Speedometer(config, watch, job.done_steps)
        self.batches = TrainBatches(job.data.train, config.model.context, config.batch, config.seed)
        self.held_out = eval_set(job.data.held_out, job.data.tokenizer, config) if len(job.data.held_out) else None
        compute = hardware.with_fused_attention(
            hardware.compute_for(config), config.model, partial(self.remark, "fallback")
        )
        leaks = config.debug.check_leaks
        watcher = partial(self.compiling, "steps")
        self.gradient_step = Compiled(make_gradient_step(config, compute), compute, watcher, (), leaks)
        self.update_step = Compiled(make_update_step(config), compute, watcher, (0,), leaks)
        self.score_batch = Compiled(
            partial(score_batch, compute=compute), compute, partial(self.compiling, "eval"), (), leaks
        )

    def run(self) -> tuple[Outcome, str]:
        """Train to the end, or until something stops it. Gives the outcome and the reason for it."""
        self.watch.charge("startup")
        try:
            self.train()
        finally:
            self.saver.wait()
            self.watch.charge("checkpoint")
            self.errors.close()
        if self.diverged:
            kept = f"The checkpoint of step {self.saver.saved_step} stays." if self.saver.saved_step else ""
            self.remark(
                "diverged", f"Stopped: {self.skipped_in_a_row} gradients in a row were not finite. {kept}".strip()
            )
            return "failed", "non-finite gradients"
        if self.saver.failure:
            return "failed", self.saver.failure
        if self.stop.signal and self.step < self.config.steps:
            self.remark("stopped", f"Stopped by {self.stop.signal.name} after step {self.step}.")
            return "interrupted", self.stop.signal.name
        return "finished", ""

    def compile(self) -> None:
        state, step = self.job.state, np.int32(self.step + 1)
        with self.compiling("steps", None):
            self.gradient_step.prepare(state.model, self.batches[self.step + 1], step)
            self.update_step.prepare(state, state.model, np.zeros(2, np.float32), step)
            self.gradient_step.wait()
            self.update_step.wait()

    def dispatch(self, step: int, batch: Batch, lookahead: int) -> None:
        job, number = self.job, np.int32(step)
        grads, scores = self.gradient_step(job.state.model, batch, number)
        if not lookahead:  # a CPU may do the work within the call
            scores.block_until_ready()
        with self.speed.optimizing():
            job.state, readings = self.update_step(job.state, grads, scores, number)
        self.in_flight.append((step, scores, readings))

    def train(self) -> None:
        config, job, lookahead = self.config, self.job, hardware.steps_ahead()
        if job.done_steps < config.steps:
            self.compile()
        for step in range(job.done_steps + 1, config.steps + 1):
            batch = self.batches[step]
            self.charge_unless_hidden("data")
            self.dispatch(step, batch, lookahead)
            self.collect(leave=lookahead)
            last, stopping = step == config.steps, bool(self.stop)
            evaluating, saving = _due(step, config.eval.every) or last, _due(step, config.checkpoint.every)
            if evaluating or saving or stopping or self.diverged:
                self.collect(leave=0)
                if self.diverged:
                    return
                eval_loss = self.evaluate(cancellable=not last) if evaluating else None
                self.checkpoint(eval_loss, due=saving, final=last or (stopping := bool(self.stop)))
                if stopping:
                    return

    @property
    def diverged(self) -> bool:
        return self.skipped_in_a_row >= self.config.optim.max_skipped

    def charge_unless_hidden(self, category: Category) -> None:
        """Work on the host costs nothing while the device is busy with a step."""
        busy = self.in_flight and not self.in_flight[-1][2].is_ready()
        self.watch.charge("steps" if busy else category)

    def collect(self, leave: int) -> None:
        """Wait for the device to finish all but `leave` steps, and log them."""
        while len(self.in_flight) > leave:
            self.step, scores, result = self.in_flight.popleft()
            scores.block_until_ready()
            with self.speed.optimizing():
                readings = result.as_dict()
            self.watch.charge("steps")
            sound = math.isfinite(readings["train/grad_norm"]) and math.isfinite(readings["train/loss"])
            self.skipped_in_a_row = 0 if sound else self.skipped_in_a_row + 1
            if not sound:
                self.remark(
                    "skipped-update", f"Step {self.step}: the gradient is not finite, so the update was skipped."
                )
            if _due(self.step, self.config.log.every) or self.step == self.config.steps or not sound:
                self.log(readings)
            self.heap.after_step()
            self.watch.write(self.step)
            self.charge_unless_hidden("other")

    def log(self, readings: dict[str, float]) -> None:
        readings |= {"train/epoch": self.batches.epoch_after(self.step)} | self.speed.read(self.step)
        with self.errors.catching("Reading memory use", self.step):
            readings |= hardware.memory_readings()
        for name, hook in self.job.hooks.items():
            with self.errors.catching(f"The hook {name}", self.step):
                readings |= {str(key): float(value) for key, value in (hook(self.step, dict(readings)) or {}).items()}
        self.recorder.metrics(readings, self.step)
        self.display.update(self.step, readings)

    def evaluate(self, cancellable: bool) -> float | None:
        if self.held_out is None:
            return None
        model, at_once = self.job.state.model, self.config.sequences_at_once
        readings = evaluate(self.score_batch, model, self.held_out, at_once, lambda: cancellable and bool(self.stop))
        if readings:
            self.recorder.metrics(readings, self.step)
            loss, bits = readings["eval/loss"], readings["eval/bits_per_byte"]
            self.display.say(
                f"step {self.step}/{self.config.steps} | eval loss {loss:.4f} | eval bits per byte {bits:.3f}"
            )
        self.watch.charge("eval")
        return readings.get("eval/loss")

    def checkpoint(self, eval_loss: float | None, due: bool, final: bool) -> None:
        # Weights that give non-finite gradients must not push good checkpoints out.
        healthy = self.skipped_in_a_row == 0
        if final or (healthy and (due or self.saver.is_best(eval_loss))):
            self.saver.save(self.job.state, self.step, eval_loss, prune=healthy)
            self.watch.charge("checkpoint")
        self.watch.write(self.step, everything=True)  # so that no span straddles a step that a resume may start from

    @contextmanager
    def compiling(self, category: Category, change: str | None) -> Iterator[None]:
        self.watch.charge(category)
        self.watch.write(self.step)
        yield
        gc.freeze()  # or each full collection, in mid-run and at exit, would walk all that JAX has built
        self.watch.charge("compile")
        self.watch.write(self.step)
        what = "training step" if category == "steps" else "evaluation"
        if change:
            self.remark("recompile", f"The {what} was compiled again: {change}.")
        else:
            self.recorder.note("compile", f"Compiled the {what}.", self.step)

    def remark(self, kind: str, text: str) -> None:
        self.recorder.note(kind, text, self.step)
        self.display.say(text)
