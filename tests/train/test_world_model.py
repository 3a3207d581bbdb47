"""Latent actions, the dynamics model and `stoker play`, on a game in which colours slide left or right."""

import shutil
from pathlib import Path

import av
import jax
import numpy as np
import pytest
from helpers import ROOT, refusal, stoker
from hypothesis import given
from hypothesis import strategies as st
from meshes import Stepper, on_mesh, roughened
from videos import bits, sliding, train, write_video

from stoker.common.errors import UserError
from stoker.record.store import RunInfo
from stoker.train.checkpoints.folder import CheckpointFolder
from stoker.train.config.loading import load_config
from stoker.train.models.compute import Compute
from stoker.train.tasks.actions.task import agreement
from stoker.train.tasks.dynamics import model as dynamics
from stoker.train.tasks.dynamics.play import parse_actions, play
from stoker.train.tasks.dynamics.world import Codec
from stoker.train.tasks.registry import task_for
from stoker.train.tasks.video.sources import one_source
from stoker.train.tasks.video.true_actions import actions_of
from stoker.train.trained import load_model

STORED = ROOT / "tests/stored/format-3-world"
GAME = ("data.height=8", "data.width=16", "precision=fp32", "optim.schedule=constant", "optim.warmup=2")
SHAPE = ("model.heads=2", "model.width=32", "model.mlp_width=32", "batch=8")
ACTIONS = (*GAME, *SHAPE, "model.layers=2", "model.patch=4")
WORLD = (*GAME, *SHAPE, "model.layers=2", "model.context=3", "options.rollouts=8", "options.rounds=2")
TRUE = (*WORLD, "data.path=game.npz", f"options.tokenizer={STORED}/tokenizer")


@pytest.fixture
def game():
    frames, actions = sliding(episodes=40, frames=12)
    np.savez("game.npz", frames=frames, actions=actions)
    return frames, actions


def opened(*settings):
    task = task_for(load_config("world-model", [*TRUE, *settings]))
    task.open(None)
    return task


def world_config(*settings):
    return load_config("world-model", [*WORLD, "model.context=5", "model.vocab=16", "options.actions=3", *settings])


def last(report, name):
    return report.series[f"eval/{name}"].values[-1]


def test_a_latent_action_and_a_predicted_frame_never_depend_on_later_frames():
    model = roughened(load_config("action-model", [*ACTIONS, "model.context=4"]))
    clips = np.float32(np.random.default_rng(0).uniform(size=(1, 4, 8, 16, 3))).repeat(5, 0)
    clips[np.arange(4), np.arange(4)] **= 2  # each clip but the last differs in one frame
    vectors = np.tile(np.eye(3, 32, dtype="f"), (5, 1))

    def halves(model):
        return model.encoder(clips, model.config, Compute()), model.decoder(
            clips[:, :-1], vectors, model.config, Compute()
        )

    actions, made = (np.reshape(one, (5, 3, -1)) for one in jax.jit(halves)(model))
    for at in range(4):
        assert (actions[at] != actions[4]).any(1).tolist() == [step + 1 >= at for step in range(3)]
        assert (made[at] != made[4]).any(1).tolist() == [step >= at for step in range(3)]


def test_a_frames_logits_never_depend_on_later_frames_or_actions():
    model = roughened(world_config())
    tokens, actions = np.tile(np.arange(40).reshape(5, 8) % 16, (10, 1, 1)), np.zeros((10, 4), int)
    tokens[np.arange(5), np.arange(5), 0] = dynamics.MASKED
    actions[np.arange(5, 9), np.arange(4)] = 1
    *changed, plain = np.asarray(jax.jit(lambda model: model.features(tokens, actions, Compute()))(model))
    for other, first in zip(changed, [0, 1, 2, 3, 4, 1, 2, 3, 4], strict=True):
        assert (other != plain).any((1, 2)).tolist() == [frame >= first for frame in range(5)]


def test_between_half_and_all_of_each_frame_is_masked_but_never_the_first():
    mask = np.asarray(dynamics.training_mask(jax.random.key(0), 500, 3, 64))
    shares = mask[:, 1:].mean(2)
    assert not mask[:, 0].any() and 0.5 <= shares.min() < 0.53 and shares.max() == 1
    np.testing.assert_allclose(mask[:, 1:].mean(0), 0.76, atol=0.07)


