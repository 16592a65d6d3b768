"""Which collective calls a rank has made before, and in which order."""

from collections.abc import Hashable

from probe.analysis.ingest.rank_updates import Row

MAX_REMEMBERED = 100_000


class CallHistory:
    """When ranks disagree, the one whose sequence of collectives has just changed is the likely culprit."""

    def __init__(self) -> None:
        # The last step in which one call followed another that it had never followed before.
        self.last_changed_step = -1
        # Each operation that it has called, with the source line.
        self.call_sites: set[tuple[str, str | None]] = set()
        self._transitions: set[tuple[Hashable, Hashable]] = set()
        self._signatures: set[int] = set()
        self._last_call: Hashable = None

    def add(self, row: Row, source: str | None) -> bool:
        """Returns whether the call is new: after the one before it, or with these arguments."""
        call = (row["op"], row["group"], row["peer"], row["tag"], source)
        numels = str(row["input_numels"] or row["output_numels"])
        signature = hash((call, row["dtype"], row["reduce_op"], row["root"], numels))
        transition = (self._last_call, call)
        has_new_signature = signature not in self._signatures
        has_new_transition = transition not in self._transitions
        if len(self._transitions) < MAX_REMEMBERED:
            self._transitions.add(transition)
        if len(self._signatures) < MAX_REMEMBERED:
            self._signatures.add(signature)
        if has_new_transition:
            self.last_changed_step = row["step"]
        self._last_call = call
        self.call_sites.add((row["op"], source))
        return has_new_transition or has_new_signature
