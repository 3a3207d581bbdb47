"""What may change when a run goes on from a checkpoint, and what it is told of the changes."""

import jax

from stoker.common.errors import UserError
from stoker.train.checkpoints.checkpoint import Checkpoint
from stoker.train.checkpoints.folder import CheckpointFolder
from stoker.train.config.schema import SHAPE_KEYS, Config, flat_values
from stoker.train.data.mixture import continued
from stoker.train.models.weights import misfit
from stoker.train.optimizers import chain
from stoker.train.parallel.placement import Placement

_FIXED_FOR_A_RUN = (
    *("task", *SHAPE_KEYS, "model.context", "model.max_context", "lora.rank", "lora.alpha", "lora.targets"),
    *("optim.name", "optim.block_size", "batch", "seed"),
)
_RATE_JUMP = 1.5


def carried_on(before: Config, config: Config, step: int) -> Config:
    """With what the run decided when it began."""
    data = continued(before.data, config.data, step)
    if not config.fork_from:  # a branch has inherited it, unless it has other data
        data = data.model_copy(update={"version": before.data.version})
    lora = (
        config.lora.model_copy(update={"frozen": before.lora.frozen}) if config.lora.frozen == "auto" else config.lora
    )
    return config.with_model(version=before.model.version).model_copy(update={"data": data, "lora": lora})


def changes(before: Config, now: Config) -> str:
    old, new = flat_values(before), flat_values(now)
    old["mesh.data"] = old["mesh.data"] or 1
    keys = [key for key in new if old.get(key) != new[key] and key not in ("run.id", "fork_from")]
    return f" Changed: {', '.join(f'{key} {old.get(key)} -> {new[key]}' for key in keys)}." if keys else ""


def has_the_same_data(placement: Placement, checkpoint: Checkpoint) -> bool:
    manifest = checkpoint.manifest()
    return placement.task.data.fingerprint_at(manifest.step) == manifest.data_fingerprint


def require_the_same_run(before: Config, placement: Placement, checkpoint: Checkpoint, forking: bool) -> None:
    """A branch may have other data."""
    config, step, name = (
        placement.config,
        checkpoint.manifest().step,
        before.run.id if forking else placement.config.run.id,
    )
    old, new = flat_values(before), flat_values(config)
    cannot = f"Run '{config.run.id}' cannot {f'branch from {name}' if forking else 'resume'}"
    way_out = f"Restore that, or start another run.id with init_from={name}, which takes the weights alone."
    if bool(config.model.revive_after) != bool(before.model.revive_after):
        raise UserError(f"Run '{config.run.id}' cannot turn model.revive_after on or off as it resumes. {way_out}")
    differences = [f"{key}={old[key]} (now {new[key]})" for key in _FIXED_FOR_A_RUN if old[key] != new[key]]
    if differences:
        raise UserError(f"{cannot}: it was trained with {', '.join(differences)}. {way_out}")
    if not forking and not has_the_same_data(placement, checkpoint):
        files = ", ".join(path for part in before.data.parts.values() for path in part.path)
        raise UserError(
            f"{cannot} on other data: its files ({files}), how they are read, or its held-out share has changed. "
            + way_out
        )
    if forking and step >= config.steps:
        raise UserError(
            f"The branch begins at step {step:,} of {name}. Give it steps= beyond that, or use {name}@STEP."
        )
    if step > config.steps:
        raise UserError(f"Run '{config.run.id}' is at step {step:,}, past steps={config.steps}.")
    if config.own_code or config.optim.own or config.options.model_dump():  # whose shapes no fixed key tells
        wanted = {name: array.plain_shape for array in jax.tree.leaves(placement.state) for name in array.names}
        problem = misfit(wanted, checkpoint.shapes())
        if problem:
            raise UserError(f"{cannot} from a checkpoint of other code or options: {problem}.{changes(before, config)}")


def rate_jump(before: Config, config: Config, step: int, folder: CheckpointFolder) -> str | None:
    """A schedule spans all steps, so more steps raise a rate that has decayed."""
    if config.steps <= before.steps or not chain.follows_schedule(config.optim):
        return None
    old, new = chain.schedule(before.optim, before.steps), chain.schedule(config.optim, config.steps)
    rate, next_rate = float(old(step)), float(new(step + 1))
    if next_rate <= _RATE_JUMP * rate or rate >= float(old(step - 1)):
        return None
    undecayed = [one for one in folder.steps() if one < step and float(new(one)) <= _RATE_JUMP * float(old(one))]
    if undecayed:
        way = f"branch from before the decay, with fork_from={before.run.id}@{undecayed[0]} and a new run.id"
    else:
        way = "train with optim.schedule=wsd another time, and branch with fork_from from a checkpoint before the decay"
    return (
        f"The rate had decayed to {rate:.2g} at step {step:,}. With steps={config.steps} it rises to {next_rate:.2g}, "
        f"so the loss will jump before it falls again. "
        f"To go on gently, give optim.schedule=constant optim.lr={rate:.2g}. "
        f"For the loss of one longer run, {way}."
    )
