"""One attempt at a job, from claiming the run to recording how it ended."""

import traceback
from dataclasses import dataclass

import jax

from stoker.record.events import Outcome
from stoker.record.store import RunFolder, Store
from stoker.track.console import ConsoleCapture
from stoker.track.error_tally import ErrorTally
from stoker.track.monitor import Monitor
from stoker.track.recorder import Recorder
from stoker.train import hardware
from stoker.train.checkpoints import CheckpointFolder
from stoker.train.config import flat_values
from stoker.train.job import Job
from stoker.train.loop import Loop
from stoker.train.models.size import parameter_counts
from stoker.train.progress import ProgressDisplay
from stoker.train.sampling import Sampler, sample_text
from stoker.train.stop_request import StopRequest
from stoker.train.stopwatch import Stopwatch


@dataclass(frozen=True)
class Result:
    run: RunFolder
    exit_status: int
    sample: str | None = None


def _introduce(job: Job, recorder: Recorder, display: ProgressDisplay) -> None:
    config, counts = job.config, parameter_counts(job.config.model)
    total, device = sum(counts.values()), hardware.device().device_kind
    facts = {"info.device": device, "info.jax": jax.__version__, "info.train_tokens": len(job.data.train)}
    facts |= {f"info.parameters.{name}": count for name, count in ({"total": total} | counts).items()}
    recorder.config(flat_values(config) | facts | {"info.tokens_per_step": config.tokens_per_step})
    display.say(
        f"Run {job.info.id}: {total:,} parameters in {config.precision} on {device}, "
        f"{len(job.data.train):,} training tokens, {len(job.data.held_out):,} held out."
    )
    if jax.device_count() > 1:
        display.say(f"Training uses one of the {jax.device_count()} devices.")
    for kind, text in job.remarks:
        recorder.note(kind, text, job.done_steps)
        display.say(text)


def _closing_sample(job: Job, recorder: Recorder) -> str | None:
    wish = job.config.sample
    if wish.tokens:
        with ErrorTally(recorder).catching("Sampling", job.config.steps):
            text = sample_text(
                job.state.model, job.data.tokenizer, wish.prompt, wish.tokens, Sampler(seed=job.config.seed)
            )
            recorder.note("sample", text, job.config.steps)
            return text
    return None


def run_attempt(job: Job, store: Store) -> Result:
    outcome: Outcome
    sample = None
    with StopRequest() as stop:
        recorder = Recorder.alone(run := store.open_run(job.info))
        monitor = Monitor(recorder)
        watch, capture = Stopwatch(recorder), ConsoleCapture(recorder.attempt.console_file(0))
        step = job.done_steps
        try:
            CheckpointFolder(run.checkpoints).clear_after(job.done_steps)
            with ProgressDisplay(job.config.steps, job.done_steps) as display:
                _introduce(job, recorder, display)
                loop = Loop(job, recorder, watch, display, stop)
                try:
                    outcome, reason = loop.run()
                finally:
                    step = loop.step
                if outcome == "interrupted":
                    display.say(f"To resume, run the same command with run.id={job.info.id}")
            if outcome == "finished" and not stop:
                sample = _closing_sample(job, recorder)
                watch.charge("eval")
        except Exception as error:  # the record must say why the run died
            traceback.print_exc()
            outcome, reason = "failed", f"{type(error).__name__}: {error}"
        capture.close()
        monitor.stop()
        watch.write(step, everything=True)
        recorder.finish(outcome, reason)
    status = 128 + stop.signal if outcome == "interrupted" and stop.signal else int(outcome != "finished")
    return Result(run, status, sample)
