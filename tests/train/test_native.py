"""The CPU kernels against NumPy in float64 and the plain JAX model, for each width of vectors that this CPU runs."""

import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MICRO, need
from hypothesis import given, settings
from hypothesis import strategies as st
from meshes import Stepper, small_config

import stoker as api
from stoker.train import hardware
from stoker.train.config.schema import ModelConfig
from stoker.train.models import attention, layers
from stoker.train.models.compute import Compute
from stoker.train.models.cross_entropy import CrossEntropy
from stoker.train.native import library, ops
from stoker.train.parallel import transfer
from stoker.train.step import Programs

pytestmark = pytest.mark.usefixtures("kernels")
NATIVE = Compute(native=library.KERNELS)
SIZES = st.one_of(st.integers(1, 70), st.sampled_from([128, 257, 400, 801]))
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 2e-2)])


def giving(*weights):
    """In place of `make`."""
    left = list(weights)
    return lambda *_: left.pop(0)


def normal(*shape, dtype=jnp.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def assert_near(ours, expected, tolerance):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        a, b = np.float64(a), np.float64(b)
        assert a.shape == b.shape and np.abs(a - b).max() <= tolerance * max(np.abs(b).max(), 0.01)


def with_gradients(function, *arguments):
    def both(*arguments):
        result, pull = jax.vjp(lambda *own: function(*own).astype(jnp.float32), *arguments)
        return result, pull(normal(*result.shape, seed=1))

    return jax.jit(both)(*arguments)


@settings(max_examples=60)
@given(SIZES, SIZES, SIZES, st.sampled_from(["mk", "km"]), st.sampled_from(["kn", "nk"]), st.integers(0, 63))
def test_any_product_equals_numpys(m, n, k, left, right, switches):
    bf16, a_half, b_half, stacked, biased, added = (bool(switches >> bit & 1) for bit in range(6))
    sizes, stack = {"m": m, "n": n, "k": k, "s": 3}, "s" * stacked
    a, b = (  # values that bf16 holds, so that every precision gives the exact product
        normal(*(sizes[axis] for axis in stack + axes), dtype=jnp.bfloat16, seed=seed).astype(
            jnp.bfloat16 if half else jnp.float32
        )
        for seed, (axes, half) in enumerate(((left, a_half), (right, b_half)))
    )
    spec = f"{stack}{left},{stack}{right}->{stack}mn"
    expected = np.einsum(spec, np.float64(a), np.float64(b), optimize=True)
    bias, addend = normal(n) if biased else None, normal(*expected.shape) if added else None
    ours = jax.jit(lambda *own: ops.matmul(spec, *own[:2], bf16, jnp.float32, *own[2:]))(a, b, bias, addend)
    assert_near(ours, expected + (bias if biased else 0) + (addend if added else 0), 1e-5)


@DTYPES
@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 2), (2, 33, 6, 2, 5), (3, 64, 2, 2, 32), (1, 203, 4, 1, 72)])
def test_attention_equals_jaxs(shape, dtype, tolerance):
    batch, length, heads, key_heads, width = shape
    qkv = [
        normal(batch, length, own, width, dtype=dtype, seed=i) for i, own in enumerate((heads, key_heads, key_heads))
    ]
    for joined, causal in ((False, True), (True, True), (False, False)):
        reference = partial(jax.nn.dot_product_attention, scale=0.3, is_causal=causal)
        ours = with_gradients(partial(ops.attention, scale=0.3, joined=joined, causal=causal), *qkv)
        assert_near(ours, with_gradients(reference, *map(np.float32, qkv)), tolerance)


@DTYPES
def test_attention_within_packed_examples_equals_jaxs(dtype, tolerance):
    sizes = [(1, 37, 2, 97, 1, 33), (171,)]
    reach = np.minimum([np.concatenate([np.arange(size) for size in row]) for row in sizes], 70).astype(np.int32)
    qkv = [normal(2, 171, heads, 40, dtype=dtype, seed=i) for i, heads in enumerate((4, 2, 2))]
    visible = np.arange(171)[:, None] - np.arange(171) <= reach[:, None, :, None]
    reference = partial(jax.nn.dot_product_attention, scale=0.3, is_causal=True, mask=visible)
    expected = with_gradients(reference, *map(np.float32, qkv))
    assert_near(with_gradients(partial(ops.attention, scale=0.3, reach=reach), *qkv), expected, tolerance)


