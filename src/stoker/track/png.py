"""PNG and animated PNG from arrays, so that logging an image needs no imaging library."""

import struct
import zlib
from typing import Any

_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def encode(frames: Any, fps: float | None = None) -> bytes:
    """From uint8 of [frames, height, width, channels]. With `fps` it is an animation."""
    count, height, width, channels = frames.shape
    if not frames.size or channels not in _COLOUR_TYPES:
        raise ValueError(f"an image cannot have the shape {frames.shape[1:]}")
    parts = [_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0))]
    parts += [_chunk(b"acTL", struct.pack(">II", count, 0))] if fps else []
    for index, frame in enumerate(frames):
        data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in frame), 3)
        if fps:
            timing = (max(0, 2 * index - 1), width, height, 0, 0, min(65535, round(1000 / fps)), 1000, 0, 0)
            parts.append(_chunk(b"fcTL", struct.pack(">IIIIIHHBB", *timing)))
        parts.append(_chunk(b"fdAT", struct.pack(">I", 2 * index) + data) if index else _chunk(b"IDAT", data))
    return b"".join([b"\x89PNG\r\n\x1a\n", *parts, _chunk(b"IEND", b"")])
