"""Values that are more than a number. Each takes a copy when made; a fault in that is reported when it is logged."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec

from stoker.track import png
from stoker.track.lacking import lacking
from stoker.track.values import as_array, plain

MAX_TABLE_ROWS = 200_000
MAX_BINS = 512

Content = tuple[bytes, str]  # and the file's suffix


class Loggable:
    kind: ClassVar[Literal["image", "video", "table", "histogram"]]
    _content: Content | None = None
    _fault: Exception | None = None

    def __init__(self, **details: Any) -> None:
        self.details = {name: plain(value) for name, value in details.items() if value is not None}

    def _take(self, make: Callable[[], Content | None]) -> None:
        try:
            self._content = make()
        except Exception as error:  # it must not stop training, and here there may be no run to tell
            self._fault = error

    def content(self) -> Content | None:
        if self._fault:
            raise self._fault
        return self._content


def _file(path: "str | os.PathLike[str]") -> Content:
    suffix = Path(path).suffix.lower()
    return Path(path).read_bytes(), suffix if suffix[1:].isalnum() and len(suffix) < 8 else ""


def _to_bytes(pixels: Any) -> Any:
    """As wandb scales: floats within 0..1 or -1..1 are stretched to 0..255, and the rest is clipped."""
    import numpy as np

    if pixels.dtype.kind not in "iu":
        pixels = np.nan_to_num(pixels.astype(np.float32))
        low, high = pixels.min(), pixels.max()
        pixels = pixels * 255 if low >= 0 and high <= 1 else (pixels + 1) * 127.5 if low >= -1 and high <= 1 else pixels
    return pixels.clip(0, 255).astype(np.uint8)


def _image(source: Any) -> Content:
    if isinstance(source, str | os.PathLike):
        return _file(source)
    buffer = io.BytesIO()
    if hasattr(source, "savefig"):
        source.savefig(buffer, format="png")
    elif hasattr(source, "getpixel"):
        (source if source.mode in ("1", "L", "P", "RGB", "RGBA") else source.convert("RGB")).save(buffer, "PNG")
    else:
        import numpy as np

        pixels = as_array(source)
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        if pixels.shape[-3] <= 4 < pixels.shape[-1] or (
            hasattr(source, "detach") and source.ndim > 2 and pixels.shape[-3] <= 4
        ):
            pixels = np.moveaxis(pixels, -3, -1)
        return png.encode(_to_bytes(np.concatenate(pixels, 1) if pixels.ndim == 4 else pixels)[None]), ".png"
    return buffer.getvalue(), ".png"


class Image(Loggable):
    """From a path, a PIL image, a Matplotlib figure, or an array with its channels first or last."""

    kind = "image"

    def __init__(
        self, data_or_path: Any, mode: str | None = None, caption: str | None = None, **unsupported: Any
    ) -> None:
        super().__init__(caption=caption)
        self.ignored = [f"Image({name}=...)" for name in ("boxes", "masks", "classes") if unsupported.get(name)]
        self._take(lambda: _image(data_or_path))


class Video(Loggable):
    """From a path, a `BytesIO`, or an array of [time, channels, height, width], which becomes an animated PNG."""

    kind = "video"

    def __init__(
        self, data_or_path: Any, caption: str | None = None, fps: float | None = None, format: str | None = None
    ) -> None:
        super().__init__(caption=caption, fps=fps)

        def make() -> Content:
            if isinstance(data_or_path, str | os.PathLike):
                return _file(data_or_path)
            if hasattr(data_or_path, "getvalue"):
                return data_or_path.getvalue(), f".{format}" if format in ("mp4", "webm", "ogg") else ".gif"
            import numpy as np

            frames = as_array(data_or_path)
            frames = np.concatenate(frames, -1) if frames.ndim == 5 else frames  # a batch, side by side
            return png.encode(
                _to_bytes(frames if frames.shape[1] > 4 else np.moveaxis(frames, 1, -1)), fps or 4
            ), ".png"

        self._take(make)


class Histogram(Loggable):
    kind = "histogram"

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        super().__init__()

        def count() -> None:
            import numpy as np

            if np_histogram is None:
                values = as_array(sequence).astype(float).ravel()
                finite = values[np.isfinite(values)]
                self.details |= {"not_finite": len(values) - len(finite)} if len(finite) < len(values) else {}
            counts, edges = np.histogram(finite, min(num_bins, MAX_BINS)) if np_histogram is None else np_histogram
            self.histogram, self.bins = plain(counts), plain(edges)
            self.details |= {"counts": self.histogram, "edges": self.bins}

        self._take(count)


class Table(Loggable):
    kind = "table"

    def __init__(
        self,
        columns: Sequence[Any] | None = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        **ignored: Any,
    ) -> None:
        super().__init__()
        data = next((given for given in (data, rows, dataframe) if given is not None), [])
        if hasattr(data, "itertuples"):
            columns, data = data.columns, data.itertuples(index=False)
        self.columns = list(["Input", "Output", "Expected"] if columns is None else columns)
        self.data = [list(row) for row in data]

    def add_data(self, *row: Any) -> None:
        self.data.append(list(row))

    def add_column(self, name: Any, data: Iterable[Any], optional: bool = False) -> None:
        cells = list(data)
        self.data = [[*row, cell] for row, cell in zip(self.data or [[]] * len(cells), cells, strict=False)]
        self.columns.append(name)

    def __getattr__(self, name: str) -> Any:
        return lacking(name, "A table")

    def encoded(self, describe: Callable[[Loggable], dict[str, Any]]) -> Content:
        """`describe` stores a cell that is an image or the like, and gives what stands for it."""
        if wrong := next((row for row in self.data if len(row) != len(self.columns)), None):
            raise ValueError(f"the table has {len(self.columns)} columns and a row of {len(wrong)} cells")
        if len(self.data) > MAX_TABLE_ROWS:
            raise ValueError(f"a table may have {MAX_TABLE_ROWS:,} rows")
        rows = [[describe(cell) if isinstance(cell, Loggable) else plain(cell) for cell in row] for row in self.data]
        self.details = {"rows": len(rows), "columns": plain(self.columns)}
        return msgspec.json.encode({"columns": self.details["columns"], "data": rows}), ".json"


def stored(value: Loggable, folder: Path) -> dict[str, Any]:
    """Writes the value's file under its content hash. Gives its `kind`, `file` and `details`."""
    import hashlib

    from stoker.record.files import write_atomically

    content = value.encoded(lambda cell: stored(cell, folder)) if isinstance(value, Table) else value.content()
    name = content and hashlib.sha256(content[0]).hexdigest()[:32] + content[1]
    if content and name and not (folder / name).exists():
        folder.mkdir(exist_ok=True)
        write_atomically(folder / name, content[0])
    return {"kind": value.kind, "file": name, "details": value.details}
