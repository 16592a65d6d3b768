"""Reads any kind of torch tensor, or says why it can't be read."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probe.storage.tensors import numpy_dtype
from probe.worker_hooks import kernels
from probe.worker_hooks.capture.placements import Placement
from probe.worker_hooks.framework import Split, TensorMeta, TensorStats
from probe.worker_hooks.kernels import blocks, dtypes, measure
from probe.worker_hooks.kernels.statistics import UNREAD, Statistics, StatsFuture, combine, repeated
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import device_reader
from probe.worker_hooks.torch.device.device_rows import Piece, measure_host_piece
from probe.worker_hooks.torch.dtensor import DTensorPlacements
from probe.worker_hooks.torch.flat_shards import FlatShard

MAX_CACHED = 20_000
# A tensor that must be copied to be read is copied this many elements at a time.
CHUNK_NUMEL = 1 << 22

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_NAMED_VALUES = {torch.dtype: "dtype", torch.memory_format: "memory_format", torch.layout: "layout"}
_data_address = compat.data_address

# A tensor's meta, its dtype's code and size, the bytes that it spans, and on a device the strides of its positions.
# It is a plain tuple, since one is unpacked for each tensor.
Plan = tuple[TensorMeta, int, int, int, tuple[int, ...] | None]


class _Unreadable(Exception):
    """Its message goes into the column `unread`."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dtensor(tensor: Any) -> bool:
    """Without importing DTensor, which is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, the values of a flat shard, and any other tensor itself."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    if type(tensor) is FlatShard:
        return tensor.values
    if is_dtensor(tensor):
        return tensor._local_tensor
    return tensor


def awaited_part(tensor: Any) -> torch.Tensor | None:
    """The buffer behind the result of a functional collective, while nobody has waited for it."""
    local = local_part(tensor)
    if _is_async(local) and not local.completed:
        return local.elem
    return None


def _is_async(tensor: Any) -> bool:
    return type(tensor).__name__ == "AsyncCollectiveTensor"


class TorchReader:
    """The `Reader` of torch's tensors. It leaves no trace in autograd, a mode or a subclass."""

    tensor_type: type = torch.Tensor

    def __init__(self) -> None:
        self._plans: dict[Any, Plan] = {}
        self.devices = device_reader.DeviceReader()
        self.reads_cpu_in_place = "cpu" not in device_reader.STREAMED
        self.placements = DTensorPlacements(lambda *_, **__: 0)
        self.is_in_flight: Callable[[torch.Tensor], bool] = lambda _: False
        kernels.share_loaded_threads()

    def journal_placements(self, journal_row: Callable[..., int]) -> None:
        self.placements = DTensorPlacements(journal_row)

    def watch_collectives(self, is_in_flight: Callable[[torch.Tensor], bool]) -> None:
        """`is_in_flight` tells whether a collective is still writing to a tensor."""
        self.is_in_flight = is_in_flight

    def local_part(self, tensor: Any) -> Any:
        return local_part(tensor)

    def read_scalar(self, tensor: Any) -> TensorStats:
        with compat.unobserved():
            device_type = tensor.device.type
            has_float64 = device_type in device_reader.STREAMED and device_type not in device_reader.WITHOUT_FLOAT64
            # A device may measure integers in float32, which would round a count of tokens.
            if has_float64 and not tensor.is_floating_point() and self.is_plain(tensor):
                tensor = tensor.double()
        return self.read(tensor)

    def read(self, tensor: Any) -> TensorStats:
        """The fast path, for a plain strided tensor whose storage is all there. Any other takes `read_piece`."""
        if type(tensor) in PLAIN_TYPES and not compat.has_function_modes():
            try:
                shape = tensor.shape
                strides = tensor.stride()
                key = (tensor.dtype, shape, strides, tensor.device)
                meta, code, itemsize, extent, positions = self._plans.get(key) or self._plan(key)
                if not tensor.is_neg():
                    address = _data_address(tensor)
                    offset = tensor.storage_offset() * itemsize
                    if address > offset and 0 < extent <= tensor.untyped_storage().nbytes() - offset:
                        if positions is None:
                            return meta, measure(code, address, shape, strides)
                        if not self.devices.is_capturing(tensor):
                            return meta, self.devices.measure([Piece(tensor, 0, positions)])
            except (RuntimeError, KeyError):
                pass  # no strides, no storage or an unusual dtype: the careful path tells which
        return self.read_piece(tensor, None)

    def read_piece(self, tensor: Any, split: Split | None) -> TensorStats:
        """The careful path, for any kind of tensor. `split` says how the user has declared it to be sharded."""
        with compat.unobserved():
            try:
                return self._read_carefully(tensor, split)
            except _Unreadable as reason:
                return self.describe(tensor, str(reason)), UNREAD

    def read_now(self, tensor: Any) -> TensorStats:
        meta, packed = self.read(tensor)
        if isinstance(packed, StatsFuture):
            self.devices.start_copy()
            self.devices.collect(wait=True)
            packed = packed.result or UNREAD
        return meta, packed

    def _plan(self, key: tuple[torch.dtype, torch.Size, tuple[int, ...], torch.device]) -> Plan:
        dtype, shape, strides, device = key
        if len(self._plans) >= MAX_CACHED:
            self._plans.clear()
        name = dtype_name(dtype)
        is_streamed = device.type in device_reader.STREAMED
        extent = 0  # with none, a tensor takes the careful path
        if (is_streamed or device.type == "cpu") and blocks.num_repeats_to_skip(shape, strides) == 1:
            extent = _extent(shape, strides) * dtype.itemsize
        positions = None
        if is_streamed:
            positions = blocks.row_major_strides(shape)
        meta = TensorMeta(name, tuple(shape), str(device))
        plan = self._plans[key] = (meta, dtypes.CODES[name], dtype.itemsize, extent, positions)
        return plan

    def describe(self, tensor: Any, unread: str) -> TensorMeta:
        with compat.unobserved():
            placement = None
            local = local_part(tensor)
            if local is not tensor:
                placement = self.placements.of(tensor).number
            return TensorMeta(
                dtype_name(local.dtype), _static_shape(local), str(local.device), placement, False, unread
            )

    def _read_carefully(self, tensor: Any, split: Split | None) -> TensorStats:
        local = local_part(tensor)
        values = self._values(local)
        placement: Placement | None = None
        if local is not tensor:
            placement = self.placements.of(tensor)
        elif split and -values.dim() <= split.dim < values.dim():
            placement = self.placements.of_piece(values.shape, split)

        is_strided = local.layout == torch.strided and not local.is_nested
        boxes = None
        if placement and is_strided:
            boxes = placement.blocks
        has_global_positions = boxes is not None
        num_repeats = 1
        if boxes is None and is_strided:
            num_repeats = blocks.num_repeats_to_skip(values.shape, values.stride())
        if num_repeats > 1:
            values = values[blocks.without_repeats(values.stride())]
        if boxes is None:
            boxes = [blocks.whole(values.shape)]

        if values.device.type in device_reader.STREAMED and values.numel() and is_strided:
            packed: bytes = self.devices.measure(list(_pieces(values, boxes)))
        else:
            packed = _measure_on_host(values, boxes)
        if num_repeats > 1:
            packed = repeated(packed, num_repeats)
        if local.layout in _SPARSE:
            packed = _with_implicit_zeros(packed, local, values.numel())
        shape = tuple(values.shape if local.is_nested else local.shape)
        number = placement and placement.number
        return TensorMeta(dtype_name(local.dtype), shape, str(local.device), number, has_global_positions), packed

    def _values(self, tensor: Any) -> torch.Tensor:
        """A plain strided tensor with the values that `tensor` stores."""
        if _is_async(tensor):
            if not tensor.completed and self.is_in_flight(tensor.elem):
                raise _Unreadable("its collective has not completed")
            return self._values(tensor.elem)
        if isinstance(tensor, compat.FakeTensor):
            raise _Unreadable("fake tensor")
        if torch.nn.parameter.is_lazy(tensor):
            raise _Unreadable("lazy parameter")
        if compat.is_functorch_wrapper(tensor) or compat.is_functional_wrapper(tensor):
            raise _Unreadable("inside a torch.func transform")
        if compat.is_legacy_batched(tensor):
            raise _Unreadable("inside a vectorised backward pass")
        if tensor.is_meta:
            raise _Unreadable("meta tensor")
        if tensor.is_nested:
            if tensor.layout == torch.jagged:
                return self._values(tensor._values)
            return torch.cat([part.flatten() for part in tensor.unbind()] or [torch.empty(0)])
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return self._values(_only_inner(tensor))
        if tensor.layout in _SPARSE:
            if tensor.is_sparse:
                tensor = tensor.coalesce()
            return self._values(tensor.values().detach())
        if tensor.is_quantized:
            return tensor.dequantize()
        if tensor.is_mkldnn:
            return tensor.to_dense()
        name = dtype_name(tensor.dtype)
        if name not in dtypes.CODES and name not in dtypes.COMPLEX_PARTS:
            raise _Unreadable(f"dtype {name}")
        if tensor._is_zerotensor():
            return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        needed = tensor.storage_offset() * tensor.itemsize + num_bytes_spanned(tensor)
        if tensor.numel() and needed > tensor.untyped_storage().nbytes():
            raise _Unreadable("freed storage")
        if self.devices.is_capturing(tensor):
            raise _Unreadable("inside a CUDA graph capture")
        return tensor

    def is_plain(self, tensor: torch.Tensor) -> bool:
        """Whether operators can be run on it as it is, and mean what they say."""
        try:
            return tensor.layout == torch.strided and not tensor.is_nested and self._values(tensor) is tensor
        except _Unreadable:
            return False

    def dense_values(self, tensor: Any) -> torch.Tensor | None:
        """A plain tensor with this rank's elements, as they lie in memory. None if there is no such tensor now."""
        local = local_part(tensor)
        if local.layout != torch.strided or local.is_nested or local.is_quantized:
            return None
        try:
            return self._values(local)
        except _Unreadable:
            return None

    def requires_grad(self, tensor: Any) -> bool:
        with compat.without_torch_function():
            return tensor.requires_grad

    def storage_id(self, tensor: Any) -> int:
        if type(tensor) in PLAIN_TYPES and not compat.has_function_modes() and compat.is_cuda(tensor):
            try:
                return tensor.untyped_storage()._cdata
            except RuntimeError:
                return 0
        with compat.unobserved():
            local = local_part(tensor)
            try:
                if _is_async(local):
                    local = local.elem
                return local.untyped_storage()._cdata
            except RuntimeError:
                return 0

    def to_array(self, tensor: Any) -> NDArray[Any]:
        with compat.unobserved():
            local = local_part(tensor)
            if local.layout in _SPARSE:
                local = local.to_dense()
            values = self._values(local)
            if values.dtype == torch.complex32:
                values = values.to(torch.complex64)
            flat = values.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
            # Not `numpy()`, which would forbid resizing the tensor's storage ever after.
            array = np.empty(values.shape, numpy_dtype(dtype_name(flat.dtype)))
            if array.size:
                torch.from_numpy(array.reshape(-1).view(np.uint8)).view(flat.dtype).copy_(flat)
            return array

    def to_array_later(self, tensor: Any, on_arrival: Callable[[NDArray[Any]], object]) -> bool:
        with compat.unobserved():
            values = self.dense_values(tensor)
            if values is None or values.device.type not in device_reader.STREAMED or not values.numel():
                return False
            return self.devices.copy_out(values, lambda copy: on_arrival(self.to_array(copy)))

    def describe_value(self, value: Any) -> tuple[str, Any] | None:
        kind = type(value)
        if kind in _NAMED_VALUES:
            return _NAMED_VALUES[kind], str(value).removeprefix("torch.")
        if kind is torch.Size:
            return "size", [size if type(size) is int else None for size in value]
        if kind is torch.device:
            return "device", str(value)
        return None

    def random_state(self) -> dict[str, Any]:
        with compat.unobserved():
            states = {"torch": torch.get_rng_state()}
            if compat.is_cuda_initialized() and not compat.is_capturing_cuda_graph():
                states["cuda"] = torch.cuda.get_rng_state()
            npu = getattr(torch, "npu", None)
            if npu and npu.is_initialized() and not npu.is_current_stream_capturing():
                states["npu"] = npu.get_rng_state()
            return states


