"""Episodes in .npy and .npz files, read a frame at a time. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stoker.train.tasks.video.frames import MAX_PIXELS, UnusableError

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 5  # which tells a frame's side from its channels
MAX_FORTRAN_BYTES = 1 << 30  # such an array has no frames in a row, so it is read whole
Episode = Iterator[NDArray[Any]]  # of [height, width, channels]


def header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read(stream)


def read_array(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], fortran: bool = False) -> NDArray[Any]:
    if len(content := stream.read(size := math.prod(shape) * dtype.itemsize)) < size:
        raise UnusableError("is cut short")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")


def small_array(stream: IO[bytes], most_bytes: int) -> NDArray[Any]:
    shape, fortran, dtype = header(stream)
    if dtype.kind not in "biuf" or math.prod(shape) * dtype.itemsize > most_bytes:
        raise UnusableError(f"should hold numbers, of at most {most_bytes >> 30} GiB")
    return read_array(stream, shape, dtype, fortran)


def _frame_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The last axes of an array of frames, or of episodes of frames."""
    if len(shape) in (4, 5) and shape[-1] in _CHANNELS and min(shape[-3:-1]) >= _LEAST_SIDE:
        return shape[-3:]
    if len(shape) in (3, 4, 5) and min(shape[-2:]) >= _LEAST_SIDE:
        return shape[-3:] if len(shape) > 3 and shape[-3] in _CHANNELS else shape[-2:] if len(shape) < 5 else None
    return None


def _channels_last(frame: NDArray[Any]) -> NDArray[Any]:
    return frame[..., None] if frame.ndim == 2 else frame if frame.shape[2] in _CHANNELS else np.moveaxis(frame, 0, 2)


def _episodes_in(stream: IO[bytes], others: list[str]) -> Iterator[Episode]:
    shape, fortran, dtype = header(stream)
    if dtype.kind not in "biuf" or not (each := _frame_shape(shape)) or math.prod(each) > 4 * MAX_PIXELS:
        others.append(f"{dtype} of shape {shape}")
        return
    *episodes, count = shape[: -len(each)]
    if fortran:
        if math.prod(shape) * dtype.itemsize > MAX_FORTRAN_BYTES:
            raise UnusableError("is a large array in Fortran's order. Save np.ascontiguousarray of it")
        whole = read_array(stream, shape, dtype, fortran=True).reshape(-1, count, *each)
        yield from (map(_channels_last, episode) for episode in whole)
        return
    for _ in range(math.prod(episodes) if count else 0):
        yield (_channels_last(read_array(stream, each, dtype)) for _ in range(count))


def episodes(path: Path) -> Iterator[Episode]:
    """Each must be read to its end before the next. Arrays that are not frames, such as actions, are passed over."""
    others: list[str] = []
    found = 0
    with path.open("rb") as file:
        if zipfile.is_zipfile(file) and path.suffix.lower() != ".npy":
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                for name in names:
                    with archive.open(name) as stream:
                        yield from _episodes_in(stream, others)
                found = len(names)
        else:
            file.seek(0)
            yield from _episodes_in(file, others)
            found = 1
    if len(others) == found:
        raise UnusableError(
            f"holds no frames of [time, height, width, channels], but {', '.join(others[:3]) or 'nothing'}"
        )


FAULTS = (ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError)
