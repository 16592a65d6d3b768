"""The metrics that an overview draws, from the batches of one rank."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.columns import codes
from probe.report.overview.axes import Integers
from probe.report.overview.curves import Key
from probe.storage.reader.segments import Wanted
from probe.storage.schema import TABLES, Batch, with_encoded_text

MAX_OPEN_CALLS = 10_000
# A step's metrics are handed on once it lies this far back. Until then, late rows may add to them.
NUM_OPEN_STEPS = 2_000
_COUNTS = ("num_nan", "num_inf", "num_neg_inf")
_RECORD_COLUMNS = ("step", "kind", "name", "role", "placement", "min", "max", "mean", "norm", "hash", *_COUNTS)
_ISSUED = pa.schema(map(TABLES["collectives"].field, ("step", "seq", "time_ns")))
WANTED: Wanted = {
    "records": _RECORD_COLUMNS,
    "collectives": _ISSUED.names,
    "completions": ("call", "time_ns"),
    # All columns of these.
    **dict.fromkeys(("steps", "monitors", "modules", "groups", "placements")),
}


class _Source(NamedTuple):
    """Which records a metric is read from, and which statistic of theirs."""

    kind: str
    role: str
    statistic: str


# By title, the curves that each module or parameter gets.
_CURVES = {
    "output: largest magnitude": _Source("module", "output", "largest"),
    "output: norm": _Source("module", "output", "norm"),
    "output's gradient: norm": _Source("module", "grad_output", "norm"),
    "value: norm": _Source("parameter", "parameter", "norm"),
    "gradient before the reduction: norm": _Source("parameter", "local_grad", "norm"),
    "gradient: norm": _Source("parameter", "grad", "norm"),
    "saved value: norm": _Source("saved", "value", "norm"),
}
# By name, what is reduced over a whole step.
_STEP_TERMS = {
    "loss": _Source("backward", "loss", "mean"),
    "local_grad": _Source("parameter", "local_grad", "norm"),
    "grad": _Source("parameter", "grad", "norm"),
    "activation": _Source("module", "output", "largest"),
}
# The others are summed.
_REDUCTIONS = {"activation": np.maximum, "end": np.maximum, "grad": np.hypot, "local_grad": np.hypot}


class Series(NamedTuple):
    """Values, each with its step."""

    steps: Integers
    values: NDArray[Any]


class Points(NamedTuple):
    """Values of many curves. `key_of` has each value's index in `keys`."""

    keys: list[Key]
    key_of: Integers
    steps: Integers
    values: NDArray[np.float64]


class Records:
    """A batch's records that have statistics.

    A statistic of a tensor with NaN or +Inf is infinite here. -Inf alone is how masks are made.
    """

    def __init__(self, table: pa.Table) -> None:
        schema = pa.schema(map(with_encoded_text("records").field, _RECORD_COLUMNS))
        table = table.select(_RECORD_COLUMNS).cast(schema)
        is_measured = pc.and_(table["hash"].is_valid(), table["name"].is_valid())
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

    def step_terms(self) -> Iterator[tuple[str, Series]]:
        """By name, the terms that `StepMetrics` reduces over each step."""
        yield "tensors", Series(self.steps, np.ones(len(self.steps)))
        # An operator's destination may be fresh memory, which holds anything.
        is_bad = self._is_bad & ~self.mask("op", "overwritten")
        yield "bad tensors", Series(self.steps, is_bad.astype(float))
        for name, source in _STEP_TERMS.items():
            values = self._statistics[source.statistic]
            chosen = self.mask(source.kind, source.role) & ~np.isnan(values)
            yield name, Series(self.steps[chosen], values[chosen])
            if name == "loss":
                yield "losses", Series(self.steps[chosen], np.ones(chosen.sum()))

    def parameter_hashes(self, names: tuple[str, ...]) -> Series:
        """Of a parameter that has any of these names: after each update, or in a dump before it."""
        is_named = codes(self.table["name"], names) >= 0
        chosen = is_named & self.mask("parameter", "updated")
        if not chosen.any():
            chosen = is_named & self.mask("parameter", "parameter")
        return Series(self.steps[chosen], self._column("hash")[chosen])

    def points(self) -> Iterator[Points]:
        """For the curves of modules and parameters."""
        for title, source in _CURVES.items():
            chosen = self.mask(source.kind, source.role)
            if not chosen.any():
                continue
            names = self.table["name"].chunk(0)
            used, key_of = np.unique(names.indices.to_numpy()[chosen], return_inverse=True)
            keys = [(name, title) for name in names.dictionary.take(used).to_pylist()]
            yield Points(keys, key_of, self.steps[chosen], self._statistics[source.statistic][chosen])

    def _column(self, name: str) -> NDArray[Any]:
        return self.table[name].to_numpy()


