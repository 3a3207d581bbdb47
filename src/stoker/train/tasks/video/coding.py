"""A video to a file of tokens, and back to a video. Both go a clip at a time."""

import itertools
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.record.files import partial_file, require_known_format
from stoker.train.config.schema import Config
from stoker.train.models.compute import Compute
from stoker.train.models.weights import named
from stoker.train.tasks.video import numpy_files, quality
from stoker.train.tasks.video.frames import Size, UnusableError
from stoker.train.tasks.video.model import VideoTokenizer, grid_of
from stoker.train.tasks.video.showing import require_a_video_name, write_video
from stoker.train.tasks.video.sources import RATE_OF_ARRAYS, numbered_frames, one_source, rate_of

TOKENS_FORMAT = 1
MAX_TOKEN_BYTES = 2 << 30


@jax.jit
def _encoded(model: VideoTokenizer, clip: jax.Array) -> jax.Array:
    return model.encode(quality.as_unit(clip[None]), Compute()).indices


@partial(jax.jit, static_argnums=2)
def _decoded(model: VideoTokenizer, tokens: jax.Array, size: Size) -> jax.Array:
    return quality.as_bytes(model.decode(model.quantizer.vectors(tokens.reshape(-1)), len(tokens), *size, Compute())[0])


def _signature(model: VideoTokenizer) -> int:
    return zlib.crc32(b"".join(np.asarray(array).tobytes() for array in named(model).values()))


def filled_up(part: NDArray[Any], length: int) -> NDArray[Any]:
    """One compiled shape serves all clips. No frame depends on a later one, so the filling changes nothing."""
    return np.concatenate([part, np.zeros((length - len(part), *part.shape[1:]), part.dtype)])


def tokens_of(model: VideoTokenizer, pictures: NDArray[np.uint8], length: int) -> NDArray[np.int32]:
    """[frames, rows, columns], from clips of `length` frames in turn."""
    clips = (filled_up(pictures[at : at + length], length) for at in range(0, len(pictures), length))
    tokens = np.concatenate([_encoded(model, clip) for clip in clips])
    return tokens.reshape(-1, *grid_of(pictures.shape[1], pictures.shape[2], model.config.patch))[: len(pictures)]


def frames_of(model: VideoTokenizer, tokens: NDArray[Any], length: int, size: Size) -> NDArray[np.uint8]:
    """The way back."""
    clips = (filled_up(tokens[at : at + length].astype(np.int32), length) for at in range(0, len(tokens), length))
    return np.concatenate([_decoded(model, clip, size) for clip in clips])[: len(tokens)]


def encode_video(model: VideoTokenizer, config: Config, video: str, output: Path) -> tuple[int, ...]:
    """Gives the tokens' shape."""
    size, length, source = Size(config.data.height, config.data.width), config.model.context, one_source(video, "VIDEO")
    grid, dtype, parts = grid_of(*size, config.model.patch), np.min_scalar_type(config.model.code_count - 1), []
    try:
        fps = config.data.fps or rate_of(source)
        numbered = numbered_frames(source, size, config.data.fps)
        while clip := list(itertools.islice(numbered, length)):
            if clip[-1][0]:
                raise UnusableError("holds several episodes")
            parts.append(tokens_of(model, np.stack([frame for _, frame in clip]), length).astype(dtype))
        if not parts:
            raise UnusableError("has no frames")
    except UnusableError as error:
        raise UserError(f"{video} {error}.") from error
    with partial_file(output.absolute().parent) as draft:
        with draft.open("wb") as file:
            np.savez_compressed(
                file, format=TOKENS_FORMAT, tokens=np.concatenate(parts), fps=fps, model=_signature(model)
            )
        draft.replace(output)
    return sum(map(len, parts)), *grid


def _read_tokens(path: Path) -> dict[str, NDArray[Any]]:
    read = partial(numpy_files.small_array, most_bytes=MAX_TOKEN_BYTES)
    try:
        with path.open("rb") as file:
            if file.peek(6).startswith(b"\x93NUMPY"):
                return {"tokens": read(file)}
            with zipfile.ZipFile(file) as archive:
                names = (name for name in ("format", "tokens", "fps", "model") if f"{name}.npy" in archive.namelist())
                return {name: read(archive.open(f"{name}.npy")) for name in names}
    except (UnusableError, *numpy_files.FAULTS) as error:
        raise UserError(f"{path} is not a file of tokens: {error!s:.100}.") from error


def decode_tokens(model: VideoTokenizer, config: Config, path: Path, output: Path) -> tuple[int, bool]:
    """Gives the number of frames, and whether other weights than these made the tokens."""
    require_a_video_name(output)
    found, size, length = _read_tokens(path), Size(config.data.height, config.data.width), config.model.context
    facts = {name: array.item() for name, array in found.items() if name != "tokens" and array.size == 1}
    require_known_format(facts.get("format"), TOKENS_FORMAT, path)
    tokens, grid = found.get("tokens", np.empty(0)), grid_of(*size, config.model.patch)
    if tokens.shape[1:] != grid or not tokens.size or tokens.dtype.kind == "f":
        raise UserError(
            f"{path} should have whole `tokens` of shape (frames, {grid[0]}, {grid[1]}), not {tokens.shape}."
        )
    if tokens.min() < 0 or tokens.max() >= config.model.code_count:
        raise UserError(
            f"{path} has tokens from {tokens.min()} to {tokens.max()}, and the model has {config.model.code_count:,}."
        )
    clips = (tokens[at : at + length] for at in range(0, len(tokens), length))
    pictures = (frame for clip in clips for frame in frames_of(model, clip, length, size))
    fps = facts.get("fps", 0)
    write_video(pictures, size, fps if 0.01 <= fps <= 1000 else config.data.fps or RATE_OF_ARRAYS, output)
    return len(tokens), facts.get("model") not in (None, _signature(model))
