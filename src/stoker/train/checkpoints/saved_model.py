"""A model that exists already: in a run, a checkpoint's folder, a bucket, or at Hugging Face. No code is imported."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from stoker.common.buckets import is_url
from stoker.common.errors import UserError, warn
from stoker.record.store import RunFolder, Store, place_of_model
from stoker.train.checkpoints.checkpoint import MANIFEST, MODEL, Base, Checkpoint, Manifest
from stoker.train.checkpoints.folder import CheckpointFolder, first_intact
from stoker.train.checkpoints.mirror import Mirror, step_of
from stoker.train.checkpoints.writer import write_checkpoint
from stoker.train.config.loading import stored_config
from stoker.train.config.schema import Config, DataConfig, flat_values
from stoker.train.data.tokenizer import load_tokenizer
from stoker.train.huggingface.folder import ModelFolder
from stoker.train.huggingface.origin import Origin
from stoker.train.models import lora
from stoker.train.models.weights import Weights
from stoker.train.tasks.base import Source


@dataclass(frozen=True)
class SavedModel:
    source: Source
    step: int | None  # None for a Hugging Face model
    name: str  # by which it is found again from any folder
    read_weights: Callable[[], Weights]
    checksum: Callable[[], str]
    adapter: Weights | None = None  # of a LoRA run, with its base
    base: Base | None = None

    @cached_property
    def weights(self) -> Weights:
        """With an adapter merged in. Some may be `LazyArray`s."""
        return self.read_weights()

    @property
    def in_bf16(self) -> bool:
        return self.step is None and self.source.origin is not None and self.source.origin.in_bf16

    def as_base(self) -> Base:
        return Base(self.name, self.checksum(), self.step)

    def write_as_checkpoint(self, path: Path) -> None:
        arrays = {MODEL + name: np.asarray(array, np.float32) for name, array in self.weights.items()}
        manifest = Manifest(self.step or 0, flat_values(self.source.config), origin=self.source.origin)
        write_checkpoint(path, manifest, arrays, self.source.tokenizer_spec)


def wherever_it_is(name: str, read: Callable[[str], SavedModel]) -> SavedModel:
    """`stoker mv` or `stoker sync` may have taken a model elsewhere. The caller's checksum tells if it is the one."""
    try:
        return read(name)
    except UserError:
        for run in Store().once_at(*place_of_model(name)):
            with suppress(UserError):
                return read(str(run.path))
        raise


def read_base(base: Base, owner: str, instead: str | None = None) -> SavedModel:
    """The model that an adapter was trained on. It may have moved, and be named `instead`."""
    read = partial(_checked_base, base, owner)
    return read(instead) if instead else wherever_it_is(base.name, read)


def _checked_base(base: Base, owner: str, name: str) -> SavedModel:
    way_out = "If it has moved, add init_from=PLACE."
    try:
        found = read_model(name, str(base.step or "latest"))
    except UserError as error:
        raise UserError(f"{owner} holds an adapter for {base.name}. {error} {way_out}") from error
    checksum = found.checksum()
    if checksum != base.checksum:
        raise UserError(
            f"{owner} holds an adapter for other weights than {found.name} has: its checksum is "
            f"{checksum:.12}, not {base.checksum:.12}. {way_out}"
        )
    return found


def source_of(checkpoint: Checkpoint) -> Source:
    manifest = checkpoint.manifest()
    return Source(stored_config(manifest.config), checkpoint.tokenizer_spec(), str(checkpoint), manifest.origin)


def _from_checkpoint(checkpoint: Checkpoint, name: str, base_at: str | None) -> SavedModel:
    manifest, source, arrays = checkpoint.manifest(), source_of(checkpoint), checkpoint.arrays(MODEL)
    base = manifest.base

    def checksum() -> str:
        digest = hashlib.sha256(base.checksum.encode() if base else b"")
        for key in sorted(arrays):
            digest.update(np.ascontiguousarray(arrays[key]).data)
        return digest.hexdigest()

    if base is None:
        return SavedModel(source, manifest.step, name, lambda: arrays, checksum)

    def merged() -> Weights:
        return lora.merged(read_base(base, source.where, base_at).weights, arrays, source.config.lora)

    return SavedModel(source, manifest.step, name, merged, checksum, arrays, base)


_Read = Callable[[Checkpoint], SavedModel]


def chosen_step(owner: str, steps: list[int], best: Callable[[], int | None], which: str) -> int:
    """`steps` begin with the newest."""
    if not steps:
        raise UserError(f"{owner} has no checkpoint.")
    step = int(which) if which.isdecimal() else None
    if which in ("best", "latest"):
        step = best() if which == "best" else steps[0]
    if step is None or step not in steps:
        raise UserError(f"{owner} has no checkpoint '{which}'. It has steps {', '.join(map(str, steps))}.")
    return step


def _chosen(
    owner: str, by_step: dict[int, Checkpoint], best: Callable[[], int | None], which: str, read: _Read
) -> SavedModel:
    found = first_intact(list(by_step.values()), read, warn) if which == "latest" else None
    return found[1] if found else read(by_step[chosen_step(owner, list(by_step), best, which)])


def _from_run(run: RunFolder, which: str, read: _Read) -> SavedModel:
    folder = CheckpointFolder(run.checkpoints)
    by_step = {step: folder.at(step) for step in folder.steps()}
    return _chosen(f"Run '{run.info().id}'", by_step, folder.best_step, which, read)


def _from_mirror(mirror: Mirror, which: str, read: _Read) -> SavedModel:
    folders = mirror.finished()
    if not folders:
        raise UserError(f"{mirror.bucket.url} has no checkpoint. A run's are at MIRROR/PROJECT/ID.")

    def best_step() -> int | None:
        best = mirror.best(folders)
        return step_of(best) if best else None

    by_step: dict[int, Checkpoint] = {step_of(folder): mirror.at(folder) for folder in folders}
    return _chosen(mirror.bucket.url, by_step, best_step, which, read)


def _from_hugging_face(name: str, lasting_name: str) -> SavedModel:
    folder, origin = ModelFolder(name), Origin.read(name)
    config = Config(model=folder.config, batch=4, data=DataConfig(tokenizer=name))
    source = Source(config, load_tokenizer(name, origin).spec, name, origin)
    return SavedModel(source, None, lasting_name, folder.weights, folder.checksum)


def read_model(name: str, which: str = "latest", base_at: str | None = None) -> SavedModel:
    """`which` is a run's `latest` or `best` checkpoint, or a step. `base_at` is where an adapter's base is now."""
    read = partial(_from_checkpoint, base_at=base_at)
    if is_url(name):
        return _from_mirror(Mirror(name), which, partial(read, name=name))
    store, path = Store(), Path(name).expanduser()
    if (path / MANIFEST).exists():
        return read(Checkpoint(path), str(path.absolute()))
    # Only OWNER/NAME goes to the hub, so that a mistyped run id makes no network call.
    if store.matches(name) or RunFolder.is_run(path) or not (path.exists() or "/" in name):
        run = store.find(name)
        return _from_run(run, which, partial(read, name=str(run.path.absolute())))
    return _from_hugging_face(name, str(path.absolute()) if path.exists() else name)