def monitor_points(table: pa.Table) -> Points:
    """For the curves of the table `monitors`. Optimizer state has its slot in the title, the rest in the name."""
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
        keys.append((name, f"{tensor}: {metric}".replace("_", " ")))
    return Points(keys, encoded.indices.to_numpy(), table["step"].to_numpy(), table["value"].to_numpy())


class StepMetrics:
    """One rank's metrics by step, for the heat map. A step may span batches."""

    def __init__(self) -> None:
        # By name, one value for each step that is still open.
        self._totals: dict[str, Series] = {}
        self._has_local_gradients = False
        # Of the last step that was handed on.
        self._last_end = Series(np.empty(0, np.int64), np.empty(0))
        # Collectives that were issued, and have not completed yet.
        self._open_calls = _ISSUED.empty_table()

    def add(self, name: str, terms: Series) -> None:
        if not len(terms.steps):
            return
        if name in self._totals:
            terms = _concatenate([self._totals[name], terms])
        self._totals[name] = _reduce_by_step(name, terms)
        self._has_local_gradients |= name == "local_grad"

    def add_times(self, batch: Batch) -> None:
        """When steps ended, and how long collectives took. A dump has no clock, and its times are 0."""
        has_time = pc.field("time_ns") > 0
        if "steps" in batch:
            ends = batch["steps"].filter(has_time)
            self.add("end", Series(ends["step"].to_numpy(), ends["time_ns"].to_numpy() / 1e9))
        if "collectives" in batch:
            issued = batch["collectives"].select(_ISSUED.names).filter(has_time)
            self._open_calls = pa.concat_tables([self._open_calls, issued])
        if "completions" in batch and self._open_calls.num_rows:
            self._add_completions(batch["completions"])

    def take_old(self) -> dict[str, Series]:
        """Like `finish`, for the steps that are no longer open."""
        return self._take(before=self._last_step - NUM_OPEN_STEPS)

    def finish(self) -> dict[str, Series]:
        """By the name of its layer, each metric that this rank has."""
        self._add_stuck_calls()
        return self._take(before=self._last_step + 1)

    @property
    def _last_step(self) -> int:
        return max((int(total.steps[-1]) for total in self._totals.values()), default=0)

    def _take(self, before: int) -> dict[str, Series]:
        totals = {}
        for name, (steps, values) in list(self._totals.items()):
            count = np.searchsorted(steps, before)
            if count:
                totals[name] = Series(steps[:count], values[:count])
            if count < len(steps):
                self._totals[name] = Series(steps[count:], values[count:])
            else:
                del self._totals[name]
        metrics: dict[str, Series] = {}
        for name in ("activation", "communication"):
            if name in totals:
                metrics[name] = totals[name]
        if "bad tensors" in totals:
            metrics["non_finite"] = _divide(totals["bad tensors"], totals["tensors"])
        if "loss" in totals:
            metrics["loss"] = _divide(totals["loss"], totals["losses"])
        if gradient := totals.get("local_grad" if self._has_local_gradients else "grad"):
            metrics["gradient"] = gradient
        if "end" in totals:
            ends = _concatenate([self._last_end, totals["end"]])
            metrics["duration"] = _durations(ends)
            self._last_end = Series(ends.steps[-1:], ends.values[-1:])
        return metrics

    def _add_completions(self, completions: pa.Table) -> None:
        calls = self._open_calls
        indices = pc.index_in(calls["seq"], completions["call"].combine_chunks())
        completed_ns = completions["time_ns"].take(indices)
        seconds = pc.subtract(completed_ns, calls["time_ns"]).to_numpy() / 1e9
        is_done = ~np.isnan(seconds)
        self.add("communication", Series(calls["step"].to_numpy()[is_done], seconds[is_done].clip(0)))
        self._open_calls = calls.filter(~is_done)[-MAX_OPEN_CALLS:]

    def _add_stuck_calls(self) -> None:
        """An open call of the last step lasts for ever. Earlier ones were only never waited for."""
        steps = self._open_calls.filter(pc.field("step") >= self._last_step)["step"].to_numpy()
        self.add("communication", Series(steps, np.full(len(steps), np.inf)))


def _reduce_by_step(name: str, terms: Series) -> Series:
    order = np.argsort(terms.steps, kind="stable")
    steps, starts = np.unique(terms.steps[order], return_index=True)
    reduction = _REDUCTIONS.get(name, np.add)
    with np.errstate(over="ignore"):
        return Series(steps, reduction.reduceat(terms.values[order], starts))


def _concatenate(parts: list[Series]) -> Series:
    steps, values = zip(*parts, strict=True)
    return Series(np.concatenate(steps), np.concatenate(values))


def _divide(total: Series, count: Series) -> Series:
    return Series(total.steps, total.values / count.values)


def _durations(ends: Series) -> Series:
    """Of the steps whose predecessor was recorded too."""
    follows = np.diff(ends.steps) == 1
    return Series(ends.steps[1:][follows], np.diff(ends.values)[follows].clip(0))
