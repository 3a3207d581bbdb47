"""The video tokenizer, and the seam through which it and other tasks train."""

import math
import re
import sys
from functools import partial
from pathlib import Path

import av
import jax
import numpy as np
import pytest
from helpers import ROOT, refusal, run_peer, stoker, stoker_json
from meshes import Stepper, on_mesh, roughened
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from videos import VIDEO, bits, moving, train, write_video

from stoker.common.errors import UserError
from stoker.train.config.loading import load_config
from stoker.train.models.compute import Compute
from stoker.train.models.weights import named
from stoker.train.parallel.placement import Placement
from stoker.train.step import Programs
from stoker.train.tasks.registry import task_for
from stoker.train.tasks.video import quality
from stoker.train.tasks.video.augmentation import augmented
from stoker.train.tasks.video.coding import decode_tokens, encode_video
from stoker.train.tasks.video.quantizers import CosineQuantizer, ScalarQuantizer
from stoker.train.trained import load_model


def config_of(*settings):
    return load_config("video-tokenizer", [*VIDEO, "precision=fp32", *settings])


@pytest.fixture
def episodes():
    np.save("episodes.npy", [moving(8, seed=seed) for seed in range(5)])
    return [*VIDEO, "data.path=episodes.npy"]


@pytest.mark.parametrize(("width", "total"), [(64, 648_816), (128, 2_444_272), (256, 9_574_128), (384, 21_422_576)])
def test_the_parameter_counts(width, total):
    task = task_for(load_config("video-tokenizer", [f"model.width={width}", "model.revive_after=0"]))
    assert sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(task.abstract())) == total
    task = task_for(load_config("video-tokenizer", [f"model.width={width}"]))
    side = 72 * width**2 + 203 * width
    assert task.parameter_counts() == {"encoder": side + 128, "quantizer": 32_768, "decoder": side + 112}


def test_loss_tokens_and_gradients_are_those_of_the_model_in_pytorch():
    config, clips = config_of("data.height=16", "batch=2", "model.layers=2", "model.revive_after=0"), moving(6, 16, 16)
    stepper = Stepper(on_mesh(config), model := roughened(config))
    np.savez("weights.npz", **named(model))
    np.save("frames.npy", clips)
    shape = ("--layers=2", "--heads=2", "--width=16", "--frames=3", "--size=16")
    run_peer("../../benchmarks/torch_video.py", "frames.npy", "out.npz", "--weights=weights.npz", *shape)
    reference, (grads, scores) = np.load("out.npz"), stepper.gradients(clips.reshape(2, 3, 16, 16, 3))
    assert scores["loss"] == pytest.approx(reference["loss"], rel=1e-5)
    np.testing.assert_array_equal(2 * scores["counts"], np.bincount(reference["indices"].ravel(), minlength=1024))
    for name, gradient in stepper.plain((grads, scores)).items():
        np.testing.assert_allclose(gradient, reference[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("settings", [(), ("model.quantizer=fsq", "model.mlp_width=24", "model.recompute=true")])
def test_a_frames_tokens_never_depend_on_later_frames(settings):
    model, clip = roughened(config_of("model.layers=2", *settings)), np.float32(moving(5, 10, 13) / 255)[None]
    run = jax.jit(lambda model, clip: model(clip, Compute()))
    made, coded = run(model, clip)
    assert made.shape == clip.shape
    for at in range(5):
        changed = clip.copy()
        changed[:, at] = 1 - changed[:, at]
        again, other = run(model, changed)
        same = (coded.indices == other.indices).reshape(5, -1).all(1)
        assert same[:at].all() and not same[at] and (made[:, :at] == again[:, :at]).all()
        assert (made[:, at:] != again[:, at:]).any((0, 2, 3, 4)).all()  # while earlier frames do count


def test_the_cpus_kernels_give_xlas_gradients(kernels):
    config = config_of("model.mlp_width=24", "data.width=20", "batch=2")
    model, task, clips = roughened(config), task_for(config), moving(6, 12, 20).reshape(2, 3, 12, 20, 3)
    gradient = jax.jit(jax.grad(lambda *given: task.loss(*given, jax.random.key(0))[0]), static_argnums=2)
    native = task.with_kernels(Compute(), pytest.fail)
    assert "attention" in native.native
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-6), *(gradient(model, clips, own) for own in (native, Compute()))
    )


