"""A model that exists already: from a run, a checkpoint's folder, or Hugging Face."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stoker.common.errors import UserError
from stoker.record.store import RunFolder, Store
from stoker.track.recorder import warn
from stoker.train import huggingface
from stoker.train.checkpoints import MANIFEST, Arrays, Checkpoint, CheckpointFolder, Manifest, write_checkpoint
from stoker.train.config import Config, flat_values
from stoker.train.config_loading import build_config
from stoker.train.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_from_spec
from stoker.train.models.gpt import GPT
from stoker.train.named_arrays import filled, named

WEIGHTS = "model."


@dataclass(frozen=True)
class Trained:
    model: GPT
    tokenizer: Tokenizer
    config: Config
    step: int | None  # None for a Hugging Face model

    def save_as_checkpoint(self, path: Path) -> None:
        arrays = {name: np.asarray(array) for name, array in named(self.model, WEIGHTS).items()}
        write_checkpoint(path, Manifest(self.step or 0, flat_values(self.config)), arrays, self.tokenizer.spec)


def _from_checkpoint(checkpoint: Checkpoint, arrays: Arrays) -> Trained:
    manifest = checkpoint.manifest()
    config, tokenizer = (
        build_config(manifest.config),
        tokenizer_from_spec(checkpoint.tokenizer_spec(), str(checkpoint.path)),
    )
    return Trained(filled(GPT.abstract(config.model), arrays, WEIGHTS), tokenizer, config, manifest.step)


def _from_run(run: RunFolder, which: str) -> Trained:
    folder = CheckpointFolder(run.checkpoints)
    if not (steps := folder.steps()):
        raise UserError(f"Run '{run.info().id}' has no checkpoint.")
    if which == "latest" and (found := folder.newest_sound(WEIGHTS, warn)):
        return _from_checkpoint(*found)
    step = folder.best_step() if which == "best" else int(which) if which.isdecimal() else None
    if step is None or step not in steps:
        raise UserError(
            f"Run '{run.info().id}' has no checkpoint '{which}'. It has steps {', '.join(map(str, steps))}."
        )
    return _from_checkpoint(folder.at(step), folder.at(step).arrays(WEIGHTS))


def load_trained(source: str, which: str = "latest") -> Trained:
    """`which` picks among a run's checkpoints: `latest`, `best` or a step."""
    store, path = Store(), Path(source).expanduser()
    if (path / MANIFEST).exists():
        return _from_checkpoint(Checkpoint(path), Checkpoint(path).arrays(WEIGHTS))
    # Only OWNER/NAME goes to the hub, so that a mistyped run id makes no network call.
    if store.matches(source) or RunFolder.is_run(path) or not (path.exists() or "/" in source):
        return _from_run(store.find(source), which)
    model_config = huggingface.read_model_config(source)
    config = Config(model=model_config, batch=4, data=Config().data.model_copy(update={"tokenizer": source}))
    tokenizer = load_tokenizer(source)
    return Trained(huggingface.read_model(source, model_config), tokenizer, config, None)
