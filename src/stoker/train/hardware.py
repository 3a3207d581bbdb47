"""What the device is good at: precision, attention kernel, peak speed and memory."""

import resource
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from stoker.train.config import Config, ModelConfig
from stoker.train.models import attention
from stoker.train.models.compute import Compute, Precision

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's kind counts.
_BF16_PEAKS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312,
    "L40S": 362, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6": 918,
}  # fmt: skip


def device() -> Any:
    return jax.local_devices()[0]


def _cpu_flags() -> set[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return set(next((line for line in lines if line.startswith("flags")), "").split())


def _can_use_amx(config: ModelConfig) -> bool:
    # The way to AMX is oneDNN, into which XLA folds a product's scale and mask wrongly. Only bf16 products are guarded.
    return jax.__version_info__ >= (0, 12) and "amx_bf16" in _cpu_flags() and not config.float32_attention


def compute_for(config: Config) -> Compute:
    platform, bf16 = device().platform, config.precision == "bf16"
    return Compute("bf16" if bf16 else "fp32", platform, amx=bf16 and platform == "cpu" and _can_use_amx(config.model))


def faster_precision(config: ModelConfig) -> Precision:
    """Decided by rule, not by a trial, so that the same command on the same machine gives the same losses."""
    if device().platform == "cpu":
        # Only AMD's CPUs have SSE4a. Intel's run AVX-512 bf16 no faster than float32.
        has_kernels = _can_use_amx(config) or (
            jax.__version_info__ >= (0, 12) and {"avx512_bf16", "sse4a"} <= _cpu_flags()
        )
        return "bf16" if has_kernels and config.width >= 128 else "fp32"
    capability = str(getattr(device(), "compute_capability", ""))  # NVIDIA cards before 8.0 have no bf16
    return "fp32" if capability.replace(".", "").isdigit() and float(capability) < 8 else "bf16"


def with_fused_attention(compute: Compute, config: ModelConfig, on_fallback: Callable[[str], None]) -> Compute:
    """Turns on the fused kernel if a trial of it compiles here."""
    kernel = attention.fused_kernel(config, compute)
    if kernel == "plain":
        return compute
    shape = jax.ShapeDtypeStruct((1, config.heads, config.context, config.head_size), jnp.bfloat16)
    trial = jax.grad(lambda q, k, v: attention.fused(kernel, q, k, v, 1.0).astype(jnp.float32).sum(), (0, 1, 2))
    try:
        jax.jit(trial).lower(shape, shape, shape).compile()
    except Exception as error:  # drivers and kernels refuse in many ways, and plain attention always works
        on_fallback(f"Fused attention ({kernel}) does not work here, so plain attention is used: {error!s:.300}")
        return compute
    return replace(compute, attention=kernel)


def compiler_options(compute: Compute) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if compute.platform == "gpu":  # a bitwise resume needs sums in a fixed order
        options["xla_gpu_deterministic_ops"] = True
    if compute.platform == "cpu" and "avx512f" in _cpu_flags():
        options["xla_cpu_prefer_vector_width"] = 512
    if compute.amx:  # XLA's usual library has no AMX kernels, and oneDNN has
        options["xla_cpu_use_onednn"] = True
        options["xla_cpu_experimental_onednn_fusion_type"] = "LIBRARY_FUSION_TYPE_DOT"
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return options


def peak_tflops(kind: str, precision: str) -> float | None:
    return next((peak for name, peak in _BF16_PEAKS.items() if name in kind), None) if precision == "bf16" else None


def memory_limit() -> int:
    return int((device().memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total)


def memory_readings() -> dict[str, float]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    readings = {"memory/host_peak_gb": peak / 1e9}
    if stats := device().memory_stats():
        readings |= {
            "memory/device_gb": stats["bytes_in_use"] / 1e9,
            "memory/device_peak_gb": stats["peak_bytes_in_use"] / 1e9,
        }
    return readings


def steps_ahead() -> int:
    """An accelerator gets its next step before it has finished this one. A CPU has no idle host to gain from."""
    return 0 if device().platform == "cpu" else 1
