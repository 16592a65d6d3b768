"""A checksum for the footer of a Parquet file, which the format itself has for pages only.

A damaged footer can hide rows from a reader, or make pyarrow abort the process.
"""

import os
import re
import zlib
from typing import BinaryIO

import pyarrow as pa

# The checksum is a part of the footer, and is computed with zeros in its place.
_ZEROS = b"00000000"
PLACEHOLDER = {b"probe.footer": b"crc32=" + _ZEROS}
_CHECKSUM = re.compile(rb"crc32=([0-9a-f]{8})")
# After the footer come its length and the magic.
_TRAILER_BYTES = 8
# Most footers fit, so that an object store is asked once.
_FIRST_READ_BYTES = 64 << 10


def add_checksum(file: BinaryIO) -> None:
    """Fill in the `PLACEHOLDER` of a complete file."""
    footer = _read(file)
    found = _CHECKSUM.search(footer)
    assert found is not None
    file.seek(found.start(1) - len(footer), os.SEEK_END)
    file.write(b"%08x" % zlib.crc32(footer))


def read_checked(file: pa.NativeFile) -> bytes:
    """The footer and its trailer. Raises ValueError if it does not fit its checksum. Format version 1 has none."""
    footer = _read(file)
    found = _CHECKSUM.search(footer)
    if found and int(found[1], 16) != zlib.crc32(footer[: found.start(1)] + _ZEROS + footer[found.end(1) :]):
        raise ValueError("its footer is corrupt")
    return footer


def _read(file: BinaryIO | pa.NativeFile) -> bytes:
    tail = _last_bytes(file, _FIRST_READ_BYTES)
    if not tail.endswith(b"PAR1"):
        raise ValueError("it is cut short, or is no Parquet file")
    length = _TRAILER_BYTES + int.from_bytes(tail[-_TRAILER_BYTES:-4], "little")
    return tail[-length:] if length <= len(tail) else _last_bytes(file, length)


def _last_bytes(file: BinaryIO | pa.NativeFile, count: int) -> bytes:
    size = file.seek(0, os.SEEK_END)
    start = file.seek(max(0, size - count))
    return file.read(size - start)
