"""Measures tensors on their own device and stream, into pages that are copied out once a step. The host never waits."""

import contextlib
import functools
import importlib.util
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch

from probe.utils.logs import get_logger
from probe.worker_hooks.kernels.operators import NUM_FLOATS, NUM_INTEGERS, packed_rows
from probe.worker_hooks.kernels.statistics import Measurement, StatsFuture
from probe.worker_hooks.own_code import waits_for_device
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.device_rows import Piece, Rows, add_with_operators, chunks, measure_host_piece
from probe.worker_hooks.torch.device.host_copies import HostCopies, OnArrival, to_host
from probe.worker_hooks.torch.device.tiling import LaunchPlan

if TYPE_CHECKING:
    from probe.worker_hooks.torch.device.triton_launches import TritonLaunches

logger = get_logger(__name__)

T = TypeVar("T")

ROWS_PER_PAGE = 4096
# The kinds of device that have streams and events. Tensors on others are copied to the host to be read.
STREAMED = ("cuda", "npu", "xpu")
WITH_TRITON = ("cuda",)
WITHOUT_FLOAT64 = ("npu", "xpu")
# These have no kernel of ours. A copy to the host is one launch, where plain operators take 130 for each chunk.
MEASURED_ON_HOST = ("npu",)
# The copies that have not arrived take at most this much pinned memory. Large tensors leave a quarter to small ones.
MAX_COPIED_BYTES = 1 << 30
MAX_SMALL_BYTES = 1 << 20

# Where a row's statistics go: to a callback, or to the heads of the records that they complete.
Receiver = Callable[[bytes], object] | tuple[bytes, ...]
AppendRecords = Callable[[tuple[bytes, ...], bytes], None]
Shield = Callable[[torch.device], contextlib.AbstractContextManager[object]]


@dataclass(eq=False)
class Page:
    """A buffer of rows that one stream fills, and that is then copied to the host as a whole."""

    device: torch.device
    stream: Any
    stream_handle: Any
    # None until the first row is needed.
    rows: Rows | None = None
    # The addresses of the first row.
    floats_address: int = 0
    integers_address: int = 0
    # By row.
    receivers: list[Receiver] = field(default_factory=list)
    numels: list[int] = field(default_factory=list)
    # The rows that wait for a shared launch. Plain tuples, since one is made for each tensor.
    unlaunched: list[tuple[int, torch.Tensor, LaunchPlan]] = field(default_factory=list)
    copies: HostCopies = field(default_factory=HostCopies)
    # Completes when the copy to the host has.
    event: Any = None
    # The copy could not be started.
    is_lost: bool = False

    def target(self, row: int) -> tuple[int, int]:
        """The addresses of a row's floats and of its integers."""
        return self.floats_address + 8 * NUM_FLOATS * row, self.integers_address + 8 * NUM_INTEGERS * row


class _LaunchSharing(threading.local):
    """Whether this thread is inside `DeviceReader.sharing_launches`."""

    is_on = False

    def __init__(self) -> None:
        self.launches: dict[Callable[[], None], None] = {}


def enqueued_so_far(device: torch.device) -> Any:
    """An event after all that the device's current stream has been given."""
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(module.current_stream(device))
    return event


def current_stream_id(device: torch.device) -> int:
    """A key for the stream. Hashing an NPU's stream itself makes the host wait until its task queue is empty."""
    return getattr(torch.get_device_module(device).current_stream(device), "stream_id", 0)


