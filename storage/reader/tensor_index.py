"""Finds the tensors that a rank saved whole."""

from dataclasses import dataclass
from typing import Any

import pyarrow.dataset as ds
from numpy.typing import NDArray

from probe.storage import tensors
from probe.storage.reader.datasets import dataset
from probe.storage.reader.stored_run import StoredRank, StoredRun

# The columns of `records` that tell one saved tensor from another.
_COLUMNS = ["step", "seq", "call", "microbatch", "phase", "kind", "name", "module", "role", "slot", "dtype", "device"]


@dataclass(frozen=True)
class SavedTensor:
    """A tensor that was saved whole, with its row of the table `records`."""

    record: dict[str, Any]
    rank: StoredRank
    dtype: str

    def load(self) -> NDArray[Any]:
        return load_saved(self.rank, self.record["seq"], self.dtype)


def load_saved(rank: StoredRank, seq: int, dtype: str) -> NDArray[Any]:
    """The tensor of the record `seq`. It may still be in the rank's spool."""
    key = rank.keys.tensor(seq)
    store = rank.stores[-1]
    if not store.exists(key):
        store = rank.stores[0]
    return tensors.load(store, key, dtype)


def saved_tensors(run: StoredRun, rank: StoredRank, condition: ds.Expression | None = None) -> list[SavedTensor]:
    """A rank's saved tensors, in the order of their records. `condition` is on the columns of `records`."""
    listed = dataset(run, "tensors", [rank]).to_table(["record", "dtype"])
    dtypes = dict(zip(listed["record"].to_pylist(), listed["dtype"].to_pylist(), strict=True))
    wanted = ds.field("seq").isin(listed["record"].combine_chunks())
    if condition is not None:
        wanted &= condition
    records = dataset(run, "records", [rank]).to_table(_COLUMNS, wanted)
    return [SavedTensor(record, rank, dtypes[record["seq"]]) for record in records.sort_by("seq").to_pylist()]
