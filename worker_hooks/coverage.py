"""Writes the table `coverage`: the signals that each step took in full."""

from probe.storage.journal.writer import Journal
from probe.storage.signals import Signal
from probe.worker_hooks.policy import Policy

Signals = tuple[Signal, ...]

# What is read in a forward pass. If it builds a graph, that is also when its gradients are hooked.
FORWARD_SIGNALS: Signals = ("activations", "modules", "operators")
FORWARD_AND_BACKWARD_SIGNALS: Signals = (*FORWARD_SIGNALS, "activation_gradients")
# What is read before an update and after it. Buffers follow the last update of a step.
UPDATE_INPUT_SIGNALS: Signals = ("weights", "gradients")
UPDATE_RESULT_SIGNALS: Signals = ("weights", "optimizer_state")
UPDATE_SIGNALS: Signals = ("weights", "gradients", "optimizer_state", "buffers")

_NEVER = (-1, -1)


class Coverage:
    """A step has the signals that the policy asks of it, less those that a hook has missed.

    A step's end may be placed in the past, so misses are dated by sequence number, as rows are. Only the first and the
    last miss since the last end are kept: a step between the two loses the signal too.
    """

    def __init__(self, journal: Journal, policy: Policy) -> None:
        self._journal = journal
        self._policy = policy
        # Entries are replaced and never removed, so that threads need no lock.
        self._misses: dict[Signals, tuple[int, int]] = {}
        self._last_end = -1

    def miss(self, signals: Signals, seq: int | None = None) -> None:
        """These would have been read now, or at `seq`, and were not."""
        if seq is None:
            seq = self._journal.next_seq()
        first, last = self._misses.get(signals, _NEVER)
        if last <= self._last_end:
            self._misses[signals] = (seq, seq)
        else:
            self._misses[signals] = (min(first, seq), max(last, seq))

    def end_step(self, seq: int, step: int) -> None:
        """Journal the row of the step that ends at `seq`."""
        missed: set[Signal] = set()
        for signals, (first, last) in self._misses.copy().items():
            if first <= seq and last > self._last_end:
                missed.update(signals)
        self._last_end = seq
        taken = [signal for signal in self._policy.signals_of(step) if signal not in missed]
        self._journal.add_coverage(seq, step, taken)
