"""Measures tensors on their own device and stream, into pages that are copied out once a step. The host never waits."""

import contextlib
import functools
import importlib.util
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from probe.utils.logs import get_logger
from probe.worker_hooks.kernels.operators import NUM_FLOATS, NUM_INTEGERS, packed_rows
from probe.worker_hooks.kernels.statistics import Measurement, StatsFuture
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.device_rows import Piece, Rows, add_with_operators, chunks

logger = get_logger(__name__)

if TYPE_CHECKING:
    from probe.worker_hooks.torch.device.triton_launches import Plan, TritonLaunches

ROWS_PER_PAGE = 4096
# The kinds of device that have streams and events. Tensors on others are copied to the host to be read.
STREAMED = ("cuda", "npu", "xpu")
WITH_TRITON = ("cuda",)
WITHOUT_FLOAT64 = ("npu", "xpu")

# What takes a row's statistics: a function, or the heads of the records that they complete.
Taker = Callable[[bytes], object] | tuple[bytes, ...]


@dataclass(eq=False)
class Page:
    device: torch.device
    stream: Any
    handle: Any
    rows: Rows
    # The addresses of the first row.
    floats: int
    integers: int
    # By row.
    takers: list[Taker] = field(default_factory=list)
    numels: list[int] = field(default_factory=list)
    unlaunched: list[tuple[int, torch.Tensor, "Plan"]] = field(default_factory=list)
    event: Any = None

    def target(self, row: int) -> tuple[int, int]:
        return self.floats + 8 * NUM_FLOATS * row, self.integers + 8 * NUM_INTEGERS * row


class Batching(threading.local):
    is_on = False


def enqueued_so_far(device: torch.device) -> Any:
    """An event after all that the device's current stream has been given."""
    module = torch.get_device_module(device)
    event = module.Event()
    event.record(module.current_stream(device))
    return event


