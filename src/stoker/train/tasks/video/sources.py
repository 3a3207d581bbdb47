"""Which files are episodes, and the frames of each."""

import re
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from stoker.common.errors import UserError
from stoker.train.data.sources import DataFile, find_files
from stoker.train.tasks.video import frames, numpy_files, tfrecords
from stoker.train.tasks.video.frames import Frame, Size, UnusableError

ACTIONS_SUFFIX = ".actions.npy"  # of the file beside a video that has its actions
RATE_OF_ARRAYS = 10.0  # which have none of their own
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_MEDIA = re.compile(  # files of sound too, so that each is named as skipped
    r"\.(mp4|m4[va]|mov|mkv|webm|avi|flv|mpe?g|m?ts|m2ts|og[vg]|wmv|gif|h26[45]|hevc|ivf|mxf|y4m|3gp|mp3|wav|flac|aac)"
)


class Source(NamedTuple):
    kind: Literal["video", "frames", "numpy", "tfrecord"]
    name: str
    files: tuple[Path, ...]


def _in_counting_order(path: Path) -> list[tuple[int, str]]:
    """frame2 comes before frame10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (0, part)
        for part in re.split(r"(\d+)", path.name)
    ]


def sources_of(files: Sequence[DataFile]) -> list[Source]:
    """A folder's images are one episode. In a folder, files of other kinds, such as captions, are passed over."""
    sources, images = [], defaultdict(list)
    for file in files:
        suffix, alone = file.path.suffix.lower(), (file.shown, (file.path,))
        if file.path.name.endswith(ACTIONS_SUFFIX):
            continue
        if suffix in _IMAGES:
            images[file.shown.rpartition("/")[0]].append(file.path)
        elif suffix in (".npy", ".npz"):
            sources.append(Source("numpy", *alone))
        elif re.search(r"\.tfrec(ords?)?\b", file.path.name.lower()):
            sources.append(Source("tfrecord", *alone))
        elif _MEDIA.fullmatch(suffix) or not file.from_folder:
            sources.append(Source("video", *alone))
    return sources + [
        Source("frames", name or ".", tuple(sorted(own, key=_in_counting_order))) for name, own in images.items()
    ]


def one_source(name: str, key: str) -> Source:
    sources = sources_of(find_files([name], key))
    if len(sources) != 1:
        raise UserError(f"{name} holds {len(sources):,} videos. Name one.")
    return sources[0]


def rate_of(source: Source) -> float:
    return frames.frame_rate(source.files[0]) if source.kind == "video" else RATE_OF_ARRAYS


def _of_images(files: Iterable[Path], size: Size) -> Iterator[Frame]:
    for file in files:
        try:
            yield frames.from_image(file, size)
        except UnusableError as error:
            raise UnusableError(f"has a frame, {file.name}, that {error}") from error


def numbered_frames(source: Source, size: Size, fps: float | None) -> Iterator[tuple[int, Frame]]:
    """Each with the number of its episode. Only videos have a rate, so only they are brought to `fps`."""
    try:
        if source.kind in ("video", "frames"):
            own = (
                frames.from_video(source.files[0], size, fps)
                if source.kind == "video"
                else _of_images(source.files, size)
            )
            yield from ((0, frame) for frame in own)
            return
        for number, episode in enumerate(
            (numpy_files if source.kind == "numpy" else tfrecords).episodes(source.files[0])
        ):
            yield from ((number, frames.from_array(pixels, size)) for pixels in episode)
    except OSError as error:
        raise UnusableError(f"cannot be read ({error.strerror or error})") from error
    except (*numpy_files.FAULTS, tokenize.TokenError) as error:
        raise UnusableError(f"is damaged ({error!s:.100})") from error
