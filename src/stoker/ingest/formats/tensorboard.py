"""TensorBoard event files: length-prefixed records, each an Event message."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

from stoker.common.units import counted
from stoker.ingest.formats.protobuf import MAX_RECORD_BYTES, DamagedMessageError, Message, unpacked
from stoker.ingest.raw import open_raw
from stoker.ingest.sheet import Records, Scan
from stoker.record.history import place

_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT = 1, 4
_TENSOR_TYPES = {1: ("f", 5), 2: ("d", 6), 3: ("i", 0), 9: ("q", 0), 19: ("e", 0)}  # code, and field of packed values


def _masked_crc(data: bytes) -> int:
    """CRC-32C, bit by bit. It is fast enough for the eight bytes of a length."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def recognises(head: bytes) -> bool:
    return len(head) >= 12 and _masked_crc(head[:8]) == struct.unpack_from("<I", head, 8)[0]


def _records(path: Path, skipped: list[str]) -> Iterator[bytes]:
    sound_headers: set[bytes] = set()
    with open_raw(path, skipped) as stream:
        while header := stream.read(12):
            if header not in sound_headers and not recognises(header):
                skipped.append("the end, which is cut short or damaged")
                return
            sound_headers.add(header)
            if (size := struct.unpack_from("<Q", header)[0]) > MAX_RECORD_BYTES:
                skipped.append(f"a record of over {MAX_RECORD_BYTES >> 20} MiB")
                while size > -4 and (passed := len(stream.read(min(size + 4, 1 << 20)))):
                    size -= passed
            elif len(body := stream.read(size + 4)) < size + 4:
                skipped.append("the last record, which is cut short")
            else:
                yield body[:-4]


def _scalar(value: Message) -> float | None:
    for tensor in value.messages(_TENSOR):
        if known := _TENSOR_TYPES.get(tensor.integer(_DTYPE)):
            return unpacked(known[0], tensor.blob(_CONTENT) or tensor.blob(known[1]))
    return unpacked("f", value.blob(_SIMPLE_VALUE))


def read(path: Path, source: int, scan: Scan, records: Records, context: str = "") -> None:
    damaged = 0
    for number, record in enumerate(_records(path, scan.skipped), 1):
        try:
            event = Message(record)
            values = [value for summary in event.messages(_SUMMARY) for value in summary.messages(1)]
            scalars = {value.text(_TAG): scalar for value in values if (scalar := _scalar(value)) is not None}
        except DamagedMessageError:
            damaged += 1
            continue
        if scalars:
            time = unpacked("d", event.blob(_WALL_TIME)) or math.nan
            records.add_at_step(place(source, number), scalars, event.integer(_STEP), time, context)
    if damaged:
        scan.skipped.append(counted(damaged, "damaged record"))
