"""The per-tensor path for an ordinary tensor on a GPU. The host must stay ahead of the device, so it does little.

It makes no `StatsFuture`, nor anything else that would live until the step's end and wake the garbage collector.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from probe.storage.journal.frames import RECORD_HEAD
from probe.storage.journal.writer import Journal
from probe.worker_hooks.calls import Call, Site, Use
from probe.worker_hooks.capture.placements import Placement
from probe.worker_hooks.framework import TensorMeta
from probe.worker_hooks.kernels import blocks
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.device_rows import Piece
from probe.worker_hooks.torch.reader import (
    MAX_CACHED,
    PLAIN_TYPES,
    TorchReader,
    dtype_name,
    is_dtensor,
    num_bytes_spanned,
)
from probe.worker_hooks.writer import Writer

if TYPE_CHECKING:
    from probe.worker_hooks.torch.device.triton_launches import Plan

_pack_head = RECORD_HEAD.pack


class Route(NamedTuple):
    """What is common to all tensors of one geometry."""

    meta: TensorMeta
    plan: "Plan"
    itemsize: int
    num_bytes: int


class DeviceWriter:
    def __init__(self, writer: Writer, journal: Journal, reader: TorchReader) -> None:
        self._writer = writer
        self._journal = journal
        self._reader = reader
        self._routes: dict[Any, Route | None] = {}

    def put(self, call: Call, role: str, slot: str, tensor: Any, site: Site | None = None, /) -> bool:
        if self._write(((call, role, slot),), tensor, site):
            return True
        return self._writer.put_slowly(call, role, slot, tensor, site)

    def put_shared(self, uses: list[Use], tensor: Any, /) -> None:
        if not self._write(uses, tensor, None):
            self._writer.put_shared_slowly(uses, tensor)

    def _write(self, uses: Sequence[Use], tensor: Any, own_site: Site | None) -> bool:
        """False if the tensor needs more care."""
        placement = None
        if compat.has_function_modes():
            return False
        if type(tensor) not in PLAIN_TYPES:
            if not is_dtensor(tensor) or type(tensor._local_tensor) not in PLAIN_TYPES:
                return False
            placement, tensor = self._reader.placements.of(tensor), tensor._local_tensor
        try:
            address, storage, device = compat.data_address(tensor), tensor.untyped_storage(), tensor.device
            key = (tensor.dtype, tensor.shape, tensor.stride(), device, address & 15, placement and placement.number)
        except RuntimeError:
            return False
        if tensor.is_neg() or (route := self._routes.get(key) or self._route(key, tensor, placement)) is None:
            return False
        meta, plan, itemsize, num_bytes = route
        offset = tensor.storage_offset() * itemsize
        if address <= offset or num_bytes > storage.nbytes() - offset:
            return False
        journal, heads = self._journal, []
        for (seq, site, phase, microbatch, _), role, slot in uses:
            site = own_site or site
            if site.is_saved or site.shards:
                return False
            port, number = journal.ports[role, slot], journal.layouts[meta]
            heads.append(
                _pack_head(journal.next_seq(), seq, site.number, port, number, microbatch, phase, 0, 0, storage._cdata)
            )
        return self._reader.devices.add_planned(tensor, address, plan, tuple(heads))

    def _route(self, key: Any, tensor: Any, placement: Placement | None) -> Route | None:
        if key not in self._routes:
            if len(self._routes) >= MAX_CACHED:
                self._routes.clear()
            boxes = placement.blocks if placement else [blocks.whole(tensor.shape)]
            is_simple = boxes is not None and len(boxes) == 1 and tensor.numel()
            plan = self._reader.devices.plan(Piece(tensor, *boxes[0][1:])) if boxes and is_simple else None
            meta = TensorMeta(
                dtype_name(tensor.dtype), tuple(tensor.shape), str(tensor.device), key[-1], bool(placement)
            )
            self._routes[key] = plan and Route(meta, plan, tensor.itemsize, num_bytes_spanned(tensor))
        return self._routes[key]