class DeviceReader:
    """Takes the statistics of tensors on accelerators, with the Triton kernel, from copies or with plain operators.

    A page is open while rows are added to it, in flight after `start_copy`, and delivered by `collect`.
    Any thread may use the reader.
    """

    def __init__(self) -> None:
        self.triton_failure: Exception | None = None
        self._append_records: AppendRecords = lambda heads, packed: None
        # Around our own operators, which must not touch the device's overflow flag.
        self.preserving_overflow_flag: Shield = contextlib.nullcontext
        self._open: dict[Any, Page] = {}
        self._in_flight: list[Page] = []
        # The first is held across launches, which may block. The second is held only across queries.
        self._lock = threading.RLock()
        self._query_lock = threading.RLock()
        self._is_copy_requested = False
        self._sharing = _LaunchSharing()
        self._is_suspended = False

    @functools.cached_property
    def _triton(self) -> "TritonLaunches | None":
        if importlib.util.find_spec("triton") is None:
            return None
        try:
            from probe.worker_hooks.torch.device.triton_launches import TritonLaunches
        except Exception as error:
            self._give_up_triton(error)
            return None
        return TritonLaunches()

    def deliver_to(self, append_records: AppendRecords) -> None:
        """`append_records` gets the heads of records, and the statistics that complete them."""
        self._append_records = append_records

    def shield_with(self, preserving_overflow_flag: Shield) -> None:
        """Set the context that keeps our own operators from touching a device's overflow flag."""
        self.preserving_overflow_flag = preserving_overflow_flag

    def is_capturing(self, tensor: torch.Tensor) -> bool:
        """Whether the capture of a graph forbids measuring this tensor now."""
        if compat.is_cuda(tensor):
            return self._is_suspended or compat.is_capturing_cuda_graph()
        return self._is_suspended and not tensor.is_cpu

    def set_capturing(self, is_capturing: bool) -> None:
        """Stop or resume all use of the device, around the capture of a CUDA graph.

        Even a query of an event, on any thread, would make the capture fail.
        """
        with self._lock, self._query_lock:
            self._is_suspended = is_capturing

    def is_capturing_on(self, device: torch.device) -> bool:
        return self._is_suspended or (device.type == "cuda" and compat.is_capturing_cuda_graph())

    def query(self, device: torch.device, ask: Callable[[], T]) -> T | Literal[False]:
        """Ask the device what needs no waiting, from any thread. False during a capture."""
        with self._query_lock:
            if self._is_suspended:
                return False
            with _on_device(device):
                return ask()

    def measure(self, pieces: list[Piece]) -> StatsFuture:
        """Start measuring a tensor that is not empty, given in pieces."""
        future = StatsFuture()
        if len(pieces) == 1:
            plan = self.plan(pieces[0])
            if plan is not None:
                self._add(pieces[0], plan, future.set_result)
                return future
        self._add_parts(pieces, future)
        return future

    def plan(self, piece: Piece) -> LaunchPlan | None:
        """How to launch the Triton kernel for a piece, or None if the kernel can't take it."""
        if self.triton_failure is not None or piece.tensor.device.type not in WITH_TRITON:
            return None
        if self._triton is None:
            return None
        return self._triton.plan(piece)

    def add_planned(self, tensor: torch.Tensor, address: int, plan: LaunchPlan, receiver: Receiver) -> bool:
        """Measure a tensor into a new row. Returns False, and delivers nothing, if Triton can't be used now."""
        if self.triton_failure is not None or self.is_capturing(tensor):
            return False
        with self._lock:
            page = self._page_with_row_for(tensor)
            row = len(page.receivers)
            page.receivers.append(())  # a row whose launch fails goes to nobody
            page.numels.append(plan.numel)
            if plan.can_share_launch and self._sharing.is_on:
                page.unlaunched.append((row, tensor, plan))
            elif not self._launch_one(page, plan, address, row):
                return False
            page.receivers[row] = receiver
        return True

    def copy_out(self, tensor: torch.Tensor, on_arrival: OnArrival) -> bool:
        """Start copying a tensor to the host. Returns False, and does nothing, if there is no room for it."""
        limit = MAX_COPIED_BYTES if tensor.nbytes <= MAX_SMALL_BYTES else MAX_COPIED_BYTES * 3 // 4
        with self._lock, compat.unobserved():
            pages = [*self._open.values(), *self._in_flight]
            if tensor.nbytes + sum(page.copies.num_bytes for page in pages) > limit:
                return False
            copies = self._page_for(tensor).copies
            if self._sharing.is_on:
                copies.queue(tensor, on_arrival)
            else:
                copies.send(tensor, on_arrival)
        return True

    def copy_out_result(self, result: torch.Tensor, on_arrival: OnArrival) -> None:
        """As `copy_out`, for a scalar that we have computed. Nothing writes to it, so it waits for a shared launch."""
        with self._lock:
            self._page_for(result).copies.queue(result, on_arrival)

    @property
    def is_sharing_launches(self) -> bool:
        return self._sharing.is_on

    def before_shared_launch(self, launch: Callable[[], None]) -> None:
        """Have `launch` called at the end of this thread's `sharing_launches`."""
        self._sharing.launches[launch] = None

    @contextlib.contextmanager
    def sharing_launches(self) -> Iterator[None]:
        """Measure the tensors of this block in a few launches at its end. Nothing may write to them until then."""
        self._sharing.is_on = True
        try:
            yield
        finally:
            self._sharing.is_on = False
            try:
                while self._sharing.launches:
                    self._sharing.launches.popitem()[0]()
            finally:
                if self._open:
                    with self._lock:
                        for page in list(self._open.values()):
                            self._launch_shared(page)

    def request(self) -> list[Page]:
        """Have the next `poll` copy out all that has been measured. Returns the pages with that."""
        # In this order, since a page only moves from the first to the second.
        pages = list(self._open.values())
        self._is_copy_requested |= bool(pages)
        return pages + self._in_flight

    def poll(self) -> None:
        """It does nothing while another thread is launching, which may be stuck there."""
        if (self._open or self._in_flight) and self._lock.acquire(blocking=False):
            try:
                if self._is_copy_requested and not self._is_suspended:
                    self.start_copy()
                self.collect()
            finally:
                self._lock.release()

    def start_copy(self) -> None:
        """Start copying out all that has been measured."""
        self._is_copy_requested = False
        if self._open or self._in_flight:
            with self._lock:
                while self._open and not self._is_suspended:
                    oldest = next(iter(self._open))
                    self._send(oldest)

    @waits_for_device
    def collect(self, *, wait: bool = False) -> None:
        """Hand on the statistics of the pages that have arrived."""
        for page in list(self._in_flight):
            if wait and page.event is not None and not self._is_suspended:
                page.event.synchronize()  # without the lock: the device may be stuck, and that must still be reported
            with self._lock:
                if page in self._in_flight and page.event is not None and self.query(page.device, page.event.query):
                    self._in_flight.remove(page)
                    with compat.unobserved():
                        self._deliver_page(page)

    def has_collected(self, pages: list[Page]) -> bool:
        """Whether the statistics of all these pages have been handed on."""
        return not any(page.receivers or page.copies for page in pages)

    def has_lost(self, pages: list[Page]) -> bool:
        return any(page.is_lost for page in pages)

    def _add_parts(self, pieces: list[Piece], future: StatsFuture) -> None:
        """Measure a tensor in several parts, whose statistics are combined on the host."""
        with compat.unobserved(), self.preserving_overflow_flag(pieces[0].tensor.device):
            measurement = Measurement(future, [piece.tensor.numel() for piece in pieces])
            for index, piece in enumerate(pieces):
                receiver = functools.partial(measurement.set_part, index)
                plan = self.plan(piece)
                if plan is not None:
                    self._add(piece, plan, receiver)
                elif not self._add_copy(piece, receiver):
                    self._add_chunks(chunks(piece), receiver)

    def _add_copy(self, piece: Piece, receiver: Callable[[bytes], object]) -> bool:
        if piece.tensor.device.type not in MEASURED_ON_HOST:
            return False
        positions = piece[1:]
        return self.copy_out(piece.tensor, lambda copy: receiver(measure_host_piece(Piece(copy, *positions))))

    def _add_chunks(self, parts: list[Piece], receiver: Callable[[bytes], object]) -> None:
        future = StatsFuture()
        future.then(receiver)
        measurement = Measurement(future, [chunk.tensor.numel() for chunk in parts])
        for index, chunk in enumerate(parts):
            self._add(chunk, None, functools.partial(measurement.set_part, index))

    def _add(self, piece: Piece, plan: LaunchPlan | None, receiver: Receiver) -> None:
        tensor = piece.tensor
        if plan is None:
            with self._lock:
                page = self._page_with_row_for(tensor)
                assert page.rows is not None
                row = len(page.receivers)
                page.receivers.append(())
                page.numels.append(tensor.numel())
                add_with_operators(page.rows, row, piece)
                page.receivers[row] = receiver
        elif not self.add_planned(tensor, compat.data_address(tensor), plan, receiver):
            self._redo_with_operators(piece, receiver)

    def _page_with_row_for(self, tensor: torch.Tensor) -> Page:
        page = self._page_for(tensor)
        if page.rows is None:
            with compat.unobserved():
                page.rows = rows = _blank_rows(page.device)
                page.floats_address = rows.floats.data_ptr()
                page.integers_address = rows.integers.data_ptr()
        return page

    def _page_for(self, tensor: torch.Tensor) -> Page:
        """The open page of the tensor's current stream, with room for a row."""
        device = tensor.device
        handle = compat.cuda_stream_handle(device.index) if compat.is_cuda(tensor) else current_stream_id(device)
        key = (device, handle)
        page = self._open.get(key)
        if page is not None and len(page.receivers) == ROWS_PER_PAGE:
            self._send(key)
            return self._page_for(tensor)
        if page is None:
            stream = torch.get_device_module(device).current_stream(device)
            page = self._open[key] = Page(device, stream, handle)
        return page

    def _launch_one(self, page: Page, plan: LaunchPlan, address: int, row: int) -> bool:
        assert self._triton is not None
        try:
            if page.device.index is None or page.device.index == compat.current_cuda_device():
                self._triton.add_one(plan, address, page.target(row), page.stream_handle)
            else:
                with _on_stream_of(page):
                    self._triton.add_one(plan, address, page.target(row), page.stream_handle)
        except Exception as error:
            self._give_up_triton(error)
            return False
        return True

    def _launch_shared(self, page: Page) -> None:
        if page.copies:
            with compat.unobserved(), _on_stream_of(page):
                page.copies.send_queued()
        waiting = page.unlaunched
        page.unlaunched = []
        if not waiting or self._triton is None:
            return
        with compat.unobserved(), _on_stream_of(page):
            try:
                launches = [(tensor, plan, page.target(row)) for row, tensor, plan in waiting]
                self._triton.add_many(launches, page.stream_handle)
            except Exception as error:
                self._give_up_triton(error)
                for row, tensor, plan in waiting:
                    receiver = page.receivers[row]
                    page.receivers[row] = ()
                    self._redo_with_operators(Piece(tensor, plan.first_position, plan.position_strides), receiver)

    def _give_up_triton(self, error: Exception) -> None:
        """Use plain operators from now on. Most often, there is no C compiler for Triton's launcher."""
        if self.triton_failure is None:
            self.triton_failure = error
            last_line = str(error).strip().rpartition("\n")[2]
            reason = f"{type(error).__name__}: {last_line[:200]}"
            logger.warning(f"Triton failed ({reason}). Plain operators take the same records, much more slowly")

    def _redo_with_operators(self, piece: Piece, receiver: Receiver) -> None:
        future = StatsFuture()
        if isinstance(receiver, tuple):
            future.then(functools.partial(self._append_records, receiver))
        else:
            future.then(receiver)
        self._add_parts([piece], future)

    def _send(self, key: Any) -> None:
        """Start copying the used rows of an open page to the host."""
        page = self._open[key]
        self._in_flight.append(page)
        del self._open[key]
        try:
            self._launch_shared(page)
            with compat.unobserved(), _on_stream_of(page):
                if page.rows is not None:
                    page.rows = _copy_to_host(page.rows, len(page.receivers))
                page.event = enqueued_so_far(page.device)
        finally:
            if page.event is None:  # no commit may wait for it
                self._in_flight.remove(page)
                page.is_lost = True
                page.copies.clear()
                page.receivers = []

    def _deliver_page(self, page: Page) -> None:
        if page.rows is not None:
            self._deliver_rows(page, page.rows)
        page.copies.deliver()

    def _deliver_rows(self, page: Page, rows: Rows) -> None:
        packed = packed_rows(rows.floats.numpy(), rows.integers.numpy(), page.numels)
        content = packed.tobytes()
        size = packed[0].nbytes
        for start, receiver in zip(range(0, len(content), size), page.receivers, strict=True):
            if isinstance(receiver, tuple):
                self._append_records(receiver, content[start : start + size])
            else:
                receiver(content[start : start + size])
        # Pinned memory goes back now: freeing it records an event, which must not happen during a capture.
        page.rows = None
        page.receivers = []


@contextlib.contextmanager
def _on_stream_of(page: Page) -> Iterator[None]:
    with _on_device(page.device), torch.get_device_module(page.device).stream(page.stream):
        yield


def _on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Without it, a call from another thread could make a context on the first device."""
    return contextlib.nullcontext() if device.index is None else torch.get_device_module(device).device(device)


def _copy_to_host(rows: Rows, num_rows: int) -> Rows:
    """Enqueue a copy of the first rows, which does not make the host wait."""
    return Rows(to_host(rows.floats[:num_rows]), to_host(rows.integers[:num_rows]))


def _blank_rows(device: torch.device) -> Rows:
    dtype = torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64
    with torch.inference_mode(False):
        floats = torch.zeros(ROWS_PER_PAGE, NUM_FLOATS, dtype=dtype, device=device)
        # The minimum, the maximum and the scale.
        for column, value in ((0, math.inf), (1, -math.inf), (4, 1.0)):
            floats[:, column].fill_(value)
        return Rows(floats, torch.zeros(ROWS_PER_PAGE, NUM_INTEGERS, dtype=torch.int64, device=device))
