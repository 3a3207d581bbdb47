"""What is checked and loaded before a run begins, so that a mistake costs no compile and leaves no run behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax

from stoker.common.errors import UserError
from stoker.record.liveness import refuse_if_running
from stoker.record.store import RunFolder, RunInfo, Store, new_run_id
from stoker.train import hardware
from stoker.train.checkpoints import Checkpoint
from stoker.train.config import LLAMA_ONLY, Config, MeshConfig, flat_values
from stoker.train.config_loading import build_config, config_values, parse_overrides
from stoker.train.hooks import Hook, load_hook
from stoker.train.mirror import Mirror
from stoker.train.named_arrays import named
from stoker.train.optim import state_bytes
from stoker.train.parallel.meshes import Division, resolved_mesh
from stoker.train.parallel.placement import Placement, State
from stoker.train.parallel.team import Team
from stoker.train.parallel.transfer import Landing, new_state
from stoker.train.resuming import Origin, Shelves, sound_for_all
from stoker.train.tasks.base import Data, Earlier, Task
from stoker.train.tasks.choosing import task_for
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
        "patch",
        "quantizer",
        "codes",
        "code_width",
        "fsq_levels",
    )
)
_FIXED_FOR_A_RUN = ("task", *_SHAPE, "model.context", "optim.name", "optim.block_size", "batch", "seed")
_MAY_DIFFER_BY_HOST = ("data.path", "data.val_path", "init_from", "log.hooks")


@dataclass
class Job:
    config: Config  # resolved: no `auto`, and no open vocabulary or mesh
    info: RunInfo
    placement: Placement
    state: State
    hooks: dict[str, Hook]
    team: Team
    mirror: Mirror | None
    origin: Origin | None  # the checkpoint that it resumes from
    remarks: list[tuple[str, str]]  # kinds and texts of notes for the record

    @property
    def task(self) -> Task:
        return self.placement.task

    @property
    def done_steps(self) -> int:
        return self.origin.manifest.step if self.origin else 0


class _Start(NamedTuple):
    placement: Placement
    state: State


def _changed(config: Config, changes: Mapping[str, Any]) -> Config:
    return build_config(flat_values(config) | dict(changes))


def _with_shape_of(source: Mapping[str, Any], config: Config, insisted: Mapping[str, Any]) -> Config:
    """Fine-tuning takes its shape and tokenizer from the source. The context may be shorter, or with
    rotary positions, longer.
    """
    ours = flat_values(config)
    taken = {key: source[key] for key in (*_SHAPE, "data.tokenizer")}
    taken["model.context"] = (
        config.model.context
        if source["model.block"] == "llama" or config.task != "language"
        else min(config.model.context, source["model.context"])
    )
    for key in (*_SHAPE, "model.context"):
        if key in insisted and ours[key] != taken[key]:
            raise UserError(f"{key}={ours[key]} does not fit init_from={config.init_from}, which has {taken[key]}.")
    return _changed(config, taken)


def _mesh(config: Config) -> MeshConfig:
    return resolved_mesh(config, jax.device_count(), use_all=jax.process_count() > 1)


def _require_memory(task: Task) -> None:
    """A floor: the state, its gradient, and the activations that no compiler can do without."""
    config, count, mesh = task.config, sum(task.parameter_counts().values()), task.config.mesh
    at_once, optimizer = Division.of(config).at_once, state_bytes(task)
    activations = 4 * at_once * task.least_activations
    held = 8 * count // mesh.replica_size + optimizer // (
        mesh.replica_size if config.optim.name == "adamw" else mesh.size
    )
    if (needed := held + activations // (mesh.tensor * mesh.cube)) > (limit := hardware.memory_limit()):
        way = "; `stoker plan` shows the meshes that fit" if jax.device_count() > 1 else ""
        raise UserError(
            f"{count:,} parameters and {at_once:,} sequences at once need over {needed / 1e9:,.1f} GB, and this device "
            f"has {limit / 1e9:,.1f} GB. Choose a smaller model or micro_batch{way}."
        )


def _require_agreement(config: Config, data: Data, team: Team) -> None:
    own = {key: str(value) for key, value in flat_values(config).items() if key not in _MAY_DIFFER_BY_HOST}
    first, *others = team.gather(own | {"the training data": data.fingerprint})
    for rank, other in enumerate(others, 1):
        if key := next((key for key in first if first[key] != other.get(key)), None):
            raise UserError(
                f"The processes of one job must agree, and {key} is {first[key]} on rank 0 and {other.get(key)} on "
                f"rank {rank}. For separate runs, give each --processes 1."
            )


def _opened(config: Config, earlier: Earlier | None, team: Team) -> Task:
    """The task with its data, and a config in which nothing is left open."""
    with team.one_a_host_first():
        changes = (reader := task_for(config)).open(earlier)
    precision = hardware.faster_precision(config.model) if config.precision == "auto" else config.precision
    task = task_for(_changed(config, changes | {"precision": precision, "mesh.data": _mesh(config).data}))
    vars(task).update(vars(reader) | vars(task))  # whatever the task has kept from reading its data
    if not len(task.data.train):
        raise UserError(f"task={config.task} has no examples to train on.")
    _require_agreement(task.config, task.data, team)
    _require_memory(task)
    return task


def _new_start(config: Config, insisted: Mapping[str, Any], team: Team) -> _Start:
    with team.one_a_host_first():
        source = load_trained(config.init_from, on_device=False, task=config.task) if config.init_from else None
    if source:
        config = _with_shape_of(flat_values(source.config), config, insisted)
    task = _opened(
        config, Earlier(source.config, source.tokenizer.spec, str(config.init_from)) if source else None, team
    )
    placement = Placement(task.config, jax.devices(), task)
    return _Start(placement, new_state(placement, named(source.model).items() if source else task.drawn()))


def _resume(config: Config, insisted: Mapping[str, Any], team: Team, checkpoint: Checkpoint) -> _Start:
    manifest, spec = sound_for_all(team, lambda: (checkpoint.manifest(), checkpoint.tokenizer_spec()))
    before = flat_values(earlier := build_config(manifest.config))
    way_out = f"Restore that, or start another run.id with init_from={config.run.id}, which takes the weights alone."
    if config.init_from:
        config = _with_shape_of(before, config, insisted)
    task = _opened(config, Earlier(earlier, spec, str(checkpoint)), team)
    config, data = task.config, task.data
    if bool(config.model.revive_after) != bool(earlier.model.revive_after):
        raise UserError(f"Run '{config.run.id}' cannot turn model.revive_after on or off as it resumes. {way_out}")
    now = flat_values(config)
    if differences := [f"{key}={before[key]} (now {now[key]})" for key in _FIXED_FOR_A_RUN if before[key] != now[key]]:
        raise UserError(f"Run '{config.run.id}' cannot resume: it was trained with {', '.join(differences)}. {way_out}")
    if data.fingerprint != manifest.data_fingerprint:
        raise UserError(
            f"Run '{config.run.id}' cannot resume on other data: its files ({', '.join(before['data.path'])}), "
            f"how they are read, or its held-out share has changed. {way_out}"
        )
    if manifest.step > config.steps:
        raise UserError(f"Run '{config.run.id}' is at step {manifest.step:,}, past steps={config.steps}.")
    placement = Placement(config, jax.devices(), task)
    landing = Landing(placement.state)
    sound_for_all(team, lambda: checkpoint.fill(landing))
    return _Start(placement, landing.arrays())


def _changes_since(before: Config, now: Config) -> str:
    old, new = flat_values(before), flat_values(now)
    old["mesh.data"] = old["mesh.data"] or 1
    changes = [f"{key} {old[key]} -> {new[key]}" for key in new if old[key] != new[key]]
    return f" Changed: {', '.join(changes)}." if changes else ""


def prepare(source: str, overrides: Sequence[str], store: Store, team: Team | None = None) -> Job:
    team = team or Team()
    config, insisted = build_config(config_values(source, overrides)), parse_overrides(overrides)
    leaders_id = team.gather(config.run.id or new_run_id())[0]
    config = _changed(config, {"run.id": config.run.id or leaders_id})
    names = config.run
    info = RunInfo(str(names.id), names.project, names.group, names.name, list(names.tags))
    run: RunFolder = store.folder(info.project, info.id)
    refuse_if_running(run, team.hosts)
    if not config.init_from:  # which brings a shape of its own
        _mesh(config)
    hooks = {name: load_hook(name) for name in config.log.hooks}
    team.survey_disks(store.root)
    url = config.checkpoint.mirror
    mirror = Mirror(f"{url}/{run.path.relative_to(store.root).as_posix()}") if url else None
    remarks: list[tuple[str, str]] = []
    shelves = Shelves(run, mirror, team, lambda kind, text: remarks.append((kind, text)))
    origin, start = shelves.newest(partial(_resume, config, insisted, team)) or (
        None,
        _new_start(config, insisted, team),
    )
    remarks += [("data", text) for text in start.placement.task.data.remarks]
    if origin:
        where = f" at {origin.where}" if origin.from_bucket else ""
        changes = _changes_since(build_config(origin.manifest.config), start.placement.config)
        remarks.append(("resume", f"Resuming from the checkpoint of step {origin.manifest.step}{where}.{changes}"))
    return Job(start.placement.config, info, start.placement, start.state, hooks, team, mirror, origin, remarks)
