"""A checksum of one rank's collectives in one step. Over all ranks they add up to 0 if every call has its match.

On a group, each member adds a hash of its calls under its own rank, and takes away one under the next member's.
A send adds what its receive takes away.
"""

import hashlib
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.analysis.alignment.agreement import agreed_sizes
from probe.analysis.ingest.digests import hash_of
from probe.analysis.ingest.rank_updates import Row
from probe.storage.schema import P2P_OPS

MASK = (1 << 64) - 1


def _hash(*values: object) -> int:
    return hash_of(ascii(values).encode())


class Membership(NamedTuple):
    """A rank's place in a group."""

    # Of the group's name and members.
    key: int
    size: int
    position: int
    next_rank: int

    @classmethod
    def of(cls, rank: int, name: str, members: list[int]) -> "Membership | None":
        if rank not in members:
            return None
        position = members.index(rank)
        key = hash_of(ascii(name).encode(), np.array(members, np.int64).tobytes())
        return cls(key, len(members), position, members[(position + 1) % len(members)])


class Checksum:
    """`is_known` is False once there has been a call that only its peers' rows can place."""

    def __init__(self, rank: int) -> None:
        self.is_known = True
        self._rank = rank
        self._by_group: Counter[Membership] = Counter()
        self._num_transfers: Counter[tuple[int, ...]] = Counter()
        self._pairwise = 0

    @property
    def value(self) -> int:
        total = self._pairwise
        for group, calls in self._by_group.items():
            total += _hash(group.key, self._rank, calls & MASK) - _hash(group.key, group.next_rank, calls & MASK)
        return total & MASK

    def add(self, row: Row, group: Membership | None, source: str | None) -> None:
        is_p2p = row["op"] in P2P_OPS
        if group is None or row["peer" if is_p2p else "group_seq"] is None:
            self.is_known = False
            return
        aspects = (agreed_sizes(row), row["dtype"], row["reduce_op"], row["root"])
        if is_p2p:
            self._add_transfer(row, group, aspects)
            return
        self._by_group[group] += _hash(row["group_seq"], row["step"], source, row["op"], aspects)
        if row["op"] == "all_to_all":
            self._add_splits(row, group)

    def _add_transfer(self, row: Row, group: Membership, aspects: tuple[object, ...]) -> None:
        is_send = row["op"] == "send"
        pair = (self._rank, row["peer"]) if is_send else (row["peer"], self._rank)
        channel = (group.key, *pair, row["tag"])
        self._num_transfers[channel] += 1
        value = _hash(channel, self._num_transfers[channel], aspects)
        self._pairwise += value if is_send else -value

    def _add_splits(self, row: Row, group: Membership) -> None:
        """Each size is weighted by its sender and its receiver, and is added by one and taken away by the other."""
        sent = row["input_splits"] or []
        received = row["output_splits"] or []
        has_splits = len(sent) == len(received) == group.size
        self._by_group[group] += has_splits
        if has_splits:
            senders, receivers = _weights(_hash(group.key, row["group_seq"]), group.size)
            self._pairwise += int(senders[group.position]) * int(receivers @ _unsigned(sent))
            self._pairwise -= int(receivers[group.position]) * int(senders @ _unsigned(received))


def _weights(seed: int, size: int) -> NDArray[np.uint64]:
    """Two rows of odd numbers."""
    content = hashlib.shake_128(seed.to_bytes(8, "little")).digest(2 * 8 * size)
    return np.frombuffer(content, np.uint64).reshape(2, size) | np.uint64(1)


def _unsigned(sizes: list[int]) -> NDArray[np.uint64]:
    return np.array(sizes, np.int64).view(np.uint64)
