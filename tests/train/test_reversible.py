"""The reversible mixer, and the reversible stream under a transformer's blocks."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import train_here
from meshes import Stepper, on_mesh, roughened
from scipy.signal import lfilter

from stoker.common.errors import UserError
from stoker.train.checkpoints.folder import CheckpointFolder
from stoker.train.config.loading import load_config
from stoker.train.job.init_from import with_shape_of
from stoker.train.models import reversible
from stoker.train.models.compute import Compute
from stoker.train.models.olmax import model as olmax
from stoker.train.models.weights import named
from stoker.train.parallel.placement import Placement
from stoker.train.step import Programs
from stoker.train.tasks.registry import task_for
from stoker.train.trained import load_model, read_for_export

SMALL = ("model.width=8", "model.context=11", "model.vocab=32", "precision=fp32", "optim.name=adamw")
MIXER = ("model.architecture=olmax", "options.mixer_size=3")
TRANSFORMER = ("model.architecture=reversible", "model.block=llama", "model.heads=2", "model.dropout=0.1")
TOKENS = np.random.default_rng(0).integers(32, size=(8, 12), dtype=np.int32)


def config_of(*settings):
    return load_config("tiny", [*SMALL, *settings])


def by_the_description(weights, tokens, strides):
    """One sequence's logits, in float64 and with none of the model's code."""

    def norm(x, name):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weights[
            f"{name}.weight"
        ] + weights[f"{name}.bias"]

    def between(x, name):
        x = norm(x, name)
        return np.maximum(x, 0.02 * x)

    def convolutions(x, name, kernels):
        for at, kernel in enumerate(kernels):
            x = between(x, f"{name}.norms.{at - 1}") if at else x
            taps = weights[f"{name}.convolutions.{at}.weight"].reshape(kernel, x.shape[1], -1)[::-1]
            x = np.stack(
                [sum(lfilter(own, 1, column) for own, column in zip(out, x.T, strict=True)) for out in taps.T], 1
            )
        return x

    def mixer(x, name, stride):
        to, of = np.ogrid[: len(x), : len(x)]
        meet = (to % stride == of % stride) & (to // (3 * stride) == of // (3 * stride)) & (of <= to)
        first, second = (
            meet * weights[f"{name}.{one}"][to // stride % 3, of // stride % 3] for one in ("first", "second")
        )
        return second @ between(first @ x, f"{name}.norm")

    a = b = np.float64(weights["tokens"][tokens])
    for layer, stride in enumerate(strides):
        parts = [partial(convolutions, kernels=own) for own in ((5, 5), (25, 49, 25), (5, 5))]
        for at, inner in enumerate([*parts, partial(mixer, stride=stride)]):
            name = f"blocks.{layer}.{at}"
            a, b = b, a + norm(inner(norm(b, f"{name}.before"), f"{name}.inner"), f"{name}.after")
    return norm(a + b, "norm") @ weights["head"].T


def test_the_mixer_is_the_one_described_and_no_token_sees_a_later_one():
    model = roughened(config_of(*MIXER, "model.layers=3"))
    rows = np.tile(TOKENS[0, :11], (12, 1))
    rows[np.arange(11), np.arange(11)] ^= 1  # each row but the last differs in one place
    *changed, logits = np.asarray(jax.jit(lambda model: model(rows, Compute()))(model))
    np.testing.assert_allclose(logits, by_the_description(named(model), rows[-1], (1, 3, 9)), atol=1e-4)
    for at, other in enumerate(changed):
        assert (other[:at] == logits[:at]).all() and (other[at:] != logits[at:]).any(1).all()


@pytest.mark.parametrize(
    "settings", [(*MIXER, "model.layers=1"), (*TRANSFORMER, "model.layers=3")], ids=["mixer", "gpt"]
)
def test_gradients_equal_plain_autodiffs(settings, monkeypatch):
    config = config_of(*settings, "model.z_loss=0.01")
    model, task = roughened(config), task_for(config)

    def gradients():
        return named(jax.jit(jax.grad(lambda model: task.loss(model, TOKENS, Compute(), jax.random.key(0))[0]))(model))

    ours = gradients()
    monkeypatch.setattr(olmax, "reversible", reversible.reversible.fun)
    monkeypatch.setattr(reversible, "reversible", reversible.reversible.fun)
    for name, plain in gradients().items():
        assert np.abs(plain).max() > 0, name
        np.testing.assert_allclose(ours[name], plain, atol=1e-4 * np.abs(plain).max(), err_msg=name)


@pytest.mark.parametrize("architecture", ["olmax", "reversible"])
def test_activations_do_not_grow_with_depth(architecture):
    def activations(layers):
        settings = [f"model.architecture={architecture}", f"model.layers={layers}", "model.vocab=256", "precision=fp32"]
        programs = Programs(Placement(on_mesh(load_config("tiny", settings)), jax.devices()), Compute())
        compiled = programs.gradient_step.jitted.lower(*programs.gradient_arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert activations(32) < 1.2 * activations(4)


@pytest.mark.parametrize("settings", [MIXER, TRANSFORMER[:-1]], ids=["mixer", "gpt"])
def test_data_and_fsdp_give_one_devices_gradients(settings):
    config = config_of(*settings, "model.layers=1", "batch=8", "micro_batch=1")
    model = roughened(config)
    one, many = (Stepper(on_mesh(config, mesh), model) for mesh in ("", "data=2 fsdp=2"))
    expected = one.plain(one.gradients(TOKENS))
    for name, gradient in many.plain(many.gradients(TOKENS)).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-4 * np.abs(expected[name]).max(), err_msg=name)
    largest = max(jax.tree.leaves(many.state.model.blocks), key=np.size)
    assert largest.addressable_data(0).size * 2 == largest.size


def test_the_mixer_learns_with_shampoo_resumes_bitwise_and_samples(text_file):
    shape = ("model.heads=4", "model.width=8", "model.layers=1", "model.context=16", "model.architecture=olmax")
    optimizer = (
        "optim.name=shampoo",
        "optim.block_size=8",
        "optim.lr=0.02",
        "optim.schedule=constant",
        "optim.warmup=2",
    )
    run = partial(train_here, text_file, *shape, *optimizer, "options.mixer_size=4")
    whole, report = run("steps=60")
    assert report.series["eval/loss"].values[-1] < 2.5
    run("steps=13", "run.id=r")
    ours, theirs = (
        CheckpointFolder(one.run.checkpoints).at(60).arrays() for one in (run("steps=60", "run.id=r")[0], whole)
    )
    assert {name: array.tobytes() for name, array in ours.items()} == {
        name: array.tobytes() for name, array in theirs.items()
    }
    assert load_model("r").sample("the", 20).startswith("the")
    with pytest.raises(UserError, match=r"mixer_size 4 -> 8"):
        run("steps=70", "run.id=r", "options.mixer_size=8")
    with pytest.raises(UserError, match="No Hugging Face format"):
        read_for_export("r", "latest", ())


@pytest.mark.parametrize("context", [3, 100])
def test_tuning_at_another_context_keeps_the_mixers_strides(context):
    source = config_of(*MIXER, "model.layers=4")
    tuned = with_shape_of(source, config_of(*MIXER, f"model.context={context}"), {}, {})
    assert [layer[3].inner.stride for layer in task_for(tuned).abstract().blocks] == [1, 3, 9, 1]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ((*MIXER, "model.dropout=0.1"), "model.dropout has no effect on model.architecture=olmax"),
        ((*MIXER, "mesh.tensor=2"), "olmax cannot use mesh.tensor"),
        ((*TRANSFORMER, "mesh.pipeline=2"), "reversible cannot use mesh.pipeline"),
    ],
)
def test_what_they_cannot_use_is_refused(settings, said, text_file):
    with pytest.raises(UserError, match=said):
        train_here(text_file, "model.heads=4", *settings)
