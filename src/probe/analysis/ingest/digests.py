"""Hashes that are the same in every process."""

import hashlib


def hash_of(*parts: bytes) -> int:
    """Of 64 bits."""
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")
