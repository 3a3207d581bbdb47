"""Frames for people to look at: in a file that any player shows, or in a run's record."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.record.files import partial_file
from stoker.track import media
from stoker.train.tasks.video import frames
from stoker.train.tasks.video.frames import Frame, Size

PREVIEW_CLIPS = 4
_PREVIEW_FPS, _LEAST_HEIGHT = 8, 192
_CODECS = {
    ".mp4": ("mp4", "libx264"),
    ".mov": ("mov", "libx264"),
    ".mkv": ("matroska", "libx264"),
    ".webm": ("webm", "libvpx-vp9"),
}


def require_a_video_name(output: Path) -> None:
    if output.suffix.lower() not in _CODECS:
        raise UserError(f"{output} should end in one of {', '.join(_CODECS)}.")


def write_video(pictures: Iterator[Frame], size: Size, fps: float, output: Path) -> None:
    library, (form, codec) = frames.av(), _CODECS[output.suffix.lower()]
    with partial_file(output.absolute().parent) as draft:
        with draft.open("w+b") as file, library.open(file, "w", format=form) as container:
            stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options={"crf": "10"})
            coder = stream.codec_context
            coder.height, coder.width = (side + side % 2 for side in size)  # players want 4:2:0, which has even sides
            coder.pix_fmt = "yuv420p"
            for picture in pictures:
                even = np.pad(picture, ((0, size.height % 2), (0, size.width % 2), (0, 0)), "edge")
                container.mux(stream.encode(library.VideoFrame.from_ndarray(even, "rgb24")))
            container.mux(stream.encode())
        draft.replace(output)


def zoom_for(height: int) -> int:
    """A player would blur small frames as it enlarges them."""
    return max(1, _LEAST_HEIGHT // height)


def side_by_side(columns: Sequence[NDArray[np.uint8]], caption: str, fps: float | None) -> media.Video:
    """Each column is [clips, frames, height, width, 3]."""
    zoom = zoom_for(columns[0].shape[2])
    sheet = np.concatenate(list(np.concatenate(columns, 3)), 1).repeat(zoom, 1).repeat(zoom, 2)
    return media.Video(sheet.transpose(0, 3, 1, 2), caption, fps or _PREVIEW_FPS)
