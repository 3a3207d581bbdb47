"""Records random play in a maze of Doom, with the action that follows each frame.

    pip install vizdoom
    python examples/record_doom.py doom/

ViZDoom brings the free levels and textures of Freedoom, and needs no screen.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import vizdoom
from PIL import Image

BUTTONS = [vizdoom.Button.TURN_LEFT, vizdoom.Button.TURN_RIGHT, vizdoom.Button.MOVE_FORWARD]
ACTIONS = {"wait": [0, 0, 0], "left": [1, 0, 0], "right": [0, 1, 0], "forward": [0, 0, 1]}
TICS = 4  # of the game's 35 a second, for each action


def start(seed):
    game = vizdoom.DoomGame()
    game.load_config(str(Path(vizdoom.scenarios_path, "my_way_home.cfg")))
    game.set_window_visible(False)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_available_buttons(BUTTONS)
    game.set_seed(seed)
    game.init()
    return game


def episode(game, rng, length):
    game.new_episode()  # in a random room, facing a random way
    frames, actions = [], []
    while len(frames) < length and not game.is_episode_finished():
        frames.append(np.asarray(Image.fromarray(game.get_state().screen_buffer).reduce(2)))
        actions.append(rng.integers(len(ACTIONS)))
        game.make_action(list(ACTIONS.values())[actions[-1]], TICS)
    return {"frames": np.stack(frames), "actions": np.array(actions)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--frames", type=int, default=40, help="of an episode")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder, rng = args.folder.absolute(), np.random.default_rng(args.seed)
    folder.mkdir(parents=True, exist_ok=True)
    # The game leaves files of its own in the current folder.
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.closing(start(args.seed)) as game,
    ):
        for number in range(args.episodes):
            np.savez(folder / f"episode-{number:04}.npz", **episode(game, rng, args.frames))
    legend = ", ".join(f"{number} {name}" for number, name in enumerate(ACTIONS))
    print(f"Wrote {args.episodes} episodes to {args.folder}. The actions are {legend}.")


if __name__ == "__main__":
    main()
