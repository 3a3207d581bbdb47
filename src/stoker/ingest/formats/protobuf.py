"""Just enough of the protocol buffer wire format to pick fields out of a message, without its schema."""

import struct
from collections.abc import Iterator

MAX_RECORD_BYTES = 64 << 20


class DamagedMessageError(Exception):
    pass


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            break
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DamagedMessageError


def fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field's number, and its value: an integer for a varint, else its bytes."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        if tag & 7 == 2:
            size, at = _varint(data, at)
        elif not (size := {1: 8, 5: 4}.get(tag & 7, 0)):
            raise DamagedMessageError
        if at + size > len(data):
            raise DamagedMessageError
        yield tag >> 3, data[at : at + size]
        at += size


class Message:
    def __init__(self, data: bytes) -> None:
        self._fields = list(fields(data))

    def blobs(self, number: int) -> list[bytes]:
        return [value for field, value in self._fields if field == number and isinstance(value, bytes)]

    def blob(self, number: int) -> bytes:
        return next(reversed(self.blobs(number)), b"")

    def messages(self, number: int) -> list["Message"]:
        return [Message(blob) for blob in self.blobs(number)]

    def text(self, number: int) -> str:
        return self.blob(number).decode(errors="replace")

    def integer(self, number: int) -> int:
        value = next((value for field, value in self._fields if field == number and isinstance(value, int)), 0)
        return (value + 2**63) % 2**64 - 2**63


def unpacked(code: str, blob: bytes) -> float | None:
    """The one number that the bytes hold, if they hold exactly one of that `struct` type."""
    return float(struct.unpack(f"<{code}", blob)[0]) if len(blob) == struct.calcsize(f"<{code}") else None