def _static_shape(tensor: Any) -> tuple[int, ...] | None:
    """None for a nested or lazy tensor, and for one with symbolic sizes."""
    if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return None
    if any(type(size) is not int for size in tensor.shape):
        return None
    return tuple(tensor.shape)


def _with_implicit_zeros(packed: bytes, sparse: torch.Tensor, num_stored: int) -> bytes:
    """The statistics of a sparse tensor, from those of the values that it stores."""
    reals_per_element = 2 if sparse.is_complex() else 1
    num_zero = (sparse.numel() - num_stored) * reals_per_element
    zeros = Statistics(0.0, 0.0, 0.0, 0.0, num_zero=num_zero).pack()
    return combine([(packed, num_stored * reals_per_element), (zeros, num_zero)])


def _only_inner(tensor: Any) -> Any:
    """The tensor inside a subclass that wraps just one, of its own shape and dtype."""
    inner = None
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
        if len(names) == 1:
            inner = getattr(tensor, names[0])
    if not isinstance(inner, torch.Tensor) or inner.shape != tensor.shape or inner.dtype != tensor.dtype:
        raise _Unreadable(f"tensor subclass {type(tensor).__name__}")
    return inner


def _extent(shape: torch.Size, strides: tuple[int, ...]) -> int:
    """How many elements of storage a tensor spans."""
    if not math.prod(shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def num_bytes_spanned(tensor: torch.Tensor) -> int:
    return _extent(tensor.shape, tensor.stride()) * tensor.itemsize


def _pieces(tensor: torch.Tensor, boxes: list[blocks.Block]) -> Iterator[Piece]:
    """A complex tensor is read as a real one with a last dim of 2."""
    for box, first, strides in boxes:
        part = tensor if len(boxes) == 1 else tensor[box]
        if part.is_complex():
            doubled = [2 * stride for stride in strides]
            yield Piece(torch.view_as_real(part.resolve_conj()), 2 * first, (*doubled, 1))
        else:
            yield Piece(part, first, strides)


def _measure_on_host(tensor: torch.Tensor, boxes: list[blocks.Block]) -> bytes:
    if not tensor.is_cpu or tensor.is_neg() or tensor.is_conj():
        chunks: list[blocks.Block] = []
        for box in boxes:
            chunks.extend(blocks.split(box, CHUNK_NUMEL))
        boxes = chunks
    parts = []
    for part, first, strides in _pieces(tensor, boxes):
        part = part.resolve_neg().cpu()
        parts.append((measure_host_piece(Piece(part, first, strides)), part.numel()))
    if len(parts) == 1:
        return parts[0][0]
    return combine(parts)
