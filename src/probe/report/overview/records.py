"""Reads the values that an overview draws out of one batch's records, monitors and scalars."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.columns import codes, filled
from probe.report.overview.axes import Integers
from probe.report.overview.curves import Key, Points
from probe.report.overview.sources import CURVES, Source
from probe.storage.schema import with_encoded_text

COLUMNS = (
    *("step", "microbatch", "kind", "name", "role", "slot", "placement", "unread", "hash"),
    *("min", "max", "mean", "norm", "num_nan", "num_inf", "num_neg_inf"),
)
_SCHEMA = pa.schema(map(with_encoded_text("records").field, COLUMNS))


class Series(NamedTuple):
    """Values, each with its step."""

    steps: Integers
    values: NDArray[Any]


class Records:
    """A batch's records that have statistics.

    A statistic of a tensor with NaN or +Inf is infinite here. -Inf alone is how masks are made.
    """

    def __init__(self, table: pa.Table) -> None:
        table = table.select(COLUMNS).cast(_SCHEMA)
        is_measured = pc.and_(table["unread"].is_null(), table["name"].is_valid())
        self.table = table.filter(is_measured).combine_chunks()
        self.steps: Integers = self._column("step")
        has_positive_inf = self._column("num_inf") > self._column("num_neg_inf")
        self._is_bad = (self._column("num_nan") > 0) | has_positive_inf
        statistics = {
            "largest": np.fmax(self._column("max"), -self._column("min")),
            "norm": self._column("norm"),
            "mean": self._column("mean"),
        }
        self._statistics = {name: np.where(self._is_bad, np.inf, values) for name, values in statistics.items()}

    def mask(self, kind: str, role: str) -> NDArray[np.bool_]:
        """Which records have this kind and role."""
        has_kind = codes(self.table["kind"], (kind,)) == 0
        has_role = codes(self.table["role"], (role,)) == 0
        return has_kind & has_role

    def badness(self) -> Series:
        """1 for each tensor with NaN or +Inf, and 0 for the others."""
        # An operator's destination may be fresh memory, which holds anything.
        is_bad = self._is_bad & ~self.mask("op", "overwritten")
        return Series(self.steps, is_bad.astype(float))

    def series(self, source: Source) -> Series:
        chosen = self._having(source)
        return Series(self.steps[chosen], self._statistics[source.statistic][chosen])

    def microbatches(self, source: Source) -> Integers:
        """Of each value of `series`."""
        return filled(self.table["microbatch"], 0)[self._having(source)]

    def parameter_hashes(self, names: tuple[str, ...]) -> Series:
        """Of a parameter that has any of these names: after each update, or in a dump before it."""
        hashes = filled(self.table["hash"], 0)
        is_named = (codes(self.table["name"], names) >= 0) & self.table["hash"].is_valid().to_numpy()
        chosen = is_named & self.mask("parameter", "updated")
        if not chosen.any():
            chosen = is_named & self.mask("parameter", "parameter")
        return Series(self.steps[chosen], hashes[chosen])

    def points(self) -> Iterator[Points]:
        """For the curves of modules and parameters. Each of a module's outputs has its own."""
        names = self.table["name"].chunk(0)
        slots = self.table["slot"].chunk(0)
        slot_texts = [*slots.dictionary.to_pylist(), ""]
        slot_indices = slots.indices.fill_null(len(slot_texts) - 1).to_numpy()
        tensors = names.indices.to_numpy().astype(np.int64) * len(slot_texts) + slot_indices
        for metric, source in CURVES.items():
            chosen = self.mask(source.kind, source.role)
            if not chosen.any():
                continue
            used, key_of = np.unique(tensors[chosen], return_inverse=True)
            used_names = names.dictionary.take(used // len(slot_texts)).to_pylist()
            used_slots = [slot_texts[index] for index in used % len(slot_texts)]
            keys = [Key(name, metric, slot) for name, slot in zip(used_names, used_slots, strict=True)]
            yield Points(keys, key_of, self.steps[chosen], self._statistics[source.statistic][chosen])

    def _having(self, source: Source) -> NDArray[np.bool_]:
        return self.mask(source.kind, source.role) & ~np.isnan(self._statistics[source.statistic])

    def _column(self, name: str) -> NDArray[Any]:
        return self.table[name].to_numpy()


def monitor_points(table: pa.Table) -> Points:
    """For the curves of the table `monitors`. Optimizer state has its slot in the metric, the rest in the name."""
    is_only_slot = pc.is_in(table["slot"], pa.array(["", "0"]))
    slots = pc.if_else(is_only_slot, None, table["slot"])
    is_state = pc.equal(table["tensor"], "state")
    tensors = pc.if_else(is_state, slots, table["tensor"])
    names = pc.binary_join_element_wise(table["name"], pc.if_else(is_state, None, slots), ":", null_handling="skip")
    # Joined into one column, so that Arrow can find the distinct combinations.
    joined = pc.binary_join_element_wise(names, tensors, table["metric"], "\0", null_handling="replace")
    encoded = joined.combine_chunks().dictionary_encode()
    keys = []
    for text in encoded.dictionary.to_pylist():
        name, tensor, metric = text.rsplit("\0", 2)
        keys.append(Key(name, f"{tensor}: {metric}".replace("_", " ")))
    return Points(keys, encoded.indices.to_numpy(), table["step"].to_numpy(), table["value"].to_numpy())


def scalar_points(table: pa.Table) -> Points:
    """For the curves of the table `scalars`. A NaN there is a value, and so becomes infinite."""
    encoded = table["name"].combine_chunks().dictionary_encode()
    keys = [Key(name, name) for name in encoded.dictionary.to_pylist()]
    values = table["value"].to_numpy()
    values = np.where(np.isnan(values), np.inf, values)
    return Points(keys, encoded.indices.to_numpy(), table["step"].to_numpy(), values)
