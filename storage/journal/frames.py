"""The bytes of a journal: checksummed frames, each whole or ignored."""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from probe.storage.schema import SKETCH_SIZE
from probe.utils.errors import DamagedFileError

MAX_FRAME_BYTES = 256 << 20
_MAGIC = b"PRJ1"
_HEADER = struct.Struct("<4sIIII")

# Calls and records are the bulk, so they are packed. All else is a JSON entry.
CALL = struct.Struct("<qqqIIIIB7x")
CALL_DTYPE = np.dtype(
    [
        *((name, "<i8") for name in ("seq", "parent", "forward_call")),
        *((name, "<u4") for name in ("site", "stack", "arguments", "microbatch")),
        ("phase", "u1"),
        ("padding", "V7"),
    ]
)
RECORD_HEAD = struct.Struct("<qqIIIIBB2xIQ")
RECORD_DTYPE = np.dtype(
    [
        *((name, "<i8") for name in ("seq", "call")),
        *((name, "<u4") for name in ("site", "port", "layout", "microbatch")),
        ("phase", "u1"),
        ("flags", "u1"),
        ("padding", "V2"),
        ("crc32", "<u4"),
        ("storage", "<u8"),
        *((name, "<f8") for name in ("min", "max", "mean", "norm")),
        *((name, "<i8") for name in ("num_nan", "num_pos_inf", "num_neg_inf", "num_zero")),
        ("hash", "<u8"),
        ("sketch", "<f8", SKETCH_SIZE),
    ]
)
FLAG_CRC32 = 1
# The statistics are a `Summary`.
FLAG_SUMMARY = 2

# The columns that a packed row refers to by number. Number 0 stands for nulls.
DICTIONARIES = {
    "site": ("kind", "name", "module"),
    "port": ("role", "slot"),
    "layout": ("dtype", "shape", "device", "placement", "global_positions", "unread"),
    "arguments": ("arguments",),
}


class Frame(NamedTuple):
    entries: list[Any]
    calls: bytes
    records: bytes


def encode(entries: Sequence[Any], calls: bytes, records: bytes) -> bytes:
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode(errors="replace") if entries else b""
    checksum = zlib.crc32(records, zlib.crc32(calls, zlib.crc32(text)))
    return b"".join((_HEADER.pack(_MAGIC, len(text), len(calls), len(records), checksum), text, calls, records))


def length_of_whole(content: bytes) -> int:
    """Of the frames at the start of `content`. What follows may yet be taken back, if its write failed."""
    length = 0
    while length + _HEADER.size <= len(content):
        end = length + _HEADER.size + sum(_HEADER.unpack_from(content, length)[1:4])
        if end > len(content):
            break
        length = end
    return length


def read(file: BinaryIO) -> Iterator[Frame]:
    """Yield frames from the file's position, and leave that at the start of a frame that is not whole yet."""
    while True:
        start = file.tell()
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size:
            break
        magic, text_bytes, call_bytes, record_bytes, checksum = _HEADER.unpack(header)
        length = text_bytes + call_bytes + record_bytes
        if magic != _MAGIC or length > MAX_FRAME_BYTES:
            raise DamagedFileError(f"no frame starts at byte {start}")
        body = file.read(length)
        if len(body) < length:
            break
        if zlib.crc32(body) != checksum or call_bytes % CALL.size or record_bytes % RECORD_DTYPE.itemsize:
            raise DamagedFileError(f"the frame at byte {start} is corrupt")
        try:
            entries = json.loads(body[:text_bytes]) if text_bytes else []
        except (ValueError, RecursionError):
            raise DamagedFileError(f"the frame at byte {start} is corrupt") from None
        yield Frame(entries, body[text_bytes : text_bytes + call_bytes], body[text_bytes + call_bytes :])
    file.seek(start)