@DTYPES
@pytest.mark.parametrize("shape", [(1, 3), (700, 50), (2, 9, 4, 128)])
def test_norms_and_activations_equal_the_plain_ones(shape, dtype, tolerance):
    x, weight, bias = 3 * normal(*shape, dtype=dtype) + 1, normal(shape[-1], seed=1), normal(shape[-1], seed=2)
    x, native = x.astype(dtype), replace(NATIVE, precision="bf16" if dtype == jnp.bfloat16 else "fp32")
    rows = x.reshape(-1, shape[-1])

    def in_a_block(norm, x, compute):
        y, stream = layers.branch(norm, x, compute, min(2, shape[0]))
        return y.astype(jnp.float32) + 2 * stream

    for function, arguments in (
        (lambda compute, x, *own: in_a_block(layers.LayerNorm(giving(*own), 0), x, compute), (rows, weight, bias)),
        (lambda compute, x, own: layers.normed(layers.RMSNorm(giving(own), 0, 1e-3), x, compute), (x, weight)),
        (
            lambda compute, x, *own: in_a_block(layers.ShiftedNorm(giving(*own), 0, 1e-3), x, compute),
            (rows, weight, bias),
        ),
        (lambda compute, x: layers.gelu(x * 4, compute), (x,)),
        (lambda compute, gate, up: layers.swiglu(gate, up, compute), (x, normal(*shape, dtype=dtype, seed=3))),
    ):
        ours, expected = (with_gradients(partial(function, own), *arguments) for own in (native, Compute()))
        assert_near(ours, expected, tolerance)


@DTYPES
@pytest.mark.parametrize("width", [2, 32, 44])
def test_rotation_equals_the_plain_one(width, dtype, tolerance):
    by = attention.rotation(ModelConfig(block="llama", head_width=width), jnp.arange(9))
    x = normal(2, 9, 3, width, dtype=dtype)
    ours, expected = (with_gradients(partial(attention.rotated, by=by, compute=own), x) for own in (NATIVE, Compute()))
    assert_near(ours, expected, tolerance)