class DeviceReader:
    def __init__(self) -> None:
        self.triton_failure: Exception | None = None
        self._append_records: Callable[[tuple[bytes, ...], bytes], None] = lambda heads, packed: None
        # Around our own operators, which must not touch the device's overflow flag.
        self.shielded: Callable[[torch.device], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._open: dict[Any, Page] = {}
        self._sent: list[Page] = []
        self._lock = threading.RLock()
        self._batching = Batching()
        self._is_still = False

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

    def deliver_to(self, append_records: Callable[[tuple[bytes, ...], bytes], None]) -> None:
        """`append_records` gets the heads of records, and the statistics that complete them."""
        self._append_records = append_records

    def shield_with(self, shielded: Callable[[torch.device], contextlib.AbstractContextManager[object]]) -> None:
        """For a device with an overflow flag."""
        self.shielded = shielded

    def is_capturing(self, tensor: torch.Tensor) -> bool:
        if tensor.is_cuda:
            return self._is_still or compat.is_capturing_cuda_graph()
        return self._is_still and not tensor.is_cpu

    def keep_still(self, is_still: bool) -> None:
        """While a CUDA graph is captured, even a query of an event, on any thread, would make the capture fail."""
        with self._lock:
            self._is_still = is_still

    def progress_of(self, device: torch.device) -> Callable[[], bool] | None:
        """Tells whether the current stream has done what it has been given so far."""
        if self._is_still or (device.type == "cuda" and compat.is_capturing_cuda_graph()):
            return None
        return self.safely(enqueued_so_far(device).query)

    def safely(self, query: Callable[[], bool]) -> Callable[[], bool]:
        """A query of the device that any thread may make at any time."""
        return functools.partial(self._has_passed, query)

    def measure(self, pieces: list[Piece]) -> StatsFuture:
        """Of a tensor that is not empty, given in pieces."""
        future = StatsFuture()
        if len(pieces) == 1 and (plan := self.plan(pieces[0])):
            self._add(pieces[0], plan, future.keep)
        else:
            self._add_parts(pieces, future)
        return future

    def plan(self, piece: Piece) -> "Plan | None":
        """None if the Triton kernel can't take the piece."""
        may_use = self.triton_failure is None and piece.tensor.device.type in WITH_TRITON
        return self._triton.plan(piece) if may_use and self._triton else None

    def add_planned(self, tensor: torch.Tensor, address: int, plan: "Plan", take: Taker) -> bool:
        """False, with nothing done, if Triton can't be used now."""
        if self.triton_failure is not None or self.is_capturing(tensor):
            return False
        with self._lock:
            page = self._page_for(tensor)
            row = len(page.takers)
            page.takers.append(())
            page.numels.append(plan.numel)
            if plan.can_share_launch and self._batching.is_on:
                page.unlaunched.append((row, tensor, plan))
            elif not self._launch_one(page, plan, address, row):
                return False
            page.takers[row] = take
        return True

    @contextlib.contextmanager
    def sharing_launches(self) -> Iterator[None]:
        """Nothing may write to the tensors that are measured inside this block."""
        self._batching.is_on = True
        try:
            yield
        finally:
            self._batching.is_on = False
            if self._open:
                with self._lock:
                    for page in list(self._open.values()):
                        self._launch_shared(page)

    def start_copy(self) -> list[Page]:
        """Start copying out all that has been measured. Returns the pages that are on their way."""
        if self._open:
            with self._lock:
                while self._open and not self._is_still:
                    self._send(self._open.pop(next(iter(self._open))))
        return [*self._sent, *self._open.values()]

    def collect(self, *, wait: bool = False) -> None:
        """Hand on the statistics of the pages that have arrived."""
        for page in list(self._sent):
            if wait and not self._is_still:
                page.event.synchronize()  # without the lock: the device may be stuck, and that must still be reported
            with self._lock:
                if page in self._sent and self._has_passed(page.event.query):
                    self._sent.remove(page)
                    with compat.unobserved():
                        self._deliver_page(page)

    def has_collected(self, pages: list[Page]) -> bool:
        return not any(page.takers for page in pages)

    def _has_passed(self, query: Callable[[], bool]) -> bool:
        with self._lock:
            return not self._is_still and query()

    def _add_parts(self, pieces: list[Piece], future: StatsFuture) -> None:
        with compat.unobserved(), self.shielded(pieces[0].tensor.device):
            parts: list[tuple[Piece, Plan | None]] = []
            for piece in pieces:
                plan = self.plan(piece)
                parts += [(piece, plan)] if plan else [(chunk, None) for chunk in chunks(piece)]
            measurement = Measurement(future, [piece.tensor.numel() for piece, _ in parts])
            for index, (piece, plan) in enumerate(parts):
                self._add(piece, plan, functools.partial(measurement.keep, index))

    def _add(self, piece: Piece, plan: "Plan | None", take: Taker) -> None:
        tensor = piece.tensor
        if plan is None:
            with self._lock:
                page = self._page_for(tensor)
                row = len(page.takers)
                page.takers.append(())
                page.numels.append(tensor.numel())
                add_with_operators(page.rows, row, piece)
                page.takers[row] = take
        elif not self.add_planned(tensor, compat.data_address(tensor), plan, take):
            self._redo_with_operators(piece, take)

    def _page_for(self, tensor: torch.Tensor) -> Page:
        device = tensor.device
        if tensor.is_cuda:
            handle = compat.cuda_stream_handle(device.index)
        else:
            handle = torch.get_device_module(device).current_stream(device)
        page = self._open.get(key := (device, handle))
        if page is not None and len(page.takers) == ROWS_PER_PAGE:
            self._send(self._open.pop(key))
            return self._page_for(tensor)
        if page is None:
            with compat.unobserved():
                rows, stream = _blank_rows(device), torch.get_device_module(device).current_stream(device)
                addresses = rows.floats.data_ptr(), rows.integers.data_ptr()
                page = self._open[key] = Page(device, stream, handle, rows, *addresses)
        return page

    def _launch_one(self, page: Page, plan: "Plan", address: int, row: int) -> bool:
        assert self._triton is not None
        try:
            if page.device.index is None or page.device.index == compat.current_cuda_device():
                self._triton.add_one(plan, address, page.target(row), page.handle)
            else:
                with _on_stream_of(page):
                    self._triton.add_one(plan, address, page.target(row), page.handle)
        except Exception as error:
            self._give_up_triton(error)
            return False
        return True

    def _launch_shared(self, page: Page) -> None:
        waiting, page.unlaunched = page.unlaunched, []
        if not waiting or self._triton is None:
            return
        with compat.unobserved(), _on_stream_of(page):
            try:
                self._triton.add_many([(tensor, plan, page.target(row)) for row, tensor, plan in waiting], page.handle)
            except Exception as error:
                self._give_up_triton(error)
                for row, tensor, plan in waiting:
                    take, page.takers[row] = page.takers[row], ()
                    self._redo_with_operators(Piece(tensor, *plan.positions), take)

    def _give_up_triton(self, error: Exception) -> None:
        """Most often, there is no C compiler for its launcher."""
        if self.triton_failure is None:
            self.triton_failure = error
            reason = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
            logger.warning(f"Triton failed ({reason}). Plain operators take the same records, much more slowly")

    def _redo_with_operators(self, piece: Piece, take: Taker) -> None:
        future = StatsFuture()
        future.then(functools.partial(self._append_records, take) if isinstance(take, tuple) else take)
        self._add_parts([piece], future)

    def _send(self, page: Page) -> None:
        self._launch_shared(page)
        with compat.unobserved(), _on_stream_of(page):
            used = [each[: len(page.takers)] for each in page.rows]
            is_pinned = page.device.type != "cpu"
            hosts = [torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=is_pinned) for each in used]
            page.rows = Rows(*(host.copy_(each, non_blocking=True) for host, each in zip(hosts, used, strict=True)))
            page.event = enqueued_so_far(page.device)
        self._sent.append(page)

    def _deliver_page(self, page: Page) -> None:
        packed = packed_rows(page.rows.floats.numpy(), page.rows.integers.numpy(), page.numels)
        content, size = packed.tobytes(), packed[0].nbytes
        for start, take in zip(range(0, len(content), size), page.takers, strict=True):
            if isinstance(take, tuple):
                self._append_records(take, content[start : start + size])
            else:
                take(content[start : start + size])
        # Pinned memory goes back now: freeing it records an event, which must not happen during a capture.
        page.takers, page.rows = [], Rows(torch.empty(0), torch.empty(0))


@contextlib.contextmanager
def _on_stream_of(page: Page) -> Iterator[None]:
    device, module = page.device, torch.get_device_module(page.device)
    with module.device(device) if device.index is not None else contextlib.nullcontext(), module.stream(page.stream):
        yield


def _blank_rows(device: torch.device) -> Rows:
    dtype = torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64
    with torch.inference_mode(False):
        floats = torch.zeros(ROWS_PER_PAGE, NUM_FLOATS, dtype=dtype, device=device)
        for column, value in ((0, math.inf), (1, -math.inf), (4, 1.0)):
            floats[:, column].fill_(value)
        return Rows(floats, torch.zeros(ROWS_PER_PAGE, NUM_INTEGERS, dtype=torch.int64, device=device))
