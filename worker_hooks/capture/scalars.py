"""The user's own numbers, from `probe.log`, as rows of the table `scalars`."""

import decimal
import functools
import math
import numbers
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from probe.storage.journal.writer import Journal
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.framework import Reader
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture
from probe.worker_hooks.signal_handlers import is_interruption

# Names may never repeat, and their warnings must leave room for those of the hooks.
MAX_WARNINGS = 10


class _NotANumber(Exception):
    """Says what the value is instead, and how to mend that."""


class ScalarLog:
    """It logs whatever the policy says, and never waits: the row of a device's tensor is completed later."""

    def __init__(self, journal: Journal, reader: Reader, diagnostics: Diagnostics) -> None:
        self.num_rows = 0
        self._journal = journal
        self._reader = reader
        self._diagnostics = diagnostics
        self._skipped_names: set[str] = set()

    def log(self, scalars: Mapping[str, Any]) -> None:
        """Journal each value that is one number, and warn of the others."""
        for given_name, value in scalars.items():
            # Arrow refuses lone surrogates, which a name made from a path may have.
            name = given_name.encode(errors="backslashreplace").decode()
            try:
                self._log_one(name, value)
            except _NotANumber as problem:
                self._warn(name, str(problem))
            except Exception as error:
                if is_interruption(error):
                    raise
                self._warn(name, f"reading it failed with {type(error).__name__}. Pass a float")

    def _log_one(self, name: str, value: Any) -> None:
        seq = self._journal.next_seq()
        time_ns = time.time_ns()
        if not isinstance(value, self._reader.tensor_type):
            self._write(seq, time_ns, name, _to_float(value))
            return
        packed = self._measure(value)
        if isinstance(packed, StatsFuture):
            packed.then(functools.partial(self._write_measured, seq, time_ns, name))
        else:
            self._write_measured(seq, time_ns, name, packed)

    def _measure(self, tensor: Any) -> bytes:
        local = self._reader.local_part(tensor)
        meta = self._reader.describe(local, "")
        _check_shape(meta.shape)
        if meta.dtype.startswith("complex"):
            raise _NotANumber("it is complex. Pass its real part or its absolute value")
        meta, packed = self._reader.read_scalar(local)
        if meta.unread:
            raise _NotANumber(f"its value can't be read ({meta.unread}). Pass an ordinary tensor or a float")
        return packed

    def _write_measured(self, seq: int, time_ns: int, name: str, packed: bytes) -> None:
        self._write(seq, time_ns, name, _only_element(Statistics.unpack(packed)))

    def _write(self, seq: int, time_ns: int, name: str, value: float) -> None:
        self._journal.row("scalars", seq, time_ns=time_ns, name=name, value=value)
        self.num_rows += 1

    def _warn(self, name: str, problem: str) -> None:
        shown = repr(name[:100])
        if len(self._skipped_names) < MAX_WARNINGS:
            self._skipped_names.add(shown)
            self._diagnostics.warn(f"probe.log of {shown}", f"probe.log skips {shown}: {problem}")


def _to_float(value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic):
        _check_shape(value.shape)
        value = value.item()
    if not isinstance(value, numbers.Real | decimal.Decimal):
        raise _NotANumber(f"it is of type {type(value).__name__}. Pass a real number, or a tensor with one element")
    return float(value)


def _check_shape(shape: tuple[int, ...] | None) -> None:
    if shape is None or math.prod(shape) != 1:
        raise _NotANumber(f"its shape is {shape}. Reduce it to one element, as with .mean()")


def _only_element(statistics: Statistics) -> float:
    """The value of a tensor with one element. `min` covers only finite elements, and is NaN without one."""
    if statistics.num_pos_inf:
        return math.inf
    if statistics.num_neg_inf:
        return -math.inf
    return statistics.min
