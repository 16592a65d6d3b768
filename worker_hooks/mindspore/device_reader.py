"""Measures tensors on an NPU with MindSpore's operators, and fetches a step's results together."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import ops

from probe.worker_hooks.capture.overflow_flag import OverflowFlag
from probe.worker_hooks.kernels import blocks, operators
from probe.worker_hooks.kernels.statistics import Measurement, StatsFuture
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder

# Tensors on other devices are copied to the host to be read, and so are those of other dtypes.
MEASURED_IN_PLACE = ("npu",)
DTYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "bool")
MAX_WAITING = 1024
_SIGNED = {1: ms.int8, 2: ms.int16, 4: ms.int32, 8: ms.int64}
_FLOAT16_MAX = 65504.0
_SPELLING = operators.Spelling(
    lambda size: ops.arange(size, dtype=ms.int64),
    ops.stack,
    lambda x, count: ops.bitwise_right_shift(x, ms.Tensor(count, ms.int64)),
    lambda x: x.view(_SIGNED[x.itemsize]).long(),
)


class DeviceReader:
    def __init__(self) -> None:
        # Around our own operators, which must not touch the device's overflow flag.
        self._shielded: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._waiting: list[tuple[Any, Any, int, Callable[[bytes], None]]] = []
        self._lock = threading.RLock()

    def install(self, recorder: Recorder, is_in_backward: Callable[[], bool], patches: Patches) -> None:
        @functools.cache
        def flag() -> OverflowFlag | None:
            """Only once a tensor is there is it known that the job runs on an NPU."""
            return OverflowFlag(recorder, _Register(), is_in_backward) if compat.saturates() else None

        def handing_back(original: Callable[..., Any]) -> Callable[..., Any]:
            def __call__(*args: Any) -> Any:
                recorder.end_pass()
                return original(*args)

            return __call__

        self._shielded = lambda: found.shielded() if (found := flag()) else contextlib.nullcontext()
        recorder.clock.before_step_end(self.fetch)
        for primitive in (compat.NPUGetFloatStatusV2, compat.NPUClearFloatStatusV2):
            patches.replace(primitive, "__call__", handing_back(primitive.__call__))
        patches.on_undo(recorder.end_pass)

    def measure(self, tensor: Any, whole: blocks.Block, *, may_wait: bool = True) -> StatsFuture:
        """Of a tensor that is not empty."""
        future, chunks = StatsFuture(), list(blocks.split(whole, operators.CHUNK_NUMEL))
        with self._lock, compat.unobserved(), self._shielded():
            parts = [tensor] if len(chunks) == 1 else [tensor[chunk.box] for chunk in chunks]
            measurement = Measurement(future, list(map(compat.numel, parts)))
            for index, (part, chunk) in enumerate(zip(parts, chunks, strict=True)):
                rows = operators.measure(part, chunk.first_position, chunk.position_strides, ms.float32, _SPELLING)
                self._waiting.append((*rows, compat.numel(part), functools.partial(measurement.keep, index)))
        if may_wait and len(self._waiting) >= MAX_WAITING:
            self.fetch()
        return future

    def fetch(self) -> None:
        with self._lock, compat.unobserved():
            waiting, self._waiting = self._waiting, []
            if waiting:
                floats, integers, numels, takers = zip(*waiting, strict=True)
                rows = operators.packed_rows(ops.stack(floats).asnumpy(), ops.stack(integers).asnumpy(), list(numels))
                for take, row in zip(takers, rows, strict=True):
                    take(row.tobytes())


class _Register:
    def __init__(self) -> None:
        self._get, self._clear = compat.NPUGetFloatStatusV2(), compat.NPUClearFloatStatusV2()

    def get(self) -> Any:
        return (self._get(ops.zeros(8, ms.int32)) != 0).any().reshape(1).to(ms.float32)

    def clear(self) -> None:
        self._clear(ops.zeros(8, ms.int32))

    def overflow_if(self, status: Any) -> None:
        largest = status.to(ms.float16) * _FLOAT16_MAX
        ops.add(largest, largest)

    def fetch(self, statuses: list[Any]) -> list[float]:
        return ops.cat(statuses).asnumpy().tolist()

    def unobserved(self) -> contextlib.AbstractContextManager[object]:
        return compat.unobserved()
