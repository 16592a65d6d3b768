"""Reads a MindSpore tensor where it lies, or says why it can't be read."""

import math
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from probe.storage.tensors import numpy_dtype
from probe.worker_hooks.framework import Split, TensorMeta, TensorStats
from probe.worker_hooks.kernels import blocks, dtypes, measure
from probe.worker_hooks.kernels.statistics import UNREAD, StatsFuture
from probe.worker_hooks.mindspore import compat, device_reader
from probe.worker_hooks.mindspore.layouts import Layouts

_NAMES = {getattr(ms.dtype, name): name for name in (*dtypes.NAMES, *dtypes.COMPLEX_PARTS) if hasattr(ms.dtype, name)}


def dtype_name(dtype: Any) -> str:
    return _NAMES.get(dtype) or str(dtype).lower().removeprefix("mindspore.")


class MindSporeReader:
    tensor_type: type = compat.BaseTensor

    def __init__(self) -> None:
        self.placements = Layouts(lambda *_, **__: 0)
        self.device = device_reader.DeviceReader()

    def journal_placements(self, journal_row: Callable[..., int]) -> None:
        self.placements = Layouts(journal_row)

    def local_part(self, tensor: Any) -> Any:
        return tensor

    def read_scalar(self, tensor: Any) -> TensorStats:
        if getattr(tensor, "has_init", False) or _device_of(tensor) not in device_reader.MEASURED_IN_PLACE:
            return self.read(tensor)
        meta = TensorMeta(dtype_name(tensor.dtype), tuple(tensor.shape), _device_of(tensor))
        if meta.dtype not in device_reader.DTYPES:
            with compat.unobserved():
                tensor = tensor.astype(ms.float32)
        return meta, self.device.measure(tensor, blocks.whole(tuple(tensor.shape)), may_wait=False)

    def read(self, tensor: Any) -> TensorStats:
        return self.read_piece(tensor, None)

    def read_now(self, tensor: Any) -> TensorStats:
        meta, packed = self.read(tensor)
        if isinstance(packed, StatsFuture):
            self.device.fetch()
            packed = packed.result or UNREAD
        return meta, packed

    def read_piece(self, tensor: Any, split: Split | None) -> TensorStats:
        if getattr(tensor, "has_init", False):  # reading it would draw its values, ahead of their turn
            return self.describe(tensor, "lazy parameter"), UNREAD
        name, shape = _NAMES.get(tensor.dtype), tuple(tensor.shape)
        if name is None:
            return self.describe(tensor, f"dtype {dtype_name(tensor.dtype)}"), UNREAD
        placement = self.placements.of(tensor, shape)
        if split and placement is None and -len(shape) <= split.dim < len(shape):
            placement = self.placements.of_piece(shape, split)
        _, first, positions = whole = placement.blocks[0] if placement and placement.blocks else blocks.whole(shape)
        device = _device_of(tensor)
        meta = TensorMeta(name, shape, device, placement and placement.number, placement is not None)
        if device in device_reader.MEASURED_IN_PLACE and name in device_reader.DTYPES and math.prod(shape):
            return meta, self.device.measure(tensor, whole)
        # `copy` keeps the host's copy of a tensor alive.
        copy = None if device == "cpu" else np.ascontiguousarray(tensor.asnumpy())
        address = compat.data_address(tensor) if copy is None else copy.ctypes.data
        strides = tuple(compat.strides_of(tensor)) if copy is None else blocks.row_major_strides(shape)
        if math.prod(shape) and not address:
            return self.describe(tensor, "freed storage"), UNREAD
        if name in dtypes.COMPLEX_PARTS:
            strides, positions = ((*(2 * each for each in steps), 1) for steps in (strides, positions))
            name, shape, first = dtypes.COMPLEX_PARTS[name], (*shape, 2), 2 * first
        return meta, measure(dtypes.CODES[name], address, shape, strides, first, positions)

    def describe(self, tensor: Any, unread: str) -> TensorMeta:
        device = "cpu" if getattr(tensor, "has_init", False) else _device_of(tensor)
        return TensorMeta(dtype_name(tensor.dtype), tuple(tensor.shape), device, unread=unread)

    def storage_id(self, tensor: Any) -> int:
        """Addresses are used again at once, so they would tie tensors together that have nothing in common."""
        return 0

    def to_array(self, tensor: Any) -> NDArray[Any]:
        """MindSpore has a numpy bfloat16 of its own."""
        return np.array(tensor.asnumpy(), order="C").view(numpy_dtype(dtype_name(tensor.dtype)))

    def describe_value(self, value: Any) -> tuple[str, Any] | None:
        return ("dtype", dtype_name(value)) if isinstance(value, ms.dtype.Type) else None

    def random_state(self) -> dict[str, Any]:
        """Asking for it runs an operator, and it does not cover `nn.Dropout` and the other primitives with a seed."""
        return {}


def _device_of(tensor: Any) -> str:
    return compat.device_of(tensor).lower().replace("ascend", "npu").partition(":")[0]
