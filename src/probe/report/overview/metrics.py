"""The figures that an overview draws, from one batch of one rank."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.rank_updates import codes
from probe.report.overview.axes import Whole
from probe.report.overview.curves import Key
from probe.storage.reader.segments import Wanted
from probe.storage.schema import TABLES, Batch, with_encoded_text

_COUNTS = ("num_nan", "num_inf", "num_neg_inf")
_RECORD_COLUMNS = ("step", "kind", "name", "role", "placement", "min", "max", "mean", "norm", "hash", *_COUNTS)
MAX_OPEN_CALLS = 10_000
_ISSUED = pa.schema(map(TABLES["collectives"].field, ("step", "seq", "time_ns")))
WANTED: Wanted = {
    "records": _RECORD_COLUMNS,
    "collectives": _ISSUED.names,
    "completions": ("call", "time_ns"),
    **dict.fromkeys(("steps", "monitors", "modules", "groups", "placements")),
}
# Each with the kind, role and statistic of its records.
_CURVES = {
    "output: largest magnitude": ("module", "output", "largest"),
    "output: norm": ("module", "output", "norm"),
    "output's gradient: norm": ("module", "grad_output", "norm"),
    "value: norm": ("parameter", "parameter", "norm"),
    "gradient before the reduction: norm": ("parameter", "local_grad", "norm"),
    "gradient: norm": ("parameter", "grad", "norm"),
    "saved value: norm": ("saved", "value", "norm"),
}


class Points(NamedTuple):
    keys: list[Key]
    key_of: Whole
    steps: Whole
    values: NDArray[np.float64]


class Records:
    """A statistic of a tensor with NaN or +Inf is infinite here. -Inf alone is how masks are made."""

    def __init__(self, table: pa.Table) -> None:
        schema = pa.schema(map(with_encoded_text("records").field, _RECORD_COLUMNS))
        table = table.select(_RECORD_COLUMNS).cast(schema)
        self.table = table.filter(pc.and_(table["hash"].is_valid(), table["name"].is_valid())).combine_chunks()
        self.steps: Whole = self.table["step"].to_numpy()
        num_nan, num_inf, num_neg_inf = (self.table[each].to_numpy() for each in _COUNTS)
        self._is_bad = (num_nan > 0) | (num_inf > num_neg_inf)
        largest = np.fmax(self.table["max"].to_numpy(), -self.table["min"].to_numpy())
        statistics = {"largest": largest, "norm": self.table["norm"].to_numpy(), "mean": self.table["mean"].to_numpy()}
        self._statistics = {name: np.where(self._is_bad, np.inf, values) for name, values in statistics.items()}

    def having(self, kind: str, role: str) -> NDArray[np.bool_]:
        return (codes(self.table["kind"], (kind,)) == 0) & (codes(self.table["role"], (role,)) == 0)

    def of_steps(self) -> Iterator[tuple[str, Whole, NDArray[Any]]]:
        """Terms that `Totals` adds up."""
        yield "tensors", self.steps, np.ones(len(self.steps))
        yield "bad tensors", self.steps, self._is_bad.astype(float)
        for figure, kind, role, statistic in (
            ("loss", "backward", "loss", "mean"),
            ("local_grad", "parameter", "local_grad", "norm"),
            ("grad", "parameter", "grad", "norm"),
            ("activation", "module", "output", "largest"),
        ):
            chosen = self.having(kind, role) & ~np.isnan(self._statistics[statistic])
            yield figure, self.steps[chosen], self._statistics[statistic][chosen]

    def versions(self, names: tuple[str, ...]) -> tuple[Whole, NDArray[np.uint64]]:
        """The hashes of a parameter that has any of these names, after each update, or in a dump before it."""
        is_named = codes(self.table["name"], names) >= 0
        chosen = is_named & self.having("parameter", "updated")
        chosen = chosen if chosen.any() else is_named & self.having("parameter", "parameter")
        return self.steps[chosen], self.table["hash"].to_numpy()[chosen]

    def points(self) -> Iterator[Points]:
        for figure, (kind, role, statistic) in _CURVES.items():
            if (chosen := self.having(kind, role)).any():
                names = self.table["name"].chunk(0)
                used, key_of = np.unique(names.indices.to_numpy()[chosen], return_inverse=True)
                keys = [(name, figure) for name in names.dictionary.take(used).to_pylist()]
                yield Points(keys, key_of, self.steps[chosen], self._statistics[statistic][chosen])


def monitored(table: pa.Table) -> Points:
    slot = pc.if_else(pc.is_in(table["slot"], pa.array(["", "0"])), None, table["slot"])
    tensor = pc.if_else(pc.equal(table["tensor"], "state"), slot, table["tensor"])
    name = pc.binary_join_element_wise(
        table["name"], pc.if_else(pc.equal(table["tensor"], "state"), None, slot), ":", null_handling="skip"
    )
    texts = pc.binary_join_element_wise(name, tensor, table["metric"], "\0", null_handling="replace")
    encoded = texts.combine_chunks().dictionary_encode()
    parts = (text.rsplit("\0", 2) for text in encoded.dictionary.to_pylist())
    keys = [(name, f"{tensor}: {metric}".replace("_", " ")) for name, tensor, metric in parts]
    return Points(keys, encoded.indices.to_numpy(), table["step"].to_numpy(), table["value"].to_numpy())


class Totals:
    """One rank's figures by step. A step may span batches."""

    def __init__(self) -> None:
        self._terms: dict[str, list[tuple[Whole, NDArray[np.float64]]]] = {}
        self._open = _ISSUED.empty_table()

    def add_times(self, batch: Batch) -> None:
        """A dump has no clock."""
        if "steps" in batch:
            ends = batch["steps"].filter(pc.field("time_ns") > 0)
            self.add("end", ends["step"].to_numpy(), ends["time_ns"].to_numpy() / 1e9)
        if "collectives" in batch:
            issued = batch["collectives"].select(_ISSUED.names).filter(pc.field("time_ns") > 0)
            self._open = pa.concat_tables([self._open, issued])
        if "completions" in batch and self._open.num_rows:
            done = batch["completions"]
            done_ns = done["time_ns"].take(pc.index_in(self._open["seq"], done["call"].combine_chunks()))
            seconds = pc.subtract(done_ns, self._open["time_ns"]).to_numpy() / 1e9
            is_done = ~np.isnan(seconds)
            self.add("communication", self._open["step"].to_numpy()[is_done], seconds[is_done].clip(0))
            self._open = self._open.filter(~is_done)[-MAX_OPEN_CALLS:]

    def add(self, figure: str, steps: Whole, values: NDArray[Any]) -> None:
        for each, terms in ((figure, values), *([("losses", np.ones(len(steps)))] if figure == "loss" else ())):
            if len(steps):
                self._terms.setdefault(each, []).append(_reduced(each, steps, terms))

    def figures(self) -> Iterator[tuple[str, Whole, NDArray[np.float64]]]:
        # Earlier ones were only never waited for.
        last = max((terms[-1][0][-1] for terms in self._terms.values()), default=0)
        stuck = self._open.filter(pc.field("step") >= last)["step"].to_numpy()
        self.add("communication", stuck, np.full(len(stuck), np.inf))
        whole = {
            name: _reduced(name, *map(np.concatenate, zip(*terms, strict=True))) for name, terms in self._terms.items()
        }
        for name, total, count in (("non_finite", "bad tensors", "tensors"), ("loss", "loss", "losses")):
            if total in whole:
                yield name, whole[total][0], whole[total][1] / whole[count][1]
        if gradient := whole.get("local_grad") or whole.get("grad"):
            yield "gradient", *gradient
        yield from ((name, *whole[name]) for name in ("activation", "communication") if name in whole)
        if "end" in whole:
            steps, ends_s = whole["end"]
            follows = np.diff(steps) == 1
            yield "duration", steps[1:][follows], np.diff(ends_s)[follows].clip(0)


def _reduced(figure: str, steps: Whole, values: NDArray[Any]) -> tuple[Whole, NDArray[np.float64]]:
    order = np.argsort(steps, kind="stable")
    distinct, starts = np.unique(steps[order], return_index=True)
    operations = {"activation": np.maximum, "end": np.maximum, "grad": np.hypot, "local_grad": np.hypot}
    with np.errstate(over="ignore"):
        return distinct, operations.get(figure, np.add).reduceat(values[order], starts)
