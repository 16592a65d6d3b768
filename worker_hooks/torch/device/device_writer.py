"""The per-tensor path for an ordinary tensor on a GPU. The host must stay ahead of the device, so it does little.

It makes no `StatsFuture`, nor anything else that would live until the step's end and wake the garbage collector.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from probe.storage.journal.frames import GRAD_FLAGS, RECORD_HEAD
from probe.storage.journal.writer import Journal
from probe.worker_hooks.calls import Call, Site, Use
from probe.worker_hooks.capture.placements import Placement
from probe.worker_hooks.framework import TensorMeta
from probe.worker_hooks.kernels import blocks
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.device_rows import Piece
from probe.worker_hooks.torch.device.tiling import LaunchPlan
from probe.worker_hooks.torch.reader import (
    MAX_CACHED,
    PLAIN_TYPES,
    TorchReader,
    dtype_name,
    local_part,
    num_bytes_spanned,
)
from probe.worker_hooks.writer import Writer

_pack_head = RECORD_HEAD.pack


class Geometry(NamedTuple):
    """What is common to all tensors of one dtype, shape, strides, device, alignment and placement."""

    meta: TensorMeta
    plan: LaunchPlan
    itemsize: int
    num_bytes: int


class DeviceWriter:
    """The fast path of `Writer.put` and `Writer.put_shared`, for tensors that the Triton kernel can take."""

    def __init__(self, writer: Writer, journal: Journal, reader: TorchReader) -> None:
        self._writer = writer
        self._journal = journal
        self._reader = reader
        self._geometries: dict[Any, Geometry | None] = {}

    def put(self, call: Call, role: str, slot: str, tensor: Any, site: Site | None = None, /) -> bool:
        """Journal one tensor. Its statistics come later, and until then it counts as finite."""
        if self._write(((call, role, slot),), tensor, site):
            return True
        return self._writer.put_slowly(call, role, slot, tensor, site)

    def put_shared(self, uses: list[Use], tensor: Any, /) -> None:
        """Measure one tensor once for several records."""
        if not self._write(uses, tensor, None):
            self._writer.put_shared_slowly(uses, tensor)

    def _write(self, uses: Sequence[Use], tensor: Any, own_site: Site | None) -> bool:
        """Returns False, with nothing journalled, if the tensor needs the writer's slow path."""
        placement = None
        if compat.has_function_modes():
            return False
        whole = tensor
        if type(tensor) not in PLAIN_TYPES:
            local = local_part(tensor)
            if type(local) not in PLAIN_TYPES:
                return False
            placement = self._reader.placements.of(tensor)
            tensor = local
        try:
            address = compat.data_address(tensor)
            storage = tensor.untyped_storage()
            device = tensor.device
            key = (tensor.dtype, tensor.shape, tensor.stride(), device, address & 15, placement and placement.number)
        except RuntimeError:  # it has no strides or no storage
            return False
        if tensor.is_neg():
            return False
        geometry = self._geometries.get(key) or self._cache_geometry(key, tensor, placement)
        if geometry is None:
            return False
        meta, plan, itemsize, num_bytes = geometry
        offset = tensor.storage_offset() * itemsize
        # The storage may have been freed or shrunk, as FSDP does.
        if address <= offset or num_bytes > storage.nbytes() - offset:
            return False

        journal = self._journal
        flags = GRAD_FLAGS[whole.requires_grad]
        heads = []
        for (seq, site, phase, microbatch, _), role, slot in uses:
            site = own_site or site
            if site.is_saved or site.shards:
                return False
            port = journal.ports[role, slot]
            meta_number = journal.layouts[meta]
            head = _pack_head(
                journal.next_seq(), seq, site.number, port, meta_number, microbatch, phase, flags, 0, storage._cdata
            )
            heads.append(head)
        return self._reader.devices.add_planned(tensor, address, plan, tuple(heads))

    def _cache_geometry(self, key: Any, tensor: Any, placement: Placement | None) -> Geometry | None:
        if key not in self._geometries:
            if len(self._geometries) >= MAX_CACHED:
                self._geometries.clear()
            self._geometries[key] = self._geometry_of(tensor, placement)
        return self._geometries[key]

    def _geometry_of(self, tensor: Any, placement: Placement | None) -> Geometry | None:
        """None unless one launch of the kernel can measure the tensor."""
        boxes = placement.blocks if placement else [blocks.whole(tensor.shape)]
        if boxes is None or len(boxes) != 1 or not tensor.numel():
            return None
        if blocks.num_repeats_to_skip(tensor.shape, tensor.stride()) > 1:
            return None
        plan = self._reader.devices.plan(Piece(tensor, boxes[0].first_position, boxes[0].position_strides))
        if plan is None:
            return None
        placement_number = placement.number if placement else None
        meta = TensorMeta(
            dtype_name(tensor.dtype), tuple(tensor.shape), str(tensor.device), placement_number, bool(placement)
        )
        return Geometry(meta, plan, tensor.itemsize, num_bytes_spanned(tensor))
