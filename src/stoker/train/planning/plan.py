"""A config on so many devices of one kind: its own mesh, and the others that fit."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from stoker.common.errors import UserError, did_you_mean
from stoker.train import hardware
from stoker.train.config.schema import Config, MeshConfig
from stoker.train.data.tokenizer import vocab_size
from stoker.train.models.attention import fused_kernel
from stoker.train.models.compute import Compute
from stoker.train.models.size import parameter_counts
from stoker.train.parallel.meshes import fitting, resolved_mesh
from stoker.train.planning import compiling, gpus
from stoker.train.planning.memory import memory
from stoker.train.planning.shares import Shares
from stoker.train.planning.traffic import traffic

MAX_LAYERS, MAX_COMPILED_DEVICES = 1024, 512
_TOLERABLE_IDLING = 0.2
_USABLE = {"gpu": 0.75, "tpu": 0.9}  # JAX takes three quarters of a GPU's memory unless it is told otherwise
DEVICES = {  # the platform, and the maker's figure for the memory in GB
    "a100-40gb": ("gpu", 40), "a100": ("gpu", 80), "h100": ("gpu", 80), "h200": ("gpu", 141), "b200": ("gpu", 180),
    "l40s": ("gpu", 48), "v4": ("tpu", 32), "v5e": ("tpu", 16), "v5p": ("tpu", 95), "v6e": ("tpu", 32),
}  # fmt: skip


class Target(NamedTuple):
    name: str
    usable_bytes: int
    compute: Compute


def _target(config: Config, device: str | None, memory_gb: float | None) -> Target:
    if device is None:
        precision = hardware.faster_precision(config.model) if config.precision == "auto" else config.precision
        compute = hardware.compute_for(config.model_copy(update={"precision": precision}))
        name, usable = hardware.device().device_kind, hardware.memory_limit()
    elif device.lower() in DEVICES:
        name = device.lower()
        platform, gigabytes = DEVICES[name]
        compute = Compute("fp32" if config.precision == "fp32" else "bf16", platform)
        usable = round(gigabytes * 1e9 * _USABLE[platform])
    else:
        raise UserError(f"--device should be one of {', '.join(DEVICES)}.{did_you_mean(device.lower(), DEVICES)}")
    compute = replace(compute, attention=fused_kernel(config.model, compute))
    return Target(name, round(memory_gb * 1e9) if memory_gb else usable, compute)


def _layout(config: Config, mesh: MeshConfig, target: Target) -> dict[str, Any]:
    shares = Shares.of(config.model_copy(update={"mesh": mesh}), target.compute)
    held, sent, micro_batches = memory(shares), traffic(shares), shares.micro_batches
    return {
        "mesh": dict(mesh),
        "fits": held.total <= target.usable_bytes,
        "memory_bytes": {"total": held.total} | held._asdict(),
        "sent_bytes": {"total": sum(sent.values())} | sent,
        "micro_batch": micro_batches.size,
        "micro_batches": micro_batches.in_flight * micro_batches.rounds,
        "idle_share": micro_batches.idle_share,
    }


def _merit(layout: dict[str, Any]) -> tuple[bool, float, int]:
    """Those that fit by their traffic, with pipelines that idle much last. The rest by how nearly they fit."""
    if not layout["fits"]:
        return True, 0, layout["memory_bytes"]["total"]
    return False, max(_TOLERABLE_IDLING, layout["idle_share"]), layout["sent_bytes"]["total"]


def _devices_to_compile_for(count: int, absent: str | None) -> list[Any]:
    if absent:
        return gpus.absent_devices(absent, count)
    if count > jax.device_count():
        raise UserError(f"--compile needs {count:,} devices, real or virtual. Set JAX_PLATFORMS=cpu for virtual ones.")
    return list(jax.devices())


def plan(
    config: Config, devices: int | None, device: str | None, memory_gb: float | None, compile_it: bool
) -> dict[str, Any]:
    if config.task != "language":
        raise UserError(f"A plan is only for language models. `stoker params` counts task={config.task}.")
    if config.model.is_reversible:
        raise UserError("A plan does not know the memory of a reversible model. `stoker params` counts its weights.")
    if not config.model.built_in or config.optim.own:
        raise UserError("A plan knows the memory of built-in blocks and optimizers only. `stoker params` counts yours.")
    if config.lora.rank or config.model.window:
        raise UserError(
            "A plan does not know the memory of LoRA or of a sliding window. `stoker train` checks a floor."
        )
    if config.model.layers > MAX_LAYERS:
        raise UserError(f"A plan takes at most {MAX_LAYERS:,} layers.")
    asked = devices or (config.mesh.size if config.mesh != MeshConfig() else None)
    if compile_it and (asked or 1) > MAX_COMPILED_DEVICES:
        raise UserError(f"--compile is for up to {MAX_COMPILED_DEVICES} devices.")
    if compile_it and device:  # or the CUDA plug-in looks for a driver
        jax.config.update("jax_platforms", "cpu")
    elif compile_it and asked:
        jax.config.update("jax_num_cpu_devices", asked)
    model = config.model.model_copy(update={"vocab": config.model.vocab or vocab_size(config.data)})
    config, count = config.model_copy(update={"model": model}), asked or jax.device_count()
    target = _target(config, device, memory_gb)
    layouts = [_layout(config, mesh, target) for mesh in fitting(config, count)]
    layouts.sort(key=_merit)
    mesh = resolved_mesh(config, count, use_all=True)
    config = config.model_copy(update={"mesh": mesh})
    own = _layout(config, mesh, target)
    if compile_it:
        resolved = config.model_copy(update={"precision": target.compute.precision})
        chosen = _devices_to_compile_for(count, target.name if device else None)
        # cuDNN's attention does not compile without a driver.
        compute = replace(target.compute, attention="plain", deterministic=config.deterministic)
        own["compiled_memory_bytes"] = compiling.compiled_memory(resolved, chosen, compute)
        own["compiled_attention"], own["attention"] = compute.attention, target.compute.attention
    faults = {platform: compiling.lowering_fault(config, platform) for platform in compiling.PLATFORMS}
    return {
        "parameters": sum(parameter_counts(model).values()),
        "devices": count,
        "device": target.name,
        "usable_bytes": target.usable_bytes,
        "precision": target.compute.precision,
        **own,
        "lowers": {platform: fault is None for platform, fault in faults.items()},
        "lowering_errors": {platform: fault for platform, fault in faults.items() if fault},
        "layouts": layouts,
    }
