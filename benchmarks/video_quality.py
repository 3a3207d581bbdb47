"""A trained tokenizer's held-out PSNR, beside that of a k-means codebook of patches with as many codes.

    python benchmarks/video_quality.py cut episodes.npy VIDEO...    # to have episodes to hold out
    python benchmarks/video_quality.py compare RUN --picture sheet.png

Both sides learn from the run's training clips, and are scored on the same held-out ones. If the run augments its
clips, k-means is tried with that too.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from scipy.cluster.vq import vq

from stoker.train.tasks.registry import task_for
from stoker.train.tasks.video import quality
from stoker.train.tasks.video.augmentation import augmented
from stoker.train.tasks.video.coding import frames_of, tokens_of
from stoker.train.tasks.video.frames import Size, from_video
from stoker.train.tasks.video.model import clips_of, patches_of
from stoker.train.trained import load_model

EPISODE = 24
PATCHES, ITERATIONS = 500_000, 40  # of k-means
SHOWN = 8


def cut(args):
    videos = [np.stack(list(from_video(video, Size(64, 64), None))) for video in args.videos]
    episodes = [video[at : at + EPISODE] for video in videos for at in range(0, len(video) - EPISODE + 1, EPISODE)]
    np.save(args.output, episodes)


def k_means(points, count):
    """From k-means++ on a sample. Starts drawn evenly would waste codes on patches that repeat."""
    rng = np.random.default_rng(0)
    sample = points[rng.choice(len(points), 50 * count)]
    codebook, errors = np.empty((count, points.shape[1]), np.float32), np.full(len(sample), 1e6)
    for code in range(count):
        codebook[code] = sample[rng.choice(len(sample), p=errors / errors.sum())]
        errors = np.minimum(errors, np.square(sample - codebook[code]).sum(1))
    for _ in range(ITERATIONS):
        nearest = np.concatenate([vq(part, codebook)[0] for part in np.array_split(points, 100)])
        sizes = np.bincount(nearest, minlength=count)
        sums = np.stack([np.bincount(nearest, column, count) for column in points.T], 1)
        codebook[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return codebook


def by_k_means(train, held_out, config):
    patches, wanted = (np.asarray(patches_of(clips, config.patch)) for clips in (train, held_out))
    codebook = k_means(patches.reshape(-1, patches.shape[-1]), config.code_count)
    nearest = codebook[vq(wanted.reshape(-1, wanted.shape[-1]), codebook)[0]].reshape(wanted.shape)
    return np.asarray(clips_of(nearest, config.patch, *held_out.shape[2:4]))


def compare(args):
    trained = load_model(args.run)
    model, config, task = trained.model, trained.config.model, task_for(trained.config)
    data, count = task.load_data(), PATCHES // task.work["tokens"]
    train = quality.as_unit(data.train[np.arange(count) * len(data.train) // count])
    clips = data.held_out.whole()
    held_out, size = quality.as_unit(clips), Size(*clips.shape[2:4])
    made = {"k-means": by_k_means(train, held_out, config)}
    if trained.config.data.augment:
        made["k-means, augmented"] = by_k_means(augmented(train, jax.random.key(0), config.patch), held_out, config)
    tokens = (tokens_of(model, clip, config.context) for clip in clips)
    made["Stoker"] = quality.as_unit(np.stack([frames_of(model, own, config.context, size) for own in tokens]))
    print(f"| On {len(clips)} clips | Mean PSNR | PSNR of the mean error | SSIM |\n|---|---|---|---|")
    for name, own in made.items():
        psnr, pooled, ssim = (
            quality.psnr(own, held_out),
            quality.psnr(own[None], held_out[None]),
            quality.ssim(own, held_out),
        )
        print(f"| {name} | {psnr.mean():.2f} | {pooled[0]:.2f} | {ssim.mean():.3f} |")
    if args.picture:
        chosen = np.linspace(0, len(clips) - 1, SHOWN).astype(int)
        sheet = np.concatenate([np.concatenate(own[chosen, -1], 1) for own in (held_out, *made.values())])
        Image.fromarray(np.uint8(sheet * 255).repeat(4, 0).repeat(4, 1)).save(args.picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    cutting, comparing = commands.add_parser("cut"), commands.add_parser("compare")
    cutting.add_argument("output", type=Path)
    cutting.add_argument("videos", nargs="+", type=Path)
    cutting.set_defaults(command=cut)
    comparing.add_argument("run")
    comparing.add_argument("--picture", type=Path, help="a row of originals, and one for each contender")
    comparing.set_defaults(command=compare)
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
