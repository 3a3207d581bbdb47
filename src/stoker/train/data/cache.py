"""Tokenize once, streaming, into a file that later runs map into memory."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from stoker.train.data.cache_root import cached, stamps_of
from stoker.train.data.sources import DataFile, text_pieces
from stoker.train.data.tokenizer import Tokenizer, Tokens, tokenizer_from_spec, train_bpe

CACHE_FORMAT = 1
BPE_SAMPLE_CHARS = 32 << 20
_PIECE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 21
# The last place where a word ends before a space or, failing that, a line end: tokenizers never merge across it.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


class _Manifest(msgspec.Struct):
    dtype: str
    count: int
    digest: str
    tokenizer: str | None


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    digest: str  # of the tokens, so that moving or touching the files changes nothing
    tokenizer: Tokenizer


def recut(pieces: Iterable[tuple[str, bool]]) -> Iterator[tuple[str, bool]]:
    """Short pieces that tokenize apart as they would together."""
    held, begins = "", True
    for text, begins_document in pieces:
        if begins_document:
            if held:
                yield held, begins
            held, begins = "", True
        held, start = held + text, 0
        while len(held) - start > _PIECE_CHARS:
            limit = start + _PIECE_CHARS
            cut = next((match.end() for pattern in _CUTS if (match := pattern.match(held, start, limit))), limit)
            yield held[start:cut], begins
            start, begins = cut, False
        held = held[start:]
    if held:
        yield held, begins


def _batches(pieces: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 256  # a piece has a cost of its own
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _bpe_sample(files: Sequence[DataFile], field: str) -> Iterator[str]:
    """The start of each file, in proportion to its size, or of a spread of files where there are very many."""
    chosen = files[:: len(files) // 4096 + 1]
    sizes = [file.path.stat().st_size for file in chosen]
    total = max(1, sum(sizes))
    for file, size in zip(chosen, sizes, strict=True):
        budget = BPE_SAMPLE_CHARS * size // total
        with closing(text_pieces([file], field)) as pieces:
            for text, _ in recut(pieces):
                yield text
                if (budget := budget - len(text)) < 0:
                    break


def _write(folder: Path, files: Sequence[DataFile], field: str, tokenizer: Tokenizer | int) -> None:
    total = sum(file.path.stat().st_size for file in files)
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"Tokenizing {total / 1e6:,.1f} MB", highlight=False)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        if isinstance(tokenizer, int):
            training = progress.add_task("Training the BPE", total=None)
            tokenizer = train_bpe(_bpe_sample(files, field), tokenizer)
            progress.remove_task(training)
        task = progress.add_task("Tokenizing", total=total)
        dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")
        separator = np.array([] if tokenizer.separator is None else [tokenizer.separator], dtype).tobytes()
        digest, size = hashlib.sha256(), 0
        with (folder / "tokens.bin").open("wb") as out:
            for batch in _batches(recut(text_pieces(files, field, lambda n: progress.update(task, completed=n)))):
                data = bytearray()
                for (_, begins), tokens in zip(batch, tokenizer.encode([text for text, _ in batch]), strict=True):
                    if begins and (size or data):
                        data += separator
                    data += tokens.astype(dtype, copy=False).data
                size += out.write(data)
                digest.update(data)
            out.flush()
            os.fsync(out.fileno())
    manifest = _Manifest(dtype.str, size // dtype.itemsize, digest.hexdigest(), tokenizer.spec)
    (folder / "manifest.json").write_bytes(msgspec.json.encode(manifest))


def _open(folder: Path, tokenizer: Tokenizer | int) -> Corpus | None:
    try:
        manifest = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=_Manifest)
        dtype = np.dtype(manifest.dtype)
        if (folder / "tokens.bin").stat().st_size != manifest.count * dtype.itemsize:
            return None
    except (OSError, msgspec.DecodeError):
        return None
    tokens = np.asarray(np.memmap(folder / "tokens.bin", dtype, "r")) if manifest.count else np.empty(0, dtype)
    if isinstance(tokenizer, int):
        tokenizer = tokenizer_from_spec(manifest.tokenizer, str(folder))
    return Corpus(tokens, manifest.digest, tokenizer)


def tokenized(files: Sequence[DataFile], field: str, tokenizer: Tokenizer | int) -> Corpus:
    """The files as tokens. A number in place of a tokenizer asks for a BPE of that size, trained on them."""
    recipe = (CACHE_FORMAT, stamps_of(files), field, tokenizer if isinstance(tokenizer, int) else tokenizer.spec)
    return cached(
        "tokens",
        recipe,
        lambda folder: _open(folder, tokenizer),
        lambda folder: _write(folder, files, field, tokenizer),
    )
