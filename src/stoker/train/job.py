"""What is checked and loaded before a run begins, so that a mistake costs no compile and leaves no run behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from stoker.common.errors import UserError
from stoker.record.liveness import refuse_if_running
from stoker.record.store import RunFolder, RunInfo, Store, new_run_id
from stoker.train import hardware
from stoker.train.checkpoints import Arrays, Checkpoint, CheckpointFolder
from stoker.train.config import LLAMA_ONLY, Config, flat_values
from stoker.train.config_loading import build_config, config_values, parse_overrides
from stoker.train.data.dataset import Dataset, load_dataset
from stoker.train.data.tokenizer import tokenizer_from_spec
from stoker.train.hooks import Hook, load_hook
from stoker.train.models.gpt import GPT
from stoker.train.models.size import parameter_counts
from stoker.train.named_arrays import filled, named
from stoker.train.optim import state_bytes
from stoker.train.step import State, initial_state
from stoker.train.trained import load_trained

_SHAPE = tuple(
    f"model.{name}"
    for name in (
        "block",
        "layers",
        "heads",
        "width",
        "vocab",
        "scale_by_inverse_layer",
        "mlp_width",
        "tie_embeddings",
        *LLAMA_ONLY,
    )
)
_FIXED_FOR_A_RUN = (*_SHAPE, "model.context", "optim.name", "optim.block_size", "batch", "seed")


@dataclass
class Job:
    config: Config  # resolved: no `auto` and no open vocabulary
    info: RunInfo
    data: Dataset
    state: State
    hooks: dict[str, Hook]
    done_steps: int = 0
    remarks: list[tuple[str, str]] = field(default_factory=list)  # kinds and texts of notes for the record


def _changed(config: Config, changes: Mapping[str, Any]) -> Config:
    return build_config(flat_values(config) | dict(changes))


def _with_shape_of(source: Mapping[str, Any], config: Config, insisted: Mapping[str, Any]) -> Config:
    """Fine-tuning takes its shape and tokenizer from the source. The context may be shorter, or with
    rotary positions, longer.
    """
    ours = flat_values(config)
    taken = {key: source[key] for key in (*_SHAPE, "data.tokenizer")}
    taken["model.context"] = (
        config.model.context if source["model.block"] == "llama" else min(config.model.context, source["model.context"])
    )
    for key in (*_SHAPE, "model.context"):
        if key in insisted and ours[key] != taken[key]:
            raise UserError(f"{key}={ours[key]} does not fit init_from={config.init_from}, which has {taken[key]}.")
    return _changed(config, taken)


def _resolved(config: Config, data: Dataset) -> Config:
    vocab = config.model.vocab or data.tokenizer.size
    if vocab < data.tokenizer.size:
        raise UserError(f"model.vocab ({vocab:,}) is smaller than the tokenizer's {data.tokenizer.size:,} tokens.")
    precision = hardware.faster_precision(config.model) if config.precision == "auto" else config.precision
    config = _changed(config, {"model.vocab": vocab, "precision": precision})
    model, count = config.model, sum(parameter_counts(config.model).values())
    # A floor: one float32 stream for each block, and the logits.
    activations = 4 * config.sequences_at_once * model.context * (model.layers * model.width + vocab)
    weights_and_gradients = 8 * count
    if (needed := weights_and_gradients + state_bytes(config.optim, model) + activations) > (
        limit := hardware.memory_limit()
    ):
        raise UserError(
            f"{count:,} parameters and {config.sequences_at_once:,} sequences at once need over "
            f"{needed / 1e9:,.1f} GB, and this device has {limit / 1e9:,.1f} GB. Choose a smaller model or micro_batch."
        )
    return config


def _new_start(config: Config, insisted: Mapping[str, Any]) -> tuple[Config, Dataset, State]:
    if not config.init_from:
        data = load_dataset(config)
        config = _resolved(config, data)
        return config, data, initial_state(GPT.random(config.model, config.seed), config)
    source = load_trained(config.init_from)
    config = _with_shape_of(flat_values(source.config), config, insisted)
    data = load_dataset(config, source.tokenizer)
    config = _resolved(config, data)
    weights = named(source.model)
    if "positions" in weights:
        weights["positions"] = weights["positions"][: config.model.context]
    return config, data, initial_state(filled(GPT.abstract(config.model), weights), config)


def _resume(
    config: Config, insisted: Mapping[str, Any], checkpoint: Checkpoint, arrays: Arrays
) -> tuple[Config, Dataset, State]:
    manifest = checkpoint.manifest()
    before = flat_values(build_config(manifest.config))
    way_out = f"Restore that, or start another run.id with init_from={config.run.id}, which takes the weights alone."
    if config.init_from:
        config = _with_shape_of(before, config, insisted)
    tokenizer = tokenizer_from_spec(checkpoint.tokenizer_spec(), str(checkpoint.path))
    data = load_dataset(config, tokenizer if config.init_from else None)
    same_recipe = all(flat_values(config)[key] == before[key] for key in ("data.tokenizer", "data.bpe_vocab"))
    if same_recipe and data.tokenizer.spec != tokenizer.spec:  # retrained or updated since: the run keeps its own
        data = load_dataset(config, tokenizer)
    config = _resolved(config, data)
    now = flat_values(config)
    if differences := [f"{key}={before[key]} (now {now[key]})" for key in _FIXED_FOR_A_RUN if before[key] != now[key]]:
        raise UserError(f"Run '{config.run.id}' cannot resume: it was trained with {', '.join(differences)}. {way_out}")
    if data.fingerprint != manifest.data_fingerprint:
        raise UserError(
            f"Run '{config.run.id}' cannot resume on other data: its text ({', '.join(before['data.path'])}), "
            f"its tokenizer or its held-out share has changed. {way_out}"
        )
    if manifest.step > config.steps:
        raise UserError(f"Run '{config.run.id}' is at step {manifest.step:,}, past steps={config.steps}.")
    shapes = jax.eval_shape(lambda model: initial_state(model, config), GPT.abstract(config.model))
    return config, data, filled(shapes, arrays)


def _changes_since(before: Config, now: Config) -> str:
    old, new = flat_values(before), flat_values(now)
    changes = [f"{key} {old[key]} -> {new[key]}" for key in new if old[key] != new[key]]
    return f" Changed: {', '.join(changes)}." if changes else ""


def prepare(source: str, overrides: Sequence[str], store: Store) -> Job:
    config, insisted = build_config(config_values(source, overrides)), parse_overrides(overrides)
    config = _changed(config, {"run.id": config.run.id or new_run_id()})
    names = config.run
    info = RunInfo(str(names.id), names.project, names.group, names.name, list(names.tags))
    run: RunFolder = store.folder(info.project, info.id)
    refuse_if_running(run)
    hooks = {name: load_hook(name) for name in config.log.hooks}
    remarks: list[tuple[str, str]] = []
    found = CheckpointFolder(run.checkpoints).newest_sound(
        "", lambda text: remarks.append(("checkpoint-damaged", text))
    )
    if not found:
        config, data, state = _new_start(config, insisted)
        return Job(config, info, data, state, hooks)
    config, data, state = _resume(config, insisted, *found)
    manifest = found[0].manifest()
    changes = _changes_since(build_config(manifest.config), config)
    remarks.append(("resume", f"Resuming from the checkpoint of step {manifest.step}.{changes}"))
    return Job(config, info, data, state, hooks, manifest.step, remarks)
