"""Turns what an adapter sees into journal rows. It knows no framework."""

import functools
import threading
import traceback
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from probe.storage import events
from probe.storage.journal import frames
from probe.storage.journal.writer import Journal
from probe.storage.layout import RankFiles
from probe.storage.manifest import redact
from probe.storage.schema import PHASES
from probe.storage.summaries import Summary
from probe.utils.globs import Patterns
from probe.utils.logs import get_logger
from probe.worker_hooks import kernels
from probe.worker_hooks.capture.communication import Communication
from probe.worker_hooks.capture.declared_shards import DeclaredShards, split_of
from probe.worker_hooks.capture.pytree import Found, PytreeWalker
from probe.worker_hooks.capture.stacks import Stacks
from probe.worker_hooks.capture.step_clock import StepClock
from probe.worker_hooks.capture.tensor_dumper import TensorDumper
from probe.worker_hooks.config import Capture, Shards
from probe.worker_hooks.framework import RankInfo, Reader, TensorMeta, TensorStats
from probe.worker_hooks.kernels.statistics import UNREAD, Statistics, StatsFuture, is_finite

logger = get_logger(__name__)

USER, FORWARD, RECOMPUTE, BACKWARD, CLIP, OPTIMIZER = range(len(PHASES))
MAX_FAILURES = 50
_FILTERS = ("include", "exclude", "save")

_NO_STORAGE = bytes(8)

_new_tuple = tuple.__new__  # a third of the cost of a named tuple's own constructor
_pack_call, _pack_head = frames.CALL.pack, frames.RECORD_HEAD.pack


class Site(NamedTuple):
    """A named place, and what the configuration wants of it."""

    number: int
    name: str
    module: str | None
    is_selected: bool
    is_saved: bool
    # By role, how its plain tensors are declared to be split.
    shards: dict[str, Shards] | None


class Call(NamedTuple):
    """`seq` is -1 for a call that is under way but not journalled."""

    seq: int
    site: Site
    phase: int
    microbatch: int
    stack: int


# A call, a role and a slot.
Use = tuple[Call, str, str]


class Thread(threading.local):
    """What the calling thread is inside of."""

    call: Call | None = None
    module: Call | None = None
    phase = USER
    # It runs an operator again for the self-check, which must leave no trace.
    is_aside = False


class SideEffectError(Exception):
    """What is being run again would reach beyond its own copies."""


class Written(NamedTuple):
    seq: int
    tensor: Any
    reading: TensorStats