def test_each_round_keeps_the_surest_tokens():
    model, tokens, actions = (
        roughened(world_config()),
        np.arange(40, dtype=np.int32).reshape(5, 8) % 16,
        np.ones(4, int),
    )
    logits = jax.jit(
        lambda tokens: model.logits(model.features(tokens[None], actions[None], Compute())[0, 2], Compute())
    )
    expected = tokens.copy()
    expected[2] = dynamics.MASKED
    for left in (7, 4, 0):  # 8 times the cosines of 30, 60 and 90 degrees
        chances = np.asarray(jax.nn.softmax(logits(expected)))
        for place in sorted(np.flatnonzero(expected[2] < 0), key=lambda place: chances[place].max())[left:]:
            expected[2, place] = chances[place].argmax()
    found = dynamics.sample_frame(model, tokens, actions, 2, jax.random.key(0), 0.0, 3, Compute())
    np.testing.assert_array_equal(found, expected)


def test_agreement_reads_the_codes_as_the_training_clips_do():
    train = np.array([[0, 1], [0, 1], [0, 0], [2, 0]])
    held_out = np.array([[0, 1], [0, 0], [2, 0], [2, 0], [2, 1]])
    assert agreement(train, held_out) == {"eval/action_agreement": 0.6, "eval/action_chance": 0.6}
    assert agreement(train, held_out[:, ::-1] % 2)["eval/action_agreement"] == 0.4


def test_latent_actions_agree_with_true_ones_resume_bitwise_and_drive_a_world_model(game):
    settings = (*ACTIONS, "data.path=game.npz", "model.revive_after=5")
    whole, report = train(*settings, "steps=300", preset="action-model")
    assert last(report, "action_agreement") > last(report, "action_chance") + 0.2
    train(*settings, "steps=7", "run.id=r", preset="action-model")
    assert bits(train(*settings, "steps=300", "run.id=r", preset="action-model")[0], 300) == bits(whole, 300)

    np.save("unlabelled.npy", game[0])
    task = opened("data.path=unlabelled.npy", "options.action_model=r")
    model, (frames, tokens) = load_model("r").model, (own[np.arange(4)] for own in (task.frames, task.tokens))
    pairs = np.float32(np.stack([frames[:, :-1], frames[:, 1:]], 2) / 255).reshape(-1, 2, 8, 16, 3)
    np.testing.assert_array_equal(tokens[:, :-1, -1].ravel(), model.encode(pairs, Compute()).indices)


def test_a_world_model_learns_the_game_resumes_bitwise_and_plays(game, store, capfd):
    shutil.copytree(STORED / "tokenizer", "tokenizer")
    settings = (*TRUE, "options.tokenizer=tokenizer/")
    whole, report = train(*settings, "steps=300", preset="world-model")
    assert last(report, "delta_psnr") > 2 * last(report, "delta_psnr_stderr")
    assert last(report, "rollout_mse") < last(report, "repeat_mse") / 10
    assert [one.key for one in report.history.attachments] == ["rollout"]
    train(*settings, "steps=7", "run.id=r", preset="world-model")
    assert bits(train(*settings, "steps=300", "run.id=r", preset="world-model")[0], 300) == bits(whole, 300)
    assert capfd.readouterr().err.count("Tokenizing") == 2  # the training episodes and the held-out ones, once
    assert load_model("r").evaluate()["eval/delta_psnr"] == pytest.approx(last(report, "delta_psnr"), abs=1e-3)

    Path("tokenizer").rename("moved")
    assert "options.tokenizer: " in refusal("play", "r")
    np.save("start.npy", game[0][0, :1])
    stoker("play", "r", "options.tokenizer=moved/", "--clip", "start.npy", "--actions", "1x5,2,0,2x3", "-o", "out.mp4")
    with av.open("out.mp4") as played:
        shown = np.stack([frame.to_ndarray(format="rgb24") for frame in played.decode(video=0)])[:, 12::24, 12::24]
    truth = np.stack([np.roll(game[0][0, 0], 4 * shift, 1) for shift in (0, 1, 2, 3, 4, 5, 4, 4, 3, 2, 1)])
    assert shown.shape == truth.shape and np.abs(np.float32(shown) - truth).mean((1, 2, 3)).max() < 25


