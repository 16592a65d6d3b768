"""Finds the tensors that a rank saved whole."""

from dataclasses import dataclass
from typing import Any

import pyarrow.dataset as ds
from numpy.typing import NDArray

from probe.storage import tensors
from probe.storage.reader.datasets import dataset
from probe.storage.reader.stored_run import StoredRank, StoredRun


@dataclass(frozen=True)
class SavedTensor:
    record: dict[str, Any]
    rank: StoredRank
    dtype: str

    def load(self) -> NDArray[Any]:
        return load_saved(self.rank, self.record["seq"], self.dtype)


def load_saved(rank: StoredRank, seq: int, dtype: str) -> NDArray[Any]:
    key, stores = rank.keys.tensor(seq), rank.stores
    return tensors.load(stores[-1] if stores[-1].exists(key) else stores[0], key, dtype)


def saved_tensors(run: StoredRun, rank: StoredRank, condition: ds.Expression | None = None) -> list[SavedTensor]:
    """In the order in which they were recorded. `condition` is on the columns of `records`."""
    listed = dataset(run, "tensors", [rank]).to_table(["record", "dtype"])
    dtypes = dict(zip(listed["record"].to_pylist(), listed["dtype"].to_pylist(), strict=True))
    wanted = ds.field("seq").isin(listed["record"].combine_chunks())
    columns = [
        "step",
        "seq",
        "call",
        "microbatch",
        "phase",
        "kind",
        "name",
        "module",
        "role",
        "slot",
        "dtype",
        "device",
    ]
    records = dataset(run, "records", [rank]).to_table(columns, wanted if condition is None else wanted & condition)
    return [SavedTensor(record, rank, dtypes[record["seq"]]) for record in records.sort_by("seq").to_pylist()]
