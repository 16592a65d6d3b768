"""Reads a MindSpore tensor where it lies, with no operator of MindSpore's, or says why it can't be read."""

import math
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from probe.storage.tensors import numpy_dtype

from ..framework import Layout, Reading, Split
from ..kernels import blocks, dtypes, measure
from ..kernels.statistics import UNREAD
from ..placements import Placements
from . import private

_NAMES = {getattr(ms.dtype, name): name for name in (*dtypes.NAMES, *dtypes.COMPLEX_PARTS) if hasattr(ms.dtype, name)}


def dtype_name(dtype: Any) -> str:
    return _NAMES.get(dtype) or str(dtype).lower().removeprefix("mindspore.")


class MindSporeReader:
    tensor_type: type = private.BaseTensor

    def __init__(self) -> None:
        self.placements = Placements(lambda *_, **__: 0)

    def read(self, tensor: Any) -> Reading:
        return self.read_piece(tensor, None)

    read_now = read

    def read_piece(self, tensor: Any, split: Split | None) -> Reading:
        if getattr(tensor, "has_init", False):  # reading it would draw its values, ahead of their turn
            return self.describe(tensor, "lazy parameter"), UNREAD
        name, shape = _NAMES.get(tensor.dtype), tuple(tensor.shape)
        if name is None:
            return self.describe(tensor, f"dtype {dtype_name(tensor.dtype)}"), UNREAD
        placement = self.placements.of_piece(shape, split) if split and -len(shape) <= split.dim < len(shape) else None
        _, first, positions = placement.blocks[0] if placement and placement.blocks else blocks.whole(shape)
        device = _device_of(tensor)
        # On a device the tensor is copied to the host, and `copy` keeps that alive.
        copy = None if device == "cpu" else np.ascontiguousarray(tensor.asnumpy())
        address = tensor.data_ptr() if copy is None else copy.ctypes.data
        strides = tuple(tensor.stride()) if copy is None else blocks.row_major_strides(shape)
        if math.prod(shape) and not address:
            return self.describe(tensor, "freed storage"), UNREAD
        layout = Layout(name, shape, device, placement and placement.number, placement is not None)
        if name in dtypes.COMPLEX_PARTS:
            strides, positions = ((*(2 * each for each in steps), 1) for steps in (strides, positions))
            name, shape, first = dtypes.COMPLEX_PARTS[name], (*shape, 2), 2 * first
        return layout, measure(dtypes.CODES[name], address, shape, strides, first, positions)

    def describe(self, tensor: Any, unread: str) -> Layout:
        device = "cpu" if getattr(tensor, "has_init", False) else _device_of(tensor)
        return Layout(dtype_name(tensor.dtype), tuple(tensor.shape), device, unread=unread)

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
    return tensor.device.lower().replace("ascend", "npu").replace("gpu", "cuda")