@pytest.mark.parametrize("compute", [Compute(), Compute("bf16", "gpu"), NATIVE], ids=["plain", "accelerator", "native"])
def test_of_equal_logits_only_the_first_is_right_and_padding_counts_for_nothing(compute):
    table = np.zeros((37, 2), np.float32)
    table[[20, 30], 0] = 2
    scores = CrossEntropy(37, compute).scores(np.float32([[1, 0]] * 4), table, np.int32([20, 30, 3, -1]))
    log_z = np.log(35 + 2 * np.exp(2))
    assert scores.right.tolist() == [1, 0, 0, 0]
    np.testing.assert_allclose(scores.nats, [log_z - 2, log_z - 2, log_z, 0], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_the_result(bad):
    x = normal(40, 48)
    x[7, 5] = bad
    head, heads = CrossEntropy(48, NATIVE), x.reshape(1, 40, 1, 48)
    for result in (
        ops.gelu(x),
        layers.normed(layers.RMSNorm(giving(x[0]), 0, 1e-5), x, NATIVE),
        ops.attention(heads, heads, heads, 1.0),
        ops.linear(x.astype(jnp.bfloat16), [(normal(48, 3), None)])[0],
        head.scores(x, np.eye(48, dtype="f"), np.zeros(40, "i")).nats,
    ):
        assert not np.isfinite(np.float32(result)).all()


def steppers(*settings, kernels=library.KERNELS):
    """With the kernels, and without."""
    config = small_config("optim.clip=0.5", "optim.warmup=0", "model.width=40", "model.vocab=77", *settings)
    ours, plain = Stepper(config), Stepper(config.model_copy(update={"precision": "fp32"}))
    ours.programs = Programs(ours.placement, replace(hardware.compute_for(config), native=kernels))
    plain.programs = Programs(plain.placement, Compute())
    return ours, plain


def some_gradients(stepper, seed, draw=normal):
    grads = jax.tree.map(lambda weight: draw(*weight.shape, seed=seed), stepper.state.model)
    return grads, dict.fromkeys(("loss", "accuracy"), np.float32(1))


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_fused_update_equals_optaxs_and_skips_a_bad_gradient(name):
    ours, plain = steppers(f"optim.name={name}", "model.block=llama", "model.kv_heads=1")
    for step in (1, 2, 3, 4):
        grads, scores = some_gradients(ours, step)
        if step == 3:
            grads.blocks[1].up.weight[3, 3] = np.nan
            before = ours.stored()
        readings = [stepper.update((grads, scores), step) for stepper in (ours, plain)]
        if step == 3:
            jax.tree.map(np.testing.assert_array_equal, ours.stored(), before)
        else:
            assert readings[0] == pytest.approx(readings[1], rel=1e-4)
    assert_near(ours.stored(), plain.stored(), 1e-4)
    assert f"stoker_{name}" in ours.programs.update_step.executable.as_text()


MUON_ALONE = ("optim.name=muon", "optim.lr=1", "optim.weight_decay=0", "optim.schedule=constant", "model.width=128")


@pytest.mark.parametrize(
    ("precision", "kernels_used", "tolerance"),
    [("fp32", library.KERNELS, 0.06), ("bf16", library.KERNELS, 0.25), ("bf16", frozenset(), 0.25)],
)
def test_muons_shortcut_and_bf16_are_stable_on_any_spectrum(precision, kernels_used, tolerance):
    ours, plain = steppers(*MUON_ALONE, "model.layers=1", f"precision={precision}", kernels=kernels_used)
    for spectrum in ("flat", "falling", "rank one", "one entry", "zero"):
        assert_muon_agrees(ours, plain, spectrum, precision, tolerance)


def assert_muon_agrees(ours, plain, spectrum, precision, tolerance):
    def draw(*shape, seed):
        if len(shape) < 2:
            return normal(*shape)
        u, _, v = np.linalg.svd(normal(*shape), full_matrices=False)
        if spectrum == "one entry":
            u, v = np.eye(*u.shape), np.eye(*v.shape)
        ranks = np.arange(len(v)) + 1.0
        values = {"flat": ranks**0, "falling": ranks**-1.5, "zero": 0 * ranks}.get(spectrum, ranks == 1)
        return np.float32(u * values @ v)

    for stepper in (ours, plain):
        stepper.state = transfer.new_state(stepper.placement, stepper.placement.task.drawn())
        before = stepper.stored()
        stepper.update(some_gradients(ours, 0, draw))
    for name in ("qkv", "attention_out", "down"):
        key = f"model.blocks.0.{name}.weight"
        found, exact = (
            (before[key] - one.stored()[key]) / (0.2 * max(before[key].shape) ** 0.5) for one in (ours, plain)
        )
        assert np.linalg.norm(found, 2) < 1.3
        gradient = draw(*found.shape, seed=0)  # what bf16 adds lies where the gradient has nothing
        assert np.vdot(found, gradient) == pytest.approx(np.vdot(exact, gradient), rel=tolerance)
        if precision == "fp32" or spectrum in ("flat", "falling"):
            assert np.linalg.norm(found - exact) <= tolerance * np.linalg.norm(exact)


@pytest.mark.parametrize("target", ["-march=x86-64", "-march=x86-64-v3"])
def test_the_kernels_of_older_cpus_pass_the_same_tests(target, tmp_path):
    if platform.machine() != "x86_64" or "avx2" not in library.cpu_flags():
        pytest.skip("needs an x86 CPU with AVX2")
    chosen = "numpys or jaxs or plain_one or equal_logits or fused_update"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, env=os.environ | {"STOKER_CXXFLAGS": target}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def losses(text_file, name, *more, prefix=(), **variables):
    settings = [*MICRO, "model.width=160", "model.context=96", "steps=4", "optim.name=muon", f"data.path={text_file}"]
    command = [*prefix, sys.executable, "-m", "stoker", "train", "tiny", *settings, *more, f"run.id={name}"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return api.open_run(name).history("train/loss")["value"].tolist(), done.stderr


def test_without_a_compiler_a_run_trains_alike_and_says_once_how_to_get_the_kernels(text_file):
    (with_them, quiet), (without, said) = losses(text_file, "a"), losses(text_file, "b", CXX="no-such-compiler")
    assert without != with_them and without == pytest.approx(with_them, rel=5e-3)
    assert "kernels" not in quiet and said.count("There is no C++ compiler (no-such-compiler). Install one") == 1
    assert losses(text_file, "c", "cpu_kernels=false")[0] == without


def test_a_run_is_bitwise_the_same_on_one_core_and_on_all(text_file):
    need(shutil.which("taskset") and len(os.sched_getaffinity(0)) > 1, "needs taskset and two cores")
    one_core = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    assert losses(text_file, "a", prefix=one_core)[0] == losses(text_file, "b")[0]


def test_a_damaged_library_is_built_again_and_a_failed_build_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "own"))
    monkeypatch.setenv("STOKER_CXXFLAGS", "-O0")
    monkeypatch.setattr(library.ctypes, "CDLL", lambda file: defaultdict(lambda: Path(file).stat().st_size))
    sizes = []
    monkeypatch.setattr(library.jax.ffi, "pycapsule", sizes.append)
    monkeypatch.setattr(library.jax.ffi, "register_ffi_target", lambda *_, **__: None)
    library.load.__wrapped__()
    os.truncate(next(tmp_path.glob("own/kernels/*/*.so")), 1000)
    library.load.__wrapped__()
    assert sizes[-1] == sizes[0] > 1000
    monkeypatch.setenv("STOKER_CXXFLAGS", "-no-such-flag")
    with pytest.raises(library.Unavailable, match=r"could not build them .*no-such-flag"):
        library.load.__wrapped__()
