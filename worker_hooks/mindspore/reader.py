"""Reads a MindSpore tensor in place, or says why it can't be read."""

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

_KNOWN_DTYPES = (*dtypes.NAMES, *dtypes.COMPLEX_PARTS)
_DTYPE_NAMES = {getattr(ms.dtype, name): name for name in _KNOWN_DTYPES if hasattr(ms.dtype, name)}


def dtype_name(dtype: Any) -> str:
    """The name that torch has for this dtype, such as "float32"."""
    return _DTYPE_NAMES.get(dtype) or str(dtype).lower().removeprefix("mindspore.")


class MindSporeReader:
    """Takes a tensor's statistics: with the C kernel on the host, or with MindSpore's operators on an NPU."""

    tensor_type: type = compat.BaseTensor

    def __init__(self) -> None:
        self.placements = Layouts(lambda *_, **__: 0)
        self.device = device_reader.DeviceReader()

    def journal_placements(self, journal_row: Callable[..., int]) -> None:
        """From now on, write a row for each new way in which a tensor is sharded."""
        self.placements = Layouts(journal_row)

    def local_part(self, tensor: Any) -> Any:
        return tensor

    def read_scalar(self, tensor: Any) -> TensorStats:
        """Read a value of `probe.log`, without waiting for an NPU."""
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
        """Read, and wait for the device if it has the result."""
        meta, packed = self.read(tensor)
        if isinstance(packed, StatsFuture):
            self.device.fetch()
            packed = packed.result or UNREAD
        return meta, packed

    def read_piece(self, tensor: Any, split: Split | None) -> TensorStats:
        """Read a tensor that may be a shard: by its own layout, or else as the user's `split` declares."""
        if getattr(tensor, "has_init", False):  # reading would initialise it early, and change the random numbers
            return self.describe(tensor, "lazy parameter"), UNREAD
        dtype = _DTYPE_NAMES.get(tensor.dtype)
        if dtype is None:
            return self.describe(tensor, f"dtype {dtype_name(tensor.dtype)}"), UNREAD

        shape = tuple(tensor.shape)
        placement = self.placements.of(tensor, shape)
        if split and placement is None and -len(shape) <= split.dim < len(shape):
            placement = self.placements.of_piece(shape, split)
        block = placement.blocks[0] if placement and placement.blocks else blocks.whole(shape)
        device = _device_of(tensor)
        meta = TensorMeta(dtype, shape, device, placement and placement.number, placement is not None)
        if device in device_reader.MEASURED_IN_PLACE and dtype in device_reader.DTYPES and math.prod(shape):
            return meta, self.device.measure(tensor, block)

        if device == "cpu":
            address = compat.data_address(tensor)
            strides = tuple(compat.strides_of(tensor))
        else:
            host_copy = np.ascontiguousarray(tensor.asnumpy())  # must stay alive until `measure` returns
            address = host_copy.ctypes.data
            strides = blocks.row_major_strides(shape)
        if math.prod(shape) and not address:
            return self.describe(tensor, "freed storage"), UNREAD

        _, first_position, position_strides = block
        if dtype in dtypes.COMPLEX_PARTS:
            dtype = dtypes.COMPLEX_PARTS[dtype]
            shape = (*shape, 2)
            strides = _strides_as_real(strides)
            position_strides = _strides_as_real(position_strides)
            first_position *= 2
        return meta, measure(dtypes.CODES[dtype], address, shape, strides, first_position, position_strides)

    def describe(self, tensor: Any, unread: str) -> TensorMeta:
        """The metadata of a tensor whose values are not read. `unread` is the reason."""
        device = "cpu" if getattr(tensor, "has_init", False) else _device_of(tensor)
        return TensorMeta(dtype_name(tensor.dtype), tuple(tensor.shape), device, unread=unread)

    def requires_grad(self, tensor: Any) -> None:
        """`value_and_grad` decides that, and not the tensor."""

    def storage_id(self, tensor: Any) -> int:
        """Always 0. Addresses are reused at once, so they would tie tensors together that have nothing in common."""
        return 0

    def to_array(self, tensor: Any) -> NDArray[Any]:
        """A copy on the host. The view replaces MindSpore's own numpy bfloat16 with ours."""
        return np.array(tensor.asnumpy(), order="C").view(numpy_dtype(dtype_name(tensor.dtype)))

    def to_array_later(self, tensor: Any, on_arrival: Callable[[NDArray[Any]], object]) -> bool:
        """Always False: MindSpore's records wait for its operators anyway."""
        return False

    def describe_value(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, ms.dtype.Type):
            return "dtype", dtype_name(value)
        return None

    def random_state(self) -> dict[str, Any]:
        """Empty. Getting the state runs an operator, and it omits `nn.Dropout` and other primitives with a seed."""
        return {}


def _strides_as_real(strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a complex tensor that is viewed as real, with a last dim of size 2."""
    return (*(2 * stride for stride in strides), 1)


def _device_of(tensor: Any) -> str:
    return compat.device_of(tensor).lower().replace("ascend", "npu").partition(":")[0]
