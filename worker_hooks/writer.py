"""Turns calls and tensors into journal rows. It knows no framework, and decides nothing."""

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from probe.storage.journal import frames
from probe.storage.journal.writer import Journal
from probe.storage.summaries import Summary
from probe.worker_hooks import kernels
from probe.worker_hooks.calls import Call, CallContext, Site, Use
from probe.worker_hooks.capture.declared_shards import split_of
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.tensor_dumper import TensorDumper
from probe.worker_hooks.capture.triggers import Triggers
from probe.worker_hooks.config import Shards
from probe.worker_hooks.framework import RankInfo, Reader, TensorMeta, TensorStats
from probe.worker_hooks.kernels.statistics import UNREAD, Statistics, StatsFuture, is_finite
from probe.worker_hooks.policy import Policy

_NO_STORAGE = bytes(8)

_new_tuple = tuple.__new__  # a third of the cost of a named tuple's own constructor
_pack_call = frames.CALL.pack
_pack_head = frames.RECORD_HEAD.pack

Put = Callable[..., bool]
PutShared = Callable[[list[Use], Any], None]


class Written(NamedTuple):
    """A tensor whose record is in the journal."""

    seq: int
    tensor: Any
    stats: TensorStats


class Writer:
    """Writes the tables `calls` and `records`. Any thread may use it."""

    def __init__(
        self,
        journal: Journal,
        reader: Reader,
        policy: Policy,
        context: CallContext,
        dumper: TensorDumper,
        triggers: Triggers,
        find_rank: Callable[[], RankInfo | None],
        *,
        with_crc32: bool,
    ) -> None:
        self._journal = journal
        self._reader = reader
        self._policy = policy
        self._context = context
        self._dumper = dumper
        self._triggers = triggers
        self._find_rank = find_rank
        self._with_crc32 = with_crc32
        # Journals one tensor, and tells whether it is finite.
        self.put: Put = self.put_slowly
        # Reads one tensor once for several records.
        self.put_shared: PutShared = self.put_shared_slowly

    def use_fast_path(self, put: Put, put_shared: PutShared) -> None:
        """Take an adapter's faster versions. They must hand the tensors that they can't take to the present ones."""
        self.put = put
        self.put_shared = put_shared

    def begin(
        self, site: Site, phase: int, microbatch: int, stack: int, arguments: str | None = None, forward_call: int = -1
    ) -> Call:
        """Journal a call, inside whichever call this thread is in."""
        journal = self._journal
        parent = self._context.call
        seq = journal.next_seq()
        text = journal.arguments[arguments,] if arguments else 0
        parent_seq = parent.seq if parent else -1
        journal.calls.append(_pack_call(seq, parent_seq, forward_call, site.number, stack, text, microbatch, phase))
        return _new_tuple(Call, (seq, site, phase, microbatch, stack))

    def read(self, tensor: Any) -> TensorStats:
        """The statistics of a tensor or numpy array, as far as the policy wants them."""
        if isinstance(tensor, np.ndarray):
            return self._read_array(tensor)
        policy = self._policy
        if not policy.reads_values:
            return self.unread(tensor, "task structure")
        if policy.needs_values:
            return self._reader.read_now(tensor)
        return self._reader.read(tensor)

    def unread(self, tensor: Any, reason: str) -> TensorStats:
        """What stands in for the statistics of a tensor that must not be read."""
        return self._reader.describe(tensor, reason), UNREAD

    def record(
        self,
        call: Call,
        role: str,
        slot: str,
        tensor: Any,
        stats: TensorStats | None = None,
        site: Site | None = None,
        *,
        is_screened: bool = False,
    ) -> Written:
        """Journal one tensor of a call. A parameter has a `site` of its own. Screened `stats` have no hash."""
        journal = self._journal
        site = site or call.site
        declared = site.shards and site.shards.get(role)
        if declared and self._policy.reads_values and not is_screened and not isinstance(tensor, np.ndarray):
            stats = self._read_shard(tensor, declared)
        stats = stats or self.read(tensor)
        meta, packed = stats
        seq = journal.next_seq()

        storage = 0
        flags = frames.FLAG_SUMMARY | frames.FLAG_NO_HASH if is_screened else 0
        may_be_non_finite = isinstance(packed, StatsFuture) or not is_finite(packed)
        if may_be_non_finite and meta.device != "numpy":
            storage = self._reader.storage_id(tensor)
        has_checksum = self._with_crc32 and not meta.unread
        if has_checksum:
            flags |= frames.FLAG_CRC32
        if isinstance(tensor, self._reader.tensor_type):
            flags |= frames.GRAD_FLAGS[self._reader.requires_grad(tensor)]
        is_saved = site.is_saved and not meta.unread and self._dumper.has_room
        port = journal.ports[role, slot]
        meta_number = journal.layouts[meta]
        fields = (seq, call.seq, site.number, port, meta_number, call.microbatch, call.phase, flags)
        if (has_checksum or is_saved) and self._policy.saves_later and isinstance(packed, StatsFuture):
            finish = functools.partial(self._finish_from_copy, fields, storage, packed, is_saved)
            if self._dumper.to_array_later(tensor, finish):
                return Written(seq, tensor, stats)

        checksum = _crc32(self._dumper.to_array(tensor)) if has_checksum else 0
        head = _pack_head(*fields, checksum, storage)
        if isinstance(packed, StatsFuture):
            packed.then(functools.partial(self.append_late, (head,)))
        else:
            journal.records.append(head + packed)
            if may_be_non_finite:
                self._triggers.note(head, packed)
        if is_saved:
            self._dumper.save(seq, tensor)
        return Written(seq, tensor, stats)

    def _finish_from_copy(
        self, fields: tuple[int, ...], storage: int, packed: StatsFuture, is_saved: bool, array: np.ndarray[Any, Any]
    ) -> None:
        """The rest of `record`, once a device has copied the tensor out. `fields` are the first of its head."""
        head = _pack_head(*fields, _crc32(array) if self._with_crc32 else 0, storage)
        packed.then(functools.partial(self.append_late, (head,)))
        if is_saved:
            self._dumper.save_array(fields[0], array)

    def record_all(self, call: Call, role: str, found: SlotTensors) -> bool:
        """Journal several tensors of a call. Returns whether all were finite."""
        put = self.put
        is_all_finite = True
        for slot, tensor in found:
            is_all_finite &= put(call, role, slot, tensor)
        return is_all_finite

    def record_summary(self, call: Call, role: str, slot: str, meta: TensorMeta, summary: Summary) -> None:
        """Journal a tensor of which only another tool's statistics are known."""
        journal = self._journal
        numbers = (call.site.number, journal.ports[role, slot], journal.layouts[meta])
        head = _pack_head(
            journal.next_seq(), call.seq, *numbers, call.microbatch, call.phase, frames.FLAG_SUMMARY, 0, 0
        )
        journal.records.append(head + Statistics(*summary).pack())

    def append_late(self, heads: tuple[bytes, ...], packed: bytes) -> None:
        """Complete the records of a tensor whose statistics have come from a device."""
        append = self._journal.records.append
        # A head ends in the storage id, which only a non-finite tensor keeps.
        keeps_storage = not is_finite(packed)
        for head in heads:
            if keeps_storage:
                append(head + packed)
                self._triggers.note(head, packed)
            else:
                append(head[:-8] + _NO_STORAGE + packed)

    def put_slowly(self, call: Call, role: str, slot: str, tensor: Any, site: Site | None = None, /) -> bool:
        """The `put` that takes any tensor."""
        return is_finite(self.record(call, role, slot, tensor, None, site).stats[1])

    def put_shared_slowly(self, uses: Iterable[Use], tensor: Any, /) -> None:
        """The `put_shared` that takes any tensor."""
        stats = self.read(tensor)
        for call, role, slot in uses:
            self.record(call, role, slot, tensor, stats)

    def _read_array(self, array: np.ndarray[Any, Any]) -> TensorStats:
        meta = TensorMeta(array.dtype.name, array.shape, "numpy")
        if not self._policy.reads_values:
            return meta._replace(unread="task structure"), UNREAD
        packed = kernels.measure_array(array)
        if packed is None:
            return meta._replace(unread="not an array of numbers"), UNREAD
        return meta, packed

    def _read_shard(self, tensor: Any, declared: Shards) -> TensorStats:
        rank_info = self._find_rank() or RankInfo(0, 1)
        return self._reader.read_piece(tensor, split_of(declared, rank_info.rank, rank_info.world_size))


def _crc32(array: np.ndarray[Any, Any]) -> int:
    return zlib.crc32(array.tobytes())