def test_no_attention_weights_are_kept_for_the_gradient():
    def temporary_bytes(layers):
        config = on_mesh(load_config("video-tokenizer", [f"model.layers={layers}", "batch=1", "precision=fp32"]))
        programs = Programs(Placement(config, jax.devices()), Compute())
        return (
            programs.gradient_step.jitted.lower(*programs.gradient_arguments)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporary_bytes(2) - temporary_bytes(1) < 2 * 4 * 8 * 8 * 256**2  # those of one block a side


def test_flat_frames_keep_their_brightness():
    np.save(
        "grey.npy", np.arange(0, 256, 5, dtype=np.uint8).reshape(-1, 1, 1, 1, 1) + np.zeros((3, 12, 16, 3), np.uint8)
    )
    settings = (
        "data.path=grey.npy",
        "data.val_fraction=0.3",
        "optim.name=muon",
        "optim.lr=5e-3",
        "batch=16",
        "steps=400",
    )
    assert train(*VIDEO, *settings)[1].series["eval/psnr"].values[-1] > 30


def test_augmenting_changes_each_clip_in_its_own_way_and_all_its_frames_alike():
    still = np.float32(moving(1) / 255).repeat(3, 0)[None].repeat(8, 0)
    changed = np.asarray(jax.jit(augmented, static_argnums=2)(still, jax.random.key(0), 4))
    assert (
        changed.shape == still.shape and (changed == changed[:, :1]).all() and 0 <= changed.min() < changed.max() <= 1
    )
    assert len(np.unique([still[0], *changed], axis=0)) == 9


@pytest.mark.parametrize("noise", [0.002, 0.05, 0.5])
def test_psnr_and_ssim_agree_with_scikit_image(noise):
    clips = np.stack([moving(3, 19, 26, seed) for seed in (0, 1)]) / 255
    made = (clips + np.random.default_rng(0).normal(0, noise, clips.shape)).clip(0, 1)
    psnr = [peak_signal_noise_ratio(*pair, data_range=1) for pair in zip(clips, made, strict=True)]
    pairs = (zip(*clip, strict=True) for clip in zip(clips, made, strict=True))
    ssim = [np.mean([structural_similarity(*pair, data_range=1, channel_axis=2) for pair in own]) for own in pairs]
    np.testing.assert_allclose(quality.psnr(np.float32(made), np.float32(clips)), psnr, atol=1e-3)
    np.testing.assert_allclose(quality.ssim(np.float32(made), np.float32(clips)), ssim, atol=1e-5)


def test_a_code_that_stays_idle_moves_next_to_a_busy_one():
    quantizer = first = CosineQuantizer(jax.numpy.eye(4), jax.numpy.zeros(4), revive_after=2)
    for counts in ([0, 5, 1, 0], [0, 5, 0, 0]):
        assert (quantizer.codebook == first.codebook).all()
        quantizer = quantizer.revived(jax.numpy.asarray(counts, float), jax.random.key(0))
    assert quantizer.codebook.argmax(1).tolist() == [1, 1, 2, 1] and quantizer.idle.tolist() == [0, 0, 1, 0]
    assert len(np.unique(quantizer.codebook, axis=0)) == 4


def test_every_scalar_code_is_reached_and_decodes_to_its_own_vector():
    quantizer = ScalarQuantizer((4, 3, 2))
    coded = quantizer(np.random.default_rng(0).normal(0, 1.5, (2000, 3)))
    assert set(coded.indices.tolist()) == set(range(24))
    np.testing.assert_allclose(quantizer.vectors(coded.indices), coded.vectors, atol=1e-6)


def test_data_fsdp_and_tensor_sharding_give_one_devices_gradients(capfd):
    config = config_of("batch=8", "micro_batch=1", "model.heads=4")
    batch, model, found = np.stack([moving(3, seed=seed) for seed in range(8)]), roughened(config), []
    for mesh in ("", "data=8", "fsdp=8", "tensor=4", "data=2 fsdp=2 tensor=2"):
        stepper = Stepper(on_mesh(config, mesh), model)
        halfway = stepper.gradients(batch)
        found.append((stepper.plain(halfway), stepper.update(halfway)))
        assert found[-1][1] == pytest.approx(found[0][1], rel=1e-5, abs=1e-5)
        jax.tree.map(lambda ours, one: np.testing.assert_allclose(ours, one, atol=1e-6), found[-1][0], found[0][0])
        qkv = stepper.state.model.decoder.blocks[0].time.qkv.weight
        assert qkv.addressable_data(0).size * stepper.config.mesh.replica_size == qkv.size
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("mesh.pipeline=2", "task=video cannot use mesh.pipeline, only mesh.data, mesh.fsdp, mesh.tensor"),
        ("mesh.cube=2", "cannot use mesh.cube"),
        ("data.tokenizer=bpe", "data.tokenizer has no effect on task=video"),
        ("task=language", "model.revive_after has no effect on task=language"),
        ("model.fsq_levels=4,4,4", "no effect on model.quantizer=vq"),
        ("task=audio", "should be language, video, actions, dynamics or MODULE:CLASS"),
        ("task=json:JSONDecoder", "is not a subclass of stoker.task.Task"),
    ],
)
def test_what_the_task_cannot_use_is_refused(setting, said, episodes):
    with pytest.raises(UserError, match=said):
        train(*episodes, setting)


