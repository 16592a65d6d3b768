"""What ranks, aggregators and the scheduler hand each other. An aggregator never looks into the pickled parts."""

import enum
from typing import NamedTuple

import numpy as np

# The `next_step` of a rank's last piece.
ENDED = 1 << 62


class Need(enum.IntEnum):
    """Whose rows it takes to judge a step."""

    REPRESENTATIVES = 0
    THIS_RANK = 1
    ALL_RANKS = 2


class Header(NamedTuple):
    """Of one piece. Those with a default are of its whole step, and 0 unless it closes one that may be reduced."""

    rank: int
    # Among the rank's pieces.
    number: int
    step: int
    # The lowest that a later piece may have.
    next_step: int
    need: int
    num_records: int
    end_ns: int = 0
    longest_wait_ns: int = 0
    # Equal to its representative's, in a healthy step.
    digest: int = 0
    # Those of all ranks add up to 0 if their collectives match.
    checksum: int = 0
    first_batch: int = 0
    buffers: int = 0


_HASHES = ("digest", "checksum", "first_batch", "buffers")
HEADERS = np.dtype([(name, np.uint64 if name in _HASHES else np.int64) for name in Header._fields])


class Body(NamedTuple):
    """A piece's rows, pickled."""

    # The parts that replicas are likely to have in common.
    shared: tuple[bytes, ...]
    own: bytes
    # The compressed records and calls, unless they stay behind or can be read from files.
    records: bytes | None


class Piece(NamedTuple):
    """A rank's rows of one step, or of part of one."""

    header: Header
    body: Body
    # These three are passed on whether or not the body is fetched. A timing is a step and the fields of `Timing`.
    notes: bytes | None
    timings: list[tuple[float, ...]]
    buffers: bytes | None

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self.body.shared)) + len(self.body.own) + len(self.body.records or b"")


# A rank, and the `number` of one of its pieces.
PieceKey = tuple[int, int]


class StepReport(NamedTuple):
    """Of one host's new pieces of one step."""

    # An array of `HEADERS`.
    headers: bytes
    # By a header's `buffers`.
    buffers: dict[int, bytes]


class HostReport(NamedTuple):
    """What a host's ranks have sent since its last report."""

    # In order.
    steps: dict[int, StepReport]
    notes: list[tuple[PieceKey, bytes]]
    # By step, an array of float64. Each row has a rank and the fields of `Timing`.
    timings: dict[int, bytes]
