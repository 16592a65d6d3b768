"""Which collective calls a rank has made before, and in which order."""

import functools
import zlib
from collections.abc import Hashable

from probe.analysis.ingest.rank_updates import Row

MAX_REMEMBERED = 100_000


def distance(op: str, rank: int, peer: int) -> int:
    """From the sender to the receiver, of a send or receive that `rank` has issued."""
    return peer - rank if op == "send" else rank - peer


@functools.lru_cache(1024)
def _checksum(values: Hashable) -> int:
    """Unlike `hash`, it is the same in the process that goes on from a saved state."""
    return zlib.crc32(ascii(values).encode())


class CallHistory:
    """When ranks disagree, the one whose sequence of collectives has just changed is the likely culprit."""

    def __init__(self) -> None:
        # The last step in which one call followed another that it had never followed before.
        self.last_changed_step = -1
        # Each operation that it has called, with the source line.
        self.call_sites: set[tuple[str, str | None]] = set()
        # The `distance` of each send and receive that it has issued.
        self.distances: set[int] = set()
        self._transitions: set[tuple[Hashable, Hashable]] = set()
        self._signatures: set[int] = set()
        self._followed: set[Hashable] = set()
        self._last_call: Hashable = None
        self._last_step: int | None = None

    def add(self, rank: int, row: Row, source: str | None) -> bool:
        """Returns whether the call is new: after the one before it, or with these arguments."""
        call = (row["op"], row["group"], row["peer"], row["tag"], source)
        numels = tuple(row["input_numels"] or row["output_numels"] or ())
        signature = _checksum((call, row["dtype"], row["reduce_op"], row["root"], numels))
        transition = (self._last_call, call)
        has_new_signature = signature not in self._signatures
        has_new_transition = transition not in self._transitions
        if len(self._transitions) < MAX_REMEMBERED:
            self._transitions.add(transition)
        if len(self._signatures) < MAX_REMEMBERED:
            self._signatures.add(signature)
        # The second step begins with a new transition on every rank.
        is_first_turn = self._last_step not in (None, row["step"]) and self._last_call not in self._followed
        if has_new_transition and not is_first_turn:
            self.last_changed_step = row["step"]
        if len(self._followed) < MAX_REMEMBERED:
            self._followed.add(self._last_call)
        self._last_call = call
        self._last_step = row["step"]
        self.add_site(rank, row, source)
        return has_new_transition or has_new_signature

    def add_site(self, rank: int, row: Row, source: str | None) -> None:
        """For a call whose place in the sequence has been judged elsewhere."""
        self.call_sites.add((row["op"], source))
        if row["peer"] is not None:
            self.distances.add(distance(row["op"], rank, row["peer"]))
