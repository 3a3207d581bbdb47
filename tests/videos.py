"""Small videos and TFRecord files, written by other code than Stoker's, and training on them."""

import struct
from fractions import Fraction

import av
import numpy as np

from stoker.doctor.report import diagnose
from stoker.record.loading import load_run
from stoker.record.store import Store
from stoker.train.checkpoints.folder import CheckpointFolder
from stoker.train.job.attempt import run_attempt
from stoker.train.job.prepare import prepare
from stoker.train.job.signals import StopRequest

VIDEO = [
    "task=video",
    "model.layers=1",
    "model.heads=2",
    "model.width=16",
    "model.context=3",
    "data.height=12",
    "data.width=16",
]


def moving(frames, height=12, width=16, seed=0):
    """Smooth colours that drift."""
    t, y, x, c = np.ogrid[:frames, :height, :width, :3]
    phases = np.random.default_rng(seed).uniform(0, 6, 3)[c]
    return np.uint8(127 + 100 * np.sin(phases + t / 3 + 2 * y / height + 3 * x / width * (c - 1)))


def sliding(episodes, frames):
    """A game, with its actions: four stripes of colour stay, slide right, or slide left."""
    rng = np.random.default_rng(0)
    colours = np.uint8([[220, 40, 40], [40, 200, 60], [40, 60, 220], [230, 230, 230], [30, 30, 30]])
    starts = colours[[rng.permutation(5)[:4] for _ in range(episodes)]].repeat(4, 1)[:, None].repeat(8, 1)
    actions = rng.integers(3, size=(episodes, frames))
    shifts = np.cumsum(np.pad(np.array([0, 4, -4])[actions[:, :-1]], ((0, 0), (1, 0))), 1)
    return np.uint8([[np.roll(start, by, 1) for by in own] for start, own in zip(starts, shifts, strict=True)]), actions


def train(*settings, preset="video-tokenizer"):
    result = run_attempt(prepare(preset, ["mesh.data=1", *settings], Store()), Store(), StopRequest())
    return result, diagnose(load_run(result.run))


def bits(result, step):
    return {name: array.tobytes() for name, array in CheckpointFolder(result.run.checkpoints).at(step).arrays().items()}


def write_video(path, frames, times=None, rate=10, codec="libx264", pixels="yuv444p", **stream_settings):
    """`times` are in thousandths of a second."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options={"qp": "0"} if codec == "libx264" else {})
        coder = stream.codec_context
        coder.height, coder.width, coder.pix_fmt, coder.time_base = *frames.shape[1:3], pixels, Fraction(1, 1000)
        if "rotation" in stream_settings:
            stream.set_display_rotation(stream_settings["rotation"])
        if "pixel_shape" in stream_settings:
            coder.sample_aspect_ratio = Fraction(stream_settings["pixel_shape"])
        for index, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), "rgb24")
            frame.pts, frame.time_base = (
                round(1000 * index / rate) if times is None else times[index],
                Fraction(1, 1000),
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _field(number, content):
    return _varint(number * 8 + 2) + _varint(len(content)) + content


def tfrecord(episodes, packed=True, without=()):
    records = b""
    for episode in episodes:
        sizes = dict(zip(("sequence_length", "height", "width", "channels"), episode.shape, strict=True))
        features = {"raw_video": _field(1, _field(1, episode.tobytes())), "reward": _field(2, _field(1, b"\0" * 4))}
        features |= {
            name: _field(3, _field(1, _varint(n)) if packed else b"\x08" + _varint(n)) for name, n in sizes.items()
        }
        entries = (
            _field(1, _field(1, name.encode()) + _field(2, own))
            for name, own in features.items()
            if name not in without
        )
        example = _field(1, b"".join(entries))
        records += (length := struct.pack("<Q", len(example))) + _crc32c(length) + example + _crc32c(example)
    return records