def test_tokens_and_actions_stay_beside_their_frames_in_long_episodes():
    frames, actions = sliding(episodes=3, frames=71)
    np.savez("game.npz", frames=frames, actions=actions[:, :-1])
    task = opened("data.val_fraction=0")
    clips, rows = task.frames.whole(), task.tokens.whole()
    assert len(clips) == 3 * 33
    for clip, row in zip(clips, rows, strict=True):
        np.testing.assert_array_equal(task.codec.tokens(clip), row[:, :-1])
        moved = [np.roll(frame, (0, 4, -4)[action], 1) for frame, action in zip(clip[:-1], row[:-1, -1], strict=True)]
        np.testing.assert_array_equal(moved, clip[1:])


@pytest.mark.parametrize("preset", ["action-model", "world-model"])
def test_data_fsdp_and_tensor_give_one_devices_gradients(preset):
    rng = np.random.default_rng(0)
    if preset == "action-model":
        config, batch = (
            load_config(preset, [*ACTIONS, "model.layers=1"]),
            rng.integers(256, size=(8, 2, 8, 16, 3), dtype=np.uint8),
        )
    else:
        config, batch = world_config("model.layers=1"), rng.integers(3, size=(8, 5, 9), dtype=np.int32)
    model = roughened(config)
    # Each replica draws masks of its own, so a mesh is held to one with as many.
    one, many = (Stepper(on_mesh(config, mesh), model) for mesh in ("data=2", "data=2 fsdp=2 tensor=2"))
    expected = one.plain(one.gradients(batch))
    for name, gradient in many.plain(many.gradients(batch)).items():
        np.testing.assert_allclose(gradient, expected[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("options.tokenizer=null", "needs a trained video tokenizer"),
        ("data.height=16", "does not match the clips. It was trained with data.height=8, so give that"),
        ("data.fps=5", "It was trained with data.fps=null"),
        ("model.vocab=99", "model.vocab=99 does not match options.tokenizer, which has 16"),
        (f"options.tokenizer={STORED}/world", "is a model for task=dynamics, and this needs one for task=video"),
        ("options.actions=2", "game.npz has the action 2, and actions go from 0 to 1"),
        ("model.codes=8", "model.codes has no effect on task=dynamics"),
        ("model.context=1", "model.context must be 2 or more"),
    ],
)
def test_what_does_not_fit_is_refused(setting, said, game):
    with pytest.raises(UserError, match=said):
        opened(setting)


@pytest.mark.parametrize(
    ("actions", "said"),
    [
        (np.zeros((2, 4), int), "has 4 actions for 6 frames"),
        (np.zeros((3, 6), int), r"has 2 episodes, and actions of shape \(3, 6\)"),
        (np.zeros((2, 6, 3), int), "one whole number for each frame"),
        (np.full((2, 6), 0.5), "not whole numbers"),
        (np.full((2, 6), np.nan), "not whole numbers"),
        (np.full((2, 6), -1), "has the action -1"),
        (np.full((2, 6), 2**40), "actions go from 0 to 4,095"),
        (np.full((2, 6), {}), "cannot be read"),
        (None, "game.npz has no actions"),
    ],
)
def test_bad_actions_get_one_message(actions, said):
    np.savez("game.npz", frames=sliding(2, 6)[0], **({} if actions is None else {"actions": actions}))
    with pytest.raises(UserError, match=said):
        opened()


@pytest.mark.parametrize("actions", [[0, 2, 1], [0, 2, 1, -1], [[0.0], [2.0], [1.0]], np.uint8([[0, 2, 1]])])
def test_actions_beside_a_video_are_read_as_people_save_them(actions):
    write_video("clip.mp4", sliding(1, 4)[0][0])
    np.save("clip.actions.npy", actions)
    assert actions_of(one_source(".", "data.path"), [4], 3)[0].tolist() == [0, 2, 1]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=1), st.sampled_from([",", " ", ", "]))
