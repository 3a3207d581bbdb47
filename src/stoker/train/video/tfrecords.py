"""Episodes in TFRecord files, without TensorFlow, and without holding an episode in memory.

A record is its length, a checksum, a `tf.train.Example` and a checksum. An Example's field 1 is its features, whose
field 1 is an entry: a name (1), and a feature (2) that holds a list (1 for bytes, 3 for integers) of values (1).
"""

import gzip
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from stoker.common.errors import missing_extra
from stoker.train.video.frames import MAX_PIXELS, UnusableError
from stoker.train.video.numpy_files import Episode, read_array

_SIZES = ("sequence_length", "height", "width", "channels")
_CHUNK_BYTES = 1 << 22
_MAX_FIELDS = 10_000  # of one message
Span = tuple[int, int]


def _crc() -> Any:
    try:
        import google_crc32c
    except ImportError as error:
        raise missing_extra("Reading TFRecord files", "video") from error
    return google_crc32c


def masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise UnusableError("has a record that is no Example")


def _fields(file: IO[bytes], span: Span) -> Iterator[tuple[int, Span]]:
    """Each field's number, and where its value lies."""
    at, end = span
    for _ in range(_MAX_FIELDS):
        if at >= end:
            return
        file.seek(at)
        number, kind = divmod(_varint(file), 8)
        size = _varint(file) if kind == 2 else {1: 8, 5: 4}.get(kind, 0)
        start = file.tell()
        if kind == 0:
            _varint(file)
        at = file.tell() + size
        if at > end or kind not in (0, 1, 2, 5):
            break
        yield number, (start, at)
    raise UnusableError("has a record that is no Example")


def _field(file: IO[bytes], span: Span | None, number: int) -> Span | None:
    return span and next((found for own, found in _fields(file, span) if own == number), None)


def _features(file: IO[bytes], record: Span) -> tuple[tuple[int, ...], Span]:
    found: dict[str, Span | None] = {}
    for _, entry in _fields(file, _field(file, record, 1) or (0, 0)):
        start, end = _field(file, entry, 1) or (0, 0)
        file.seek(start)
        if (name := file.read(min(end - start, 64)).decode(errors="replace")) in (*_SIZES, "raw_video"):
            found[name] = _field(file, _field(file, _field(file, entry, 2), 1 if name == "raw_video" else 3), 1)
    spans = [span for name in (*_SIZES, "raw_video") if (span := found.get(name))]
    if len(spans) < 5:
        raise UnusableError(f"has a record without {', '.join(n for n in (*_SIZES, 'raw_video') if not found.get(n))}")
    sizes = []
    for start, _ in spans[:4]:
        file.seek(start)
        sizes.append(_varint(file))
    return tuple(sizes), spans[4]


def _records(file: IO[bytes]) -> Iterator[Span]:
    crc, at = _crc(), 0
    while file.seek(at) == at and (head := file.read(12)):
        if len(head) < 12 or masked(crc.value(head[:8])) != head[8:]:
            raise UnusableError("is damaged, or is no TFRecord file")
        length, checksum = struct.unpack("<Q", head[:8])[0], 0
        left = length
        while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
            checksum, left = crc.extend(checksum, chunk), left - len(chunk)
        if left or file.read(4) != masked(checksum):
            raise UnusableError("is cut short" if left else "has a record that fails its checksum")
        yield at + 12, at + 12 + length
        at += 16 + length


def episodes(path: Path) -> Iterator[Episode]:
    """Each must be read to its end before the next."""
    with path.open("rb") as probe:
        zipped = probe.read(3) == b"\x1f\x8b\x08"
    opener: Any = gzip.open if zipped else open
    # Three readers, each of which goes mostly forward: a compressed file is slow to go back in.
    with opener(path, "rb") as checker, opener(path, "rb") as parser, opener(path, "rb") as reader:
        for record in _records(checker):
            (count, *each), (start, end) = _features(parser, record)
            height, width, channels = each
            if (
                not (0 < height * width <= MAX_PIXELS and 0 < channels <= 4)
                or count * height * width * channels != end - start
            ):
                raise UnusableError(f"has {end - start:,} bytes of video for a shape of {(count, *each)}")
            reader.seek(start)
            yield (read_array(reader, tuple(each), np.dtype(np.uint8)) for _ in range(count))
