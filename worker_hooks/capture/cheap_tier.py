"""Level `auto`: which tensors are worth their cost in a step that shows no trouble."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.step_clock import StepClock

T = TypeVar("T")

# Optimizer state, frozen weights and large buffers are read once in this many steps.
NUM_TURNS = 32
# Such as the logits of a large batch. The loss tells as much.
MAX_ACTIVATION_NUMEL = 1 << 28
MAX_BUFFER_NUMEL = 1 << 20
# Enough for losses, norms and flags. Gradients and weights are read where they rest.
MAX_COLLECTIVE_NUMEL = 1 << 20
MAX_COLLECTIVE_TENSORS = 32
# A checkpointed block is compared with its recompute once in this many steps.
NUM_RECOMPUTE_TURNS = 8
MAX_RECOMPUTE_ENDS = 1024


class CheapTier:
    """Its choices follow from step numbers and shapes alone, so all ranks make the same ones."""

    def __init__(self, clock: StepClock) -> None:
        self._clock = clock
        # Of the forward pass that is under way: by id, each tensor that was read, and its version then.
        self._already_read: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._num_collective_tensors = 0
        # The ids of the modules whose inputs this step reads, in the forward pass and in the recompute.
        self.compared_ids: set[int] = set()
        self._recompute_ends: dict[int, None] = {}
        self._last_stop: int | None = None
        clock.on_step_begin(self._begin_step)

    def in_turn(self, items: Sequence[T]) -> Sequence[T]:
        """This step's share of a list that is the same in every step."""
        return items[self._clock.step % NUM_TURNS :: NUM_TURNS]

    def not_yet_read(self, found: SlotTensors) -> SlotTensors:
        """A block's input is mostly the output of the one before. Those that are returned count as read from now on."""
        unread = []
        for slot, tensor in found:
            try:
                version = tensor._version
            except (AttributeError, RuntimeError):  # an array, or a tensor from inference mode
                unread.append((slot, tensor))
                continue
            known = self._already_read.get(id(tensor))
            if known is None or known[0]() is not tensor or known[1] != version:
                self._already_read[id(tensor)] = (weakref.ref(tensor), version)
                unread.append((slot, tensor))
        return unread

    def end_pass(self) -> None:
        self._already_read.clear()

    def note_recompute_stop(self, module_id: int, stop: BaseException) -> None:
        """A recompute stops as soon as it has all that backward needs, so the last thing to compare is an input.

        Call it for each module that the exception leaves. The first one counts.
        """
        if id(stop) != self._last_stop and len(self._recompute_ends) < MAX_RECOMPUTE_ENDS:
            self._recompute_ends[module_id] = None
        self._last_stop = id(stop)

    def note_recompute_start(self) -> None:
        self._last_stop = None

    def may_read_collective(self, tensors: SlotTensors) -> bool:
        """If so, the tensors count against this step's limit."""
        if self._num_collective_tensors + len(tensors) > MAX_COLLECTIVE_TENSORS:
            return False
        if any(numel(tensor) > MAX_COLLECTIVE_NUMEL for _, tensor in tensors):
            return False
        self._num_collective_tensors += len(tensors)
        return True

    def _begin_step(self) -> None:
        ends = list(self._recompute_ends)
        self.compared_ids.clear()
        self.compared_ids.update(ends[self._clock.step % NUM_RECOMPUTE_TURNS :: NUM_RECOMPUTE_TURNS])
        self._num_collective_tensors = 0


def numel(tensor: Any) -> int:
    """0 for a nested or lazy tensor, which has no plain shape."""
    try:
        return math.prod(tensor.shape)
    except RuntimeError:
        return 0