def test_a_run_records_what_it_promises_and_resumes_bitwise(episodes):
    settings = (
        *episodes,
        "data.augment=true",
        "model.revive_after=2",
        "optim.name=muon",
        "optim.schedule=constant",
        "optim.warmup=2",
    )
    whole, report = train(*settings, "steps=60", "sample.every=25")
    assert (report.outcome, report.roles["train_loss"], report.roles["eval_loss"]) == (
        "finished",
        "train/loss",
        "eval/loss",
    )
    names = ("loss", "mse", "codebook_loss", "commitment_loss", "psnr", "ssim", "codebook_usage", "codebook_perplexity")
    own = {name: report.series[f"train/{name}"].values for name in names}
    assert {f"eval/{name}" for name in names} | {"perf/frames_per_s"} <= set(report.series)
    np.testing.assert_allclose(own["loss"], own["mse"] + own["codebook_loss"] + own["commitment_loss"] / 4, rtol=1e-5)
    assert own["psnr"][-1] > own["psnr"][0] + 3 and report.cause is None
    assert [(one.key, one.step) for one in report.history.attachments] == [
        ("reconstruction", at) for at in (25, 50, 60)
    ]
    picture = Image.open(whole.run.path / "media" / report.history.attachments[-1].file)
    assert (picture.n_frames, picture.width) == (3, 2 * 16 * 16)
    train(*settings, "steps=7", "run.id=r")
    assert bits(train(*settings, "steps=60", "run.id=r")[0], 60) == bits(whole, 60)
    again = load_model("r").evaluate()
    assert again["eval/psnr"] == pytest.approx(report.series["eval/psnr"].values[-1], abs=1e-4)


def test_overfitting_repeats_one_batch_for_any_task(episodes, text_file):
    text = ("model.layers=1", "model.width=16", "sample.tokens=0", f"data.path={text_file}")
    for preset, settings in (("video-tokenizer", episodes), ("tiny", text)):
        series = train(*settings, "overfit=true", "optim.lr=0", "steps=3", preset=preset)[1].series
        assert series["train/loss"].values.tolist() == pytest.approx([series["eval/loss"].values[0]] * 3, rel=1e-6)


def test_a_video_goes_to_tokens_and_back_to_a_playable_one(episodes):
    train(*episodes, "data.height=11", "steps=2", "run.id=r")
    write_video("in.mp4", frames := moving(7, 11, 16), rate=5)
    stoker("encode", "r", "in.mp4", "tokens.npz")
    stoker("decode", "r", "tokens.npz", "out.mp4")
    assert np.load("tokens.npz")["tokens"].shape == (7, 3, 4)
    with av.open("out.mp4") as played:
        assert (played.streams.video[0].codec_context.name, played.streams.video[0].average_rate) == ("h264", 5)
        shown = np.stack([frame.to_ndarray(format="gray") for frame in played.decode(video=0)])
    trained = load_model("r")
    np.save("in.npy", frames)
    encode_video(trained.model, trained.config, "in.npy", Path("exact.npz"))
    made, coded = trained.model(np.float32(frames[None, 3:6] / 255), Compute())
    np.testing.assert_array_equal(np.load("exact.npz")["tokens"][3:6].ravel(), coded.indices)
    brightness = 255 * np.asarray(made[0]) @ [0.299, 0.587, 0.114]
    assert shown.shape == (7, 12, 16) and np.corrcoef(shown[3:6, :11].ravel(), brightness.ravel())[0, 1] > 0.8

    assert "exists" in refusal("decode", "r", "tokens.npz", "in.mp4")
    assert "is a model for task=video" in refusal("sample", "r")
    for tokens, said in (
        (np.full((1, 3, 4), 1024), "the model has 1,024"),
        (np.zeros((2, 4), int), "of shape"),
        ([{}], "not a file"),
    ):
        np.save("bad.npy", tokens)
        with pytest.raises(UserError, match=said):
            decode_tokens(trained.model, trained.config, Path("bad.npy"), Path("bad.mp4"))
    assert decode_tokens(roughened(trained.config), trained.config, Path("tokens.npz"), Path("other.webm")) == (7, True)


@pytest.mark.parametrize("settings", [("optim.name=soap", "mesh.fsdp=4", "mesh.data=2"), ("optim.name=muon",)])
def test_the_manuals_own_task_trains_resumes_and_is_never_imported_unasked(settings, monkeypatch):
    Path("waves.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending/tasks.md").read_text())[1]
    )
    monkeypatch.delitem(sys.modules, "waves", raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    own = ("task=waves:Waves", "model.width=32", "batch=16", "run.id=r")
    train(*own, *settings, "steps=20", preset="tiny")
    report = train(*own, settings[0], "steps=200", preset="tiny")[1]
    assert report.series["eval/absolute_error"].values[-1] < 0.1 and len(report.series["train/loss"]) == 200
    with pytest.raises(UserError, match="add task=waves:Waves"):
        load_model("r")
    if len(settings) == 1:
        assert stoker_json("eval", "r", own[0])["eval/loss"] == pytest.approx(
            report.series["eval/loss"].values[-1], rel=1e-3
        )
