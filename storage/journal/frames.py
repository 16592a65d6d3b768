"""The byte format of a journal: a sequence of checksummed frames. A reader takes a frame whole or not at all."""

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
# The magic, the lengths of the three sections, and their CRC-32.
_HEADER = struct.Struct("<4sIIII")

# Most rows are calls and records, so those are packed. All else is a JSON entry.
CALL = struct.Struct("<qqqIIIIB7x")
CALL_DTYPE = np.dtype(
    [
        ("seq", "<i8"),
        ("parent", "<i8"),
        ("forward_call", "<i8"),
        ("site", "<u4"),
        ("stack", "<u4"),
        ("arguments", "<u4"),
        ("microbatch", "<u4"),
        ("phase", "u1"),
        ("padding", "V7"),
    ]
)
# The fields of a record that come before its statistics.
RECORD_HEAD = struct.Struct("<qqIIIIBB2xIQ")
RECORD_DTYPE = np.dtype(
    [
        ("seq", "<i8"),
        ("call", "<i8"),
        ("site", "<u4"),
        ("port", "<u4"),
        ("layout", "<u4"),
        ("microbatch", "<u4"),
        ("phase", "u1"),
        ("flags", "u1"),
        ("padding", "V2"),
        ("crc32", "<u4"),
        ("storage", "<u8"),
        ("min", "<f8"),
        ("max", "<f8"),
        ("mean", "<f8"),
        ("norm", "<f8"),
        ("num_nan", "<i8"),
        ("num_pos_inf", "<i8"),
        ("num_neg_inf", "<i8"),
        ("num_zero", "<i8"),
        ("hash", "<u8"),
        ("sketch", "<f8", SKETCH_SIZE),
    ]
)
# The field `crc32` is set.
FLAG_CRC32 = 1
# The statistics are a `Summary`.
FLAG_SUMMARY = 2
# The field `hash` is not set.
FLAG_NO_HASH = 4
# One of these is set where that is known. writer.h has them too.
FLAG_REQUIRES_GRAD = 8
FLAG_REQUIRES_NO_GRAD = 16
GRAD_FLAGS = {True: FLAG_REQUIRES_GRAD, False: FLAG_REQUIRES_NO_GRAD, None: 0}

# The columns that a packed row refers to by number. Number 0 stands for nulls.
DICTIONARIES = {
    "site": ("kind", "name", "module"),
    "port": ("role", "slot"),
    "layout": ("dtype", "shape", "device", "placement", "global_positions", "unread"),
    "arguments": ("arguments",),
}


class Frame(NamedTuple):
    """One write to a journal: its JSON entries, its packed calls and its packed records."""

    entries: list[Any]
    calls: bytes
    records: bytes


def encode(entries: Sequence[Any], calls: bytes, records: bytes) -> bytes:
    """The bytes of one frame."""
    text = b""
    if entries:
        text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    checksum = zlib.crc32(records, zlib.crc32(calls, zlib.crc32(text)))
    header = _HEADER.pack(_MAGIC, len(text), len(calls), len(records), checksum)
    return b"".join((header, text, calls, records))


def length_of_whole(content: bytes) -> int:
    """The length of the whole frames that `content` starts with. The rest may yet be undone, if its write failed."""
    length = 0
    while length + _HEADER.size <= len(content):
        _, text_bytes, call_bytes, record_bytes, _ = _HEADER.unpack_from(content, length)
        end = length + _HEADER.size + text_bytes + call_bytes + record_bytes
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
        records_start = text_bytes + call_bytes
        yield Frame(entries, body[text_bytes:records_start], body[records_start:])
    file.seek(start)
