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
MAX_PENDING = 1024
_INT_BY_ITEMSIZE = {1: ms.int8, 2: ms.int16, 4: ms.int32, 8: ms.int64}
_FLOAT16_MAX = 65504.0
_SPELLING = operators.FrameworkOps(
    lambda size: ops.arange(size, dtype=ms.int64),
    ops.stack,
    lambda x, count: ops.bitwise_right_shift(x, ms.Tensor(count, ms.int64)),
    lambda x: x.view(_INT_BY_ITEMSIZE[x.itemsize]).long(),
)


class DeviceReader:
    """Queues the operators that measure a tensor. Their results stay on the device until `fetch`."""

    def __init__(self) -> None:
        # Entered around our own operators, which must not change the device's overflow flag.
        self._preserve_flag: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        # For each chunk: its float results, its integer results, its size, and the callback for its packed row.
        # They are plain tuples, since one is made for each tensor.
        self._pending: list[tuple[Any, Any, int, Callable[[bytes], None]]] = []
        self._lock = threading.RLock()

    def install(self, recorder: Recorder, is_in_backward: Callable[[], bool], patches: Patches) -> None:
        """Fetch at the end of each step, and restore the overflow flag before the job reads or clears it."""

        @functools.cache
        def overflow_flag() -> OverflowFlag | None:
            """Made at the first tensor, since only then is it known that the job runs on an NPU."""
            if compat.saturates():
                return OverflowFlag(recorder, _FloatStatusRegister(), is_in_backward)
            return None

        def preserve_flag() -> contextlib.AbstractContextManager[object]:
            flag = overflow_flag()
            if flag:
                return flag.preserving_overflow_flag()
            return contextlib.nullcontext()

        def restore_flag_before(original: Callable[..., Any]) -> Callable[..., Any]:
            def __call__(*args: Any) -> Any:
                recorder.end_pass()
                return original(*args)

            return __call__

        self._preserve_flag = preserve_flag
        recorder.clock.before_step_end(self.fetch)
        for primitive in (compat.NPUGetFloatStatusV2, compat.NPUClearFloatStatusV2):
            patches.replace(primitive, "__call__", restore_flag_before(primitive.__call__))
        patches.on_undo(recorder.end_pass)

    def measure(self, tensor: Any, whole: blocks.Block, *, may_wait: bool = True) -> StatsFuture:
        """Start to measure a tensor that is not empty. With `may_wait`, a full queue is fetched at once."""
        future = StatsFuture()
        chunks = list(blocks.split(whole, operators.CHUNK_NUMEL))
        with self._lock, compat.unobserved(), self._preserve_flag():
            parts = [tensor]
            if len(chunks) != 1:
                parts = [tensor[chunk.box] for chunk in chunks]
            measurement = Measurement(future, list(map(compat.numel, parts)))
            for index, (part, chunk) in enumerate(zip(parts, chunks, strict=True)):
                rows = operators.measure(part, chunk.first_position, chunk.position_strides, ms.float32, _SPELLING)
                self._pending.append((*rows, compat.numel(part), functools.partial(measurement.set_part, index)))
        if may_wait and len(self._pending) >= MAX_PENDING:
            self.fetch()
        return future

    def fetch(self) -> None:
        """Copy all pending results to the host, which completes their futures."""
        with self._lock, compat.unobserved():
            pending = self._pending
            self._pending = []
            if not pending:
                return
            floats, integers, numels, callbacks = zip(*pending, strict=True)
            rows = operators.packed_rows(ops.stack(floats).asnumpy(), ops.stack(integers).asnumpy(), list(numels))
            for callback, row in zip(callbacks, rows, strict=True):
                callback(row.tobytes())


class _FloatStatusRegister:
    """The NPU's overflow flag, as `OverflowFlag` reads, clears and sets it."""

    def __init__(self) -> None:
        self._get = compat.NPUGetFloatStatusV2()
        self._clear = compat.NPUClearFloatStatusV2()

    def get(self) -> Any:
        status = self._get(ops.zeros(8, ms.int32))
        return (status != 0).any().reshape(1).to(ms.float32)

    def clear(self) -> None:
        self._clear(ops.zeros(8, ms.int32))

    def overflow_if(self, status: Any) -> None:
        largest = status.to(ms.float16) * _FLOAT16_MAX
        ops.add(largest, largest)

    def fetch(self, statuses: list[Any]) -> list[float]:
        return ops.cat(statuses).asnumpy().tolist()

    def unobserved(self) -> contextlib.AbstractContextManager[object]:
        return compat.unobserved()
