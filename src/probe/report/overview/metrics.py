"""One rank's metrics by step, for the heat map."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.report.overview import records, sources
from probe.report.overview.axes import Integers
from probe.report.overview.records import Records, Series
from probe.storage import events
from probe.storage.reader.segments import Wanted
from probe.storage.schema import TABLES, Batch

MAX_OPEN_CALLS = 10_000
# A step's metrics are handed on once it lies this far back. Until then, late rows may add to them.
NUM_OPEN_STEPS = 2_000
_ISSUED = pa.schema(map(TABLES["collectives"].field, ("step", "seq", "time_ns")))
WANTED: Wanted = {
    "records": records.COLUMNS,
    "collectives": _ISSUED.names,
    "completions": ("call", "time_ns"),
    "events": ("step", "kind", "data"),
    # All columns of these.
    **dict.fromkeys(("steps", "timings", "coverage", "monitors", "scalars", "modules", "groups", "placements")),
}
_TIMINGS = ("waited_s", "between_passes_s", "gc_s", "input_numel")
_MEMORY_PLACES = ("host", "device")
# The others are summed.
_REDUCTIONS = {
    **dict.fromkeys(("activation", "end", "microbatch", "detail", *_MEMORY_PLACES), np.maximum),
    **dict.fromkeys(("gradient", "local_gradient"), np.hypot),
}
_NO_TIMES = Series(np.empty(0, np.int64), np.empty(0, np.int64))


class StepMetrics:
    """Takes a rank's batches in order. A step may span several."""

    def __init__(self) -> None:
        # By name, one value for each step that is still open.
        self._totals: dict[str, Series] = {}
        # Of the steps that were handed on: when the last one ended, and by place the most memory.
        self._last_end = _NO_TIMES
        self._peaks: dict[str, float] = {}
        # Collectives that were issued, and have not completed yet.
        self._open_calls = _ISSUED.empty_table()

    def add(self, name: str, terms: Series) -> None:
        if not len(terms.steps):
            return
        if name in self._totals:
            terms = _concatenate([self._totals[name], terms])
        self._totals[name] = _reduce_by_step(name, terms)

    def add_records(self, batch: Records) -> None:
        self.add("bad tensors", batch.badness())
        self.add("tensors", _ones(batch.steps))
        losses = batch.series(sources.LOSS)
        self.add("sum of losses", losses)
        self.add("losses", _ones(losses.steps))
        self.add("activation", batch.series(sources.ACTIVATION))
        self.add("gradient", batch.series(sources.GRADIENT))
        self._add_local_gradients(batch.series(sources.LOCAL_GRADIENT), batch.microbatches(sources.LOCAL_GRADIENT))

    def add_small_tables(self, batch: Batch) -> None:
        self._add_times(batch)
        if "timings" in batch:
            for column in _TIMINGS:
                table = batch["timings"].select(["step", column]).drop_null()
                self.add(column, Series(table["step"].to_numpy(), table[column].to_numpy().astype(float)))
        if "events" in batch:
            self._add_memory(batch["events"])
        if "coverage" in batch:
            self.add("detail", _details(batch["coverage"]))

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

    def _add_local_gradients(self, norms: Series, microbatches: Integers) -> None:
        """Each microbatch's gradient includes those before it, so only the last counts."""
        if not len(norms.steps):
            return
        if "local_gradient" in self._totals:
            norms = _concatenate([self._totals.pop("local_gradient"), norms])
            microbatches = np.concatenate([self._totals.pop("microbatch").values, microbatches])
        self.add("microbatch", Series(norms.steps, microbatches))
        last = self._totals["microbatch"]
        is_last = microbatches == last.values[np.searchsorted(last.steps, norms.steps)]
        self.add("local_gradient", Series(norms.steps[is_last], norms.values[is_last]))

    def _add_times(self, batch: Batch) -> None:
        """When steps ended, and how long collectives took. A dump has no clock, and its times are 0."""
        has_time = pc.field("time_ns") > 0
        if "steps" in batch:
            ends = batch["steps"].filter(has_time)
            self.add("end", Series(ends["step"].to_numpy(), ends["time_ns"].to_numpy()))
        if "collectives" in batch:
            issued = batch["collectives"].select(_ISSUED.names).filter(has_time)
            self._open_calls = pa.concat_tables([self._open_calls, issued])
        if "completions" in batch and self._open_calls.num_rows:
            self._add_completions(batch["completions"])

    def _add_memory(self, table: pa.Table) -> None:
        for row in table.filter(pc.field("kind") == events.Memory.kind).to_pylist():
            event = events.parse(row["kind"], row["data"])
            if isinstance(event, events.Memory):
                self.add(event.place, Series(np.array([row["step"]]), np.array([event.used / 1e6])))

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
        metrics = {name: series for name, series in totals.items() if name in sources.LAYERS}
        if "tensors" in totals:
            metrics["non_finite"] = _divide(totals["bad tensors"], totals["tensors"])
        if "losses" in totals:
            metrics["loss"] = _divide(totals["sum of losses"], totals["losses"])
        ends = totals.get("end", _NO_TIMES)
        if len(ends.steps):
            metrics["duration"] = _durations(_concatenate([self._last_end, ends]))
            self._last_end = Series(ends.steps[-1:], ends.values[-1:])
        for place in _MEMORY_PLACES:
            if place in totals or place in self._peaks:
                metrics[place] = self._peaks_by_step(place, totals.get(place, _NO_TIMES), ends.steps)
        return metrics

    def _peaks_by_step(self, place: str, readings: Series, ended_steps: Integers) -> Series:
        """Memory is only written when it has risen, so a step without a reading has the peak of those before it."""
        steps = np.union1d(readings.steps, ended_steps)
        used = np.full(len(steps), np.nan)
        used[np.searchsorted(steps, readings.steps)] = readings.values
        peaks = np.fmax.accumulate(np.append(self._peaks.get(place, np.nan), used))
        self._peaks[place] = peaks[-1]
        return Series(steps, peaks[1:])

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


def _details(coverage: pa.Table) -> Series:
    signals = coverage["signals"].combine_chunks()
    known = pc.index_in(signals.flatten(), pa.array(sources.DETAIL_OF_SIGNAL))
    of_signals = pa.array(sources.DETAIL_OF_SIGNAL.values()).take(known).fill_null(0).to_numpy()
    details = np.zeros(len(signals))
    np.maximum.at(details, signals.value_parent_indices().to_numpy(), of_signals)
    return Series(coverage["step"].to_numpy(), details)


def _ones(steps: Integers) -> Series:
    return Series(steps, np.ones(len(steps)))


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
    return Series(ends.steps[1:][follows], np.diff(ends.values)[follows].clip(0) / 1e9)
