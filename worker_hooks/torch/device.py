"""Measures tensors on their own device and stream, into pages that are copied out once a step. The host never waits."""

import contextlib
import functools
import importlib.util
import math
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..kernels.statistics import Promise, combine
from . import private
from .device_kernels import NUM_FLOATS, NUM_INTEGERS, Piece, Rows, TritonKernels, add_with_operators, chunks

ROWS_PER_PAGE = 4096
# The kinds of device that have streams and events. Tensors on others are copied to the host to be read.
STREAMED = ("cuda", "npu", "xpu")
WITH_TRITON = ("cuda",)
WITHOUT_FLOAT64 = ("npu", "xpu")


@dataclass(eq=False)
class Measurement:
    promise: Promise
    num_missing: int
    parts: list[tuple[bytes, int]] = field(default_factory=list)


@dataclass(eq=False)
class Page:
    stream: Any
    rows: Rows
    # By row: whose it is, and its number of elements.
    owners: list[tuple[Measurement, int]] = field(default_factory=list)
    unlaunched: list[tuple[int, Piece]] = field(default_factory=list)
    event: Any = None


def enqueued_so_far(device: torch.device) -> Any:
    """An event after all that the device's current stream has been given."""
    module = torch.get_device_module(device)
    event = module.Event()
    event.record(module.current_stream(device))
    return event


class DeviceReader:
    def __init__(self) -> None:
        self.triton_failure: Exception | None = None
        self._open: dict[Any, Page] = {}
        self._sent: list[Page] = []
        self._lock = threading.RLock()
        self._batching = threading.local()

    @functools.cached_property
    def _triton(self) -> TritonKernels | None:
        return TritonKernels() if importlib.util.find_spec("triton") else None

    def measure(self, pieces: list[Piece]) -> Promise:
        """Of a tensor that is not empty, given in pieces. Call it under `private.unobserved`."""
        device = pieces[0].tensor.device
        triton = self._triton if device.type in WITH_TRITON and self.triton_failure is None else None
        fused = [piece for piece in pieces if triton and triton.can_take(piece)]
        plain = [chunk for piece in pieces if not any(piece is each for each in fused) for chunk in chunks(piece)]
        measurement = Measurement(Promise(), len(fused) + len(plain))
        with self._lock:
            for piece in fused:
                page, row = self._reserve(measurement, piece)
                page.unlaunched.append((row, piece))
                if not getattr(self._batching, "is_on", False):
                    self._launch(page)
            for chunk in plain:
                page, row = self._reserve(measurement, chunk)
                add_with_operators(page.rows, row, chunk)
        return measurement.promise

    @contextlib.contextmanager
    def sharing_launches(self) -> Iterator[None]:
        """Nothing may write to the tensors that are measured inside this block."""
        self._batching.is_on = True
        try:
            yield
        finally:
            self._batching.is_on = False
            if self._open:
                with self._lock, private.unobserved():
                    for page in self._open.values():
                        self._launch(page)

    def send_off(self) -> list[Page]:
        """Start copying out all that has been measured. Returns the pages that are on their way."""
        if self._open:
            with self._lock, private.unobserved():
                for key in list(self._open):
                    self._send(self._open.pop(key))
        return list(self._sent)

    def collect(self, *, wait: bool = False) -> None:
        """Keep the promises whose pages have arrived."""
        with self._lock if self._sent else contextlib.nullcontext():
            for page in list(self._sent):
                if wait:
                    page.event.synchronize()
                if page.event.query():
                    self._sent.remove(page)
                    with private.unobserved():
                        _keep_promises(page)

    def has_collected(self, pages: list[Page]) -> bool:
        return not any(page in self._sent for page in pages)

    def _reserve(self, measurement: Measurement, piece: Piece) -> tuple[Page, int]:
        device = piece.tensor.device
        stream = torch.get_device_module(device).current_stream(device)
        page = self._open.get(key := (device, stream))
        if page is None or len(page.owners) == ROWS_PER_PAGE:
            if page is not None:
                self._send(page)
            page = self._open[key] = Page(stream, _blank_rows(device))
        page.owners.append((measurement, piece.tensor.numel()))
        return page, len(page.owners) - 1

    def _launch(self, page: Page) -> None:
        pieces, page.unlaunched = page.unlaunched, []
        if not pieces or self._triton is None:
            return
        with _on_stream_of(page):
            try:
                if len(pieces) == 1:
                    self._triton.add_one(page.rows, *pieces[0])
                else:
                    self._triton.add_many(page.rows, pieces)
            except Exception as error:  # such as no C compiler for Triton's launcher
                self.triton_failure = error
                self._redo_with_operators(page, pieces)

    def _redo_with_operators(self, page: Page, pieces: list[tuple[int, Piece]]) -> None:
        for row, piece in pieces:
            measurement, parts = page.owners[row][0], chunks(piece)
            measurement.num_missing += len(parts) - 1
            page.owners[row] = (measurement, parts[0].tensor.numel())
            add_with_operators(page.rows, row, parts[0])
            for start in range(1, len(parts), ROWS_PER_PAGE):
                extra = Page(page.stream, _blank_rows(piece.tensor.device))
                for index, chunk in enumerate(parts[start : start + ROWS_PER_PAGE]):
                    extra.owners.append((measurement, chunk.tensor.numel()))
                    add_with_operators(extra.rows, index, chunk)
                self._send(extra)

    def _send(self, page: Page) -> None:
        self._launch(page)
        device = page.rows.floats.device
        with _on_stream_of(page):
            used = [each[: len(page.owners)] for each in page.rows]
            hosts = [
                torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=device.type != "cpu")
                for each in used
            ]
            page.rows = Rows(*(host.copy_(each, non_blocking=True) for host, each in zip(hosts, used, strict=True)))
            page.event = enqueued_so_far(device)
        self._sent.append(page)