class Recorder:
    def __init__(self, capture: Capture, reader: Reader, framework_folders: tuple[str, ...]) -> None:
        self.capture = capture
        self.reader = reader
        self.journal = Journal(capture.first_step)
        self.stacks = Stacks(self.journal, framework_folders)
        self.walker = PytreeWalker(reader)
        self.clock = StepClock(self.journal, capture.first_step, self._begin_step, self.fail)
        self.communication = Communication(self)
        self.keeper = TensorDumper(self)
        self.thread = Thread()
        self.microbatch = 0
        self.step_listeners: list[Callable[[], None]] = []
        # When a model's forward or a backward pass returns to the training code.
        self.after_pass: list[Callable[[], None]] = []
        # `is_on`: hooks follow the training. `is_active`: they also read tensors.
        self.is_on = True
        self.is_active = False
        self.in_scope = self._is_inside_scope = capture.scope is None
        self.holds_calls = False
        self.wants_inputs, self.wants_outputs = capture.side != "outputs", capture.side != "inputs"
        self.wants_forward, self.wants_backward = capture.direction != "backward", capture.direction != "forward"
        self.patterns = {name: Patterns(getattr(capture, name) or ()) for name in (*_FILTERS, "scope")}
        # By option, what the user has named and nothing has matched so far.
        self.unmatched = {option: each.unmatched for option, each in self.patterns.items()}
        self.raised_in: tuple[int, Call] | None = None
        self.shards = DeclaredShards(capture.shards)
        self.unmatched["shards"] = self.shards.unmatched
        self.find_place: Callable[[], RankInfo | None] = lambda: None
        # A process that does not know its rank by now is taken for a lone one.
        self.own_files: Callable[[], RankFiles]
        self._place: RankInfo | None = None
        self._num_pauses = 0
        self._reads_nothing = capture.task == "structure"
        self._sites: dict[tuple[str, str, str | None], Site] = {}
        self._said: set[str] = set()
        # `put` journals one tensor and tells whether it is finite. `put_shared` reads one once for several records.
        # An adapter may swap in native versions.
        self.put: Callable[..., bool] = self.put_slowly
        self.put_shared: Callable[[list[Use], Any], None] = self.put_shared_slowly
        self.refresh()

    def set_place(self, place: RankInfo) -> None:
        self._place = place
        self.refresh()

    def refresh(self) -> None:
        selected = self.clock.step in self.capture.steps and (not self._place or self._place.rank in self.capture.ranks)
        self.is_active = self.is_on and selected and not self._num_pauses

    def pause(self, change: int) -> None:
        self._num_pauses += change
        self.refresh()

    def enter_scope(self, is_inside: bool) -> None:
        self._is_inside_scope = is_inside
        self.in_scope = is_inside and not self.holds_calls

    def hold_calls(self, is_held: bool) -> None:
        """While they are held, no module or operator is recorded, and all else is."""
        self.holds_calls = is_held
        self.enter_scope(self._is_inside_scope)

    def site(self, kind: str, name: str, module: str | None = None) -> Site:
        site = self._sites.get(key := (kind, name, module))
        if site is None:
            include, exclude, save = (self.patterns[option].match(name, module) for option in _FILTERS)
            # What ties the ranks and the steps together is recorded unless it is excluded by name.
            is_optional = kind in ("module", "op", "parameter")
            is_selected = not exclude and (include or save or not self.capture.include or not is_optional)
            is_saved = save or self.capture.task == "tensor"
            shards = self.shards.by_role(kind, name)
            site = self._sites[key] = Site(self.journal.sites[key], name, module, is_selected, is_saved, shards)
        return site

    def begin(
        self, site: Site, phase: int, microbatch: int, stack: int, arguments: str | None = None, forward_call: int = -1
    ) -> Call:
        """Journal a call, inside whichever call this thread is in."""
        journal, parent = self.journal, self.thread.call
        seq = journal.next_seq()
        text = journal.arguments[arguments,] if arguments else 0
        parent_seq = parent.seq if parent else -1
        journal.calls.append(_pack_call(seq, parent_seq, forward_call, site.number, stack, text, microbatch, phase))
        return _new_tuple(Call, (seq, site, phase, microbatch, stack))

    def read(self, tensor: Any) -> TensorStats:
        if isinstance(tensor, np.ndarray):
            packed = None if self._reads_nothing else kernels.measure_array(tensor)
            unread = None if packed else "task structure" if self._reads_nothing else "not an array of numbers"
            return TensorMeta(tensor.dtype.name, tensor.shape, "numpy", unread=unread), packed or UNREAD
        if self._reads_nothing:
            return self.unread(tensor, "task structure")
        return self.reader.read_now(tensor) if self.keeper.needs_values else self.reader.read(tensor)

    def unread(self, tensor: Any, reason: str) -> TensorStats:
        return self.reader.describe(tensor, reason), UNREAD

    def record(
        self,
        call: Call,
        role: str,
        slot: str,
        tensor: Any,
        reading: TensorStats | None = None,
        site: Site | None = None,
    ) -> Written:
        """Journal one tensor of a call. A parameter has a `site` of its own."""
        journal, site = self.journal, site or call.site
        if site.shards and role in site.shards and not (self._reads_nothing or isinstance(tensor, np.ndarray)):
            rank, world_size, _ = self._place or self.find_place() or RankInfo(0, 1)
            reading = self.reader.read_piece(tensor, split_of(site.shards[role], rank, world_size))
        layout, packed = reading = reading or self.read(tensor)
        seq = journal.next_seq()
        flags = checksum = 0
        may_be_bad = isinstance(packed, StatsFuture) or not is_finite(packed)
        storage = self.reader.storage_id(tensor) if may_be_bad and layout.device != "numpy" else 0
        if self.capture.crc32 and not layout.unread:
            flags, checksum = frames.FLAG_CRC32, zlib.crc32(self.keeper.to_array(tensor).tobytes())
        port, layout_number = journal.ports[role, slot], journal.layouts[layout]
        head = _pack_head(
            seq, call.seq, site.number, port, layout_number, call.microbatch, call.phase, flags, checksum, storage
        )
        if isinstance(packed, StatsFuture):
            packed.then(functools.partial(self.append_late, (head,)))
        else:
            journal.records.append(head + packed)
        if site.is_saved and not layout.unread:
            self.keeper.save(seq, tensor)
        return Written(seq, tensor, reading)

    def record_summary(self, call: Call, role: str, slot: str, layout: TensorMeta, summary: Summary) -> None:
        journal = self.journal
        numbers = (call.site.number, journal.ports[role, slot], journal.layouts[layout])
        head = _pack_head(
            journal.next_seq(), call.seq, *numbers, call.microbatch, call.phase, frames.FLAG_SUMMARY, 0, 0
        )
        journal.records.append(head + Statistics(*summary).pack())

    def append_late(self, heads: tuple[bytes, ...], packed: bytes) -> None:
        """A head ends in the storage id, which only a non-finite tensor keeps."""
        append, has_storage = self.journal.records.append, not is_finite(packed)
        for head in heads:
            append(head + packed if has_storage else head[:-8] + _NO_STORAGE + packed)

    def put_slowly(self, call: Call, role: str, slot: str, tensor: Any, site: Site | None = None, /) -> bool:
        return is_finite(self.record(call, role, slot, tensor, None, site).reading[1])

    def put_shared_slowly(self, uses: Iterable[Use], tensor: Any, /) -> None:
        reading = self.read(tensor)
        for call, role, slot in uses:
            self.record(call, role, slot, tensor, reading)

    def record_all(self, call: Call, role: str, found: Found) -> bool:
        """Returns whether all was finite."""
        put, is_all_finite = self.put, True
        for slot, tensor in found:
            is_all_finite &= put(call, role, slot, tensor)
        return is_all_finite

    def phase(self, is_in_backward: bool) -> int:
        """Of what the calling thread does now."""
        inside = self.thread.module
        if is_in_backward:
            return RECOMPUTE if inside is not None and inside.phase == RECOMPUTE else BACKWARD
        return inside.phase if inside is not None else self.thread.phase

    def end_pass(self) -> None:
        try:
            for action in self.after_pass:
                action()
        except Exception as error:
            self.fail("the overflow flag", error)

    def warn_of_unseen_updates(self, num_backwards: int) -> None:
        message = f"{num_backwards} backward passes ran and no update was seen, so they count as one step"
        self.warn("updates", f"{message}. If the job does update, call probe.step() after each update")

    def note_raised(self, error: BaseException, call: Call) -> None:
        """Remember the innermost call that an exception came out of."""
        if self.raised_in is None or self.raised_in[0] != id(error):
            self.raised_in = (id(error), call)

    def warn(self, topic: str, message: str, **details: str) -> None:
        """Say once, on stderr and in the run, that something is not being recorded."""
        if self.tell(topic, message):
            texts: dict[str, Any] = {name: redact(value) for name, value in (details | {"message": message}).items()}
            self.journal.event(events.NotRecorded(topic, lost_collectives=topic.endswith(" calls"), **texts))

    def tell(self, topic: str, message: str) -> bool:
        """Say it on stderr, if it is new."""
        is_new = topic not in self._said and len(self._said) < MAX_FAILURES
        if is_new:
            self._said.add(topic)
            logger.warning(message)
        return is_new

    def fail(self, what: str, error: Exception) -> None:
        """A hook failed. The training must go on, so this is all that comes of it."""
        if what not in self._said:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            message = f"records of {what} are missing, because probe failed to take them ({reason})"
            self.warn(what, message, traceback="".join(traceback.format_exception(error))[-4000:])

    def _begin_step(self) -> None:
        self.microbatch = 0
        self.refresh()
        for listener in self.step_listeners:
            listener()
