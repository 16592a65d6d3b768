"""What a rank's `memory` events say of the host, or of the device."""

from collections import deque
from typing import NamedTuple

from probe.storage.events import Memory

NUM_KEPT = 32
# The first steps allocate gradients, optimizer state and caches.
NUM_WARM_UP_STEPS = 2


class Sample(NamedTuple):
    step: int
    memory: Memory


class MemoryHistory:
    """The last samples, and the last one before training had warmed up."""

    def __init__(self, first_step: int) -> None:
        self.warm: Sample | None = None
        self.recent: deque[Sample] = deque(maxlen=NUM_KEPT)
        self._warm_step = first_step + NUM_WARM_UP_STEPS

    def add(self, step: int, memory: Memory) -> None:
        self.recent.append(Sample(step, memory))
        if self.warm is None or step <= self._warm_step:
            self.warm = self.recent[-1]

    @property
    def is_low(self) -> bool:
        if not self.recent:
            return False
        memory = self.recent[-1].memory
        return memory.available < Memory.LOW_SHARE * memory.total
