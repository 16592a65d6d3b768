"""Option `keep_batches`: holds the model's inputs of the last steps, and saves them when something goes wrong."""

import random
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.step_clock import StepClock
from probe.worker_hooks.capture.tensor_dumper import TensorDumper
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.framework import Reader
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.writer import Writer

MAX_BYTES_PER_STEP = 256 << 20


class _Batch(NamedTuple):
    step: int
    # Copies on the host, each with the `seq` of its record.
    arrays: list[tuple[int, NDArray[Any]]]


class BatchDumper:
    """It saves once, at the first error, and keeps nothing after that."""

    def __init__(
        self,
        policy: Policy,
        reader: Reader,
        writer: Writer,
        dumper: TensorDumper,
        clock: StepClock,
        diagnostics: Diagnostics,
        num_steps: int,
    ) -> None:
        self._policy = policy
        self._reader = reader
        self._writer = writer
        self._dumper = dumper
        self._clock = clock
        self._diagnostics = diagnostics
        self._batches: deque[_Batch] = deque(maxlen=num_steps)
        self._lock = threading.RLock()

    def keep(self, model: Call, inputs: SlotTensors) -> None:
        """Hold copies of a model's inputs, and of the random state at its first call of the step."""
        if not self._policy.keeps_batches:
            return
        with self._lock:
            states = {}
            if not self._batches or self._batches[-1].step != self._clock.step:
                self._batches.append(_Batch(self._clock.step, []))
                states = global_random_states(random.getstate(), np.random.get_state(legacy=False))
                states |= self._reader.random_state()
            self._keep_all(model, "input", inputs)
            self._keep_all(model, "random_state", list(states.items()))

    def save(self) -> None:
        """Called at the first error, or the first sign of one on this rank."""
        with self._lock:
            for batch in self._batches:
                while batch.arrays:
                    self._dumper.save(*batch.arrays.pop())
            self._policy.stop_keeping_batches()

    def _keep_all(self, model: Call, role: str, found: SlotTensors) -> None:
        site = self._policy.sites.get("batch", model.site.name, model.site.module)._replace(is_saved=False)
        arrays = self._batches[-1].arrays
        for slot, tensor in found:
            written = self._writer.record(model, role, slot, tensor, site=site)
            if written.stats[0].unread:
                continue
            array = self._dumper.to_array(tensor)
            kept_bytes = sum(kept.nbytes for _, kept in arrays)
            if kept_bytes + array.nbytes <= MAX_BYTES_PER_STEP:
                arrays.append((written.seq, array))
            else:
                self._diagnostics.warn("batch", f"only {MAX_BYTES_PER_STEP >> 20} MiB of a step's inputs are kept")


def global_random_states(python_state: Any, numpy_state: Any) -> dict[str, Any]:
    """The states of Python's and numpy's global generators, as arrays."""
    states = {"python": np.array(python_state[1], np.uint32)}
    if numpy_state["bit_generator"] == "MT19937":
        states["numpy"] = np.append(numpy_state["state"]["key"], numpy_state["state"]["pos"]).astype(np.uint32)
    return states