@contextlib.contextmanager
def _on_stream_of(page: Page) -> Iterator[None]:
    device = page.rows.floats.device
    module = torch.get_device_module(device)
    with module.device(device) if device.index is not None else contextlib.nullcontext(), module.stream(page.stream):
        yield


def _blank_rows(device: torch.device) -> Rows:
    dtype = torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64
    with torch.inference_mode(False):
        floats = torch.zeros(ROWS_PER_PAGE, NUM_FLOATS, dtype=dtype, device=device)
        for column, value in ((0, math.inf), (1, -math.inf), (4, 1.0)):
            floats[:, column].fill_(value)
        return Rows(floats, torch.zeros(ROWS_PER_PAGE, NUM_INTEGERS, dtype=torch.int64, device=device))


def _keep_promises(page: Page) -> None:
    floats, integers = page.rows.floats.numpy().astype(np.float64), page.rows.integers.numpy()
    num_finite = np.array([numel for _, numel in page.owners]) - integers[:, :3].sum(1)
    scale = floats[:, 4:5]
    with np.errstate(all="ignore"):
        sums = np.column_stack((floats[:, 2] / num_finite, np.sqrt(floats[:, 3]), floats[:, 5:])) * scale
    sums = np.nan_to_num(sums, nan=0.0, posinf=sys.float_info.max, neginf=-sys.float_info.max)
    moments = np.column_stack((floats[:, :2], sums[:, :2]))
    moments[num_finite == 0] = math.nan
    packed = np.column_stack((moments.view(np.int64), integers, np.ascontiguousarray(sums[:, 2:]).view(np.int64)))
    for (measurement, numel), row in zip(page.owners, packed, strict=True):
        measurement.parts.append((row.tobytes(), numel))
        measurement.num_missing -= 1
        if not measurement.num_missing:
            parts = measurement.parts
            measurement.promise.keep(parts[0][0] if len(parts) == 1 else combine(parts))
