"""Thins out a step that is too long to hold, as a rule because it has a whole evaluation in it."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.analysis.ingest.columns import codes
from probe.comparison.tensor import BACKWARD_ROLES
from probe.storage.schema import Batch


class ForwardPasses:
    """Those of one rank's step. A pass lasts from a call of an outermost module to the next one."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        # The `seq` at which each begins.
        self._starts: NDArray[np.int64] = np.empty(0, np.int64)
        self._trained: set[int] = set()
        for batch in batches:
            if "calls" in batch:
                self._add_calls(batch["calls"])
            if "records" in batch:
                self._add_records(batch["records"])

    def __len__(self) -> int:
        return len(self._starts)

    def num_left_out(self, num_first: int) -> int:
        """By `thinned`."""
        return max(0, len(self) - num_first) - sum(index >= num_first for index in self._trained)

    def thinned(self, batch: Batch, num_first: int) -> Batch:
        """Of the passes, only the first few stay, and those that got a gradient."""
        kept = {}
        for name, table in batch.items():
            call_seqs = table["call" if name == "records" else "seq"].fill_null(-1).to_numpy()
            indices = self._indices(call_seqs)
            is_left_out = (indices >= num_first) & ~np.isin(indices, list(self._trained))
            is_left_out &= codes(table["phase"], ("forward", "user")) >= 0
            is_left_out &= codes(table["kind"], ("parameter", "sweep")) < 0
            if not is_left_out.all():
                kept[name] = table.filter(~is_left_out)
        return kept

    def _add_calls(self, calls: pa.Table) -> None:
        is_start = calls["parent"].is_null().to_numpy()
        is_start = is_start & (codes(calls["kind"], ("module",)) == 0) & (codes(calls["phase"], ("forward",)) == 0)
        self._starts = np.concatenate((self._starts, calls["seq"].to_numpy()[is_start]))

    def _add_records(self, records: pa.Table) -> None:
        is_gradient = codes(records["role"], tuple(BACKWARD_ROLES)) >= 0
        call_seqs = records["call"].fill_null(-1).to_numpy()[is_gradient]
        self._trained.update(np.unique(self._indices(call_seqs)).tolist())

    def _indices(self, seqs: NDArray[np.int64]) -> NDArray[np.intp]:
        """The pass that each is in, or -1 before the first."""
        return np.searchsorted(self._starts, seqs, side="right") - 1