def test_actions_are_typed_with_repeats(runs, between):
    text = between.join(f"{action}x{times}" if times > 1 else str(action) for action, times in runs)
    assert parse_actions(text, 6).tolist() == [action for action, times in runs for _ in range(times)]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"actions": "0,3"}, "--actions has the action 3, and actions go from 0 to 2"),
        ({"actions": "left"}, "should be numbers"),
        ({"actions": "1x99999"}, "the limit is 10,000"),
        ({"actions": None}, "has no actions of its own"),
        ({"given": 9}, "has only 3 frames"),
        ({"overrides": ["steps=1"]}, "has no bearing"),
        (
            {"overrides": [f"options.tokenizer={ROOT}/tests/stored/format-1-video/checkpoint"]},
            "does not match the world model",
        ),
        ({"name": f"{STORED}/tokenizer"}, "this needs one for task=dynamics"),
    ],
)
def test_play_refuses_with_the_cause(changes, said):
    np.save("start.npy", sliding(1, 3)[0][0])
    usual = {
        "name": f"{STORED}/world",
        "overrides": [f"options.tokenizer={STORED}/tokenizer"],
        "given": 1,
        "actions": "1",
    }
    with pytest.raises(UserError, match=said):
        play(**usual | changes, checkpoint="latest", clip="start.npy", seed=0, output=Path("out.mp4"))
    assert not Path("out.mp4").exists()


def test_unusable_actions_do_not_stop_what_does_not_read_them():
    frames = sliding(4, 6)[0]
    np.savez("game.npz", frames=frames, actions=np.full((4, 6, 2), 0.5))
    task = task_for(load_config("action-model", [*ACTIONS, "data.path=game.npz"]))
    assert "not compared with true ones: game.npz has" in task.load_data().remarks[-1] and task.measure(None) == {}
    write_video("clip.mp4", frames[0], rate=20)
    np.save("clip.actions.npy", [99])
    play(
        f"{STORED}/world", "latest", [f"options.tokenizer={STORED}/tokenizer"], "clip.mp4", 1, "1x2", 0, Path("out.mp4")
    )
    with av.open("out.mp4") as played:
        assert (played.streams.video[0].frames, played.streams.video[0].average_rate) == (3, 20)


def test_episodes_of_two_frames_train_and_are_said_to_be_too_short_for_a_rollout():
    frames, actions = sliding(8, 2)
    np.savez("game.npz", frames=frames, actions=actions[:, :1])
    task = opened("model.context=2", "data.val_fraction=0")
    assert sorted(task.data.train.whole()[:, 0, -1]) == sorted(actions[:, 0])
    assert "No rollout" in task.data.remarks[-1] and task.preview(None) == {}


def test_a_tokenizer_that_trains_on_keeps_the_checkpoint_of_its_world_model(game, store):
    folder = CheckpointFolder(store.open_run(RunInfo("tokenizer")).checkpoints)
    (folder.path.parent / "attempt-1").mkdir()
    for step in (500, 600, 700):
        shutil.copytree(STORED / "tokenizer", folder.at(step).path)
    opened("options.tokenizer=tokenizer@600")
    folder.prune(keep=1, keep_best=False)
    assert folder.steps() == [700, 600]


def test_stored_models_give_the_tokens_actions_and_rollout_that_they_gave():
    trained, expected = load_model(f"{STORED}/world"), np.load(STORED / "expected.npz")
    task = task_for(load_config("world-model", [*TRUE, "model.context=5"]))
    world = task.world(trained.model, Codec.load(task.config, trained.config))
    frames, actions = expected["frames"], expected["actions"]
    np.testing.assert_array_equal(world.codec.tokens(frames), expected["tokens"])
    np.testing.assert_allclose(np.float32(list(world.rollout(frames[:1], actions, 0))), expected["rollout"], atol=1)
    latent = load_model(f"{STORED}/actions").model.encode(np.float32(frames[None, :2] / 255), Compute())
    np.testing.assert_allclose(latent.vectors, expected["latent"], atol=1e-5)
