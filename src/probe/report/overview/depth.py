"""The data of a comparison's charts: its errors along the model's depth and over the steps, beside their limits."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.rank_updates import Row
from probe.comparison.numerics import kinds
from probe.report.overview.axes import Axis

# Of one step's chart, and of all steps' together.
MAX_POINTS = 2000
MAX_POINTS_IN_ALL = 60_000
MAX_STEPS = 500
NUM_COLUMNS = 500
# The steps after an error that are shown in any case.
NUM_STEPS_AFTER = 3
_SHOWN_COLUMNS = ["name", "role", "slot", "ranks", "status", "difference"]
_READ_COLUMNS = [*_SHOWN_COLUMNS, "world", "step", "kind", "distance", "distance_limit", "factor", "factor_limit"]
# What is known of a step, the worst last. depth.js has the same list.
WITHIN_ROUNDING, WITHIN_DRIFT, NOT_JUDGED, DIFFERS = range(4)


def of_worlds(table: pa.Table) -> list[Row]:
    """All that depth.js draws of each world."""
    # It has a chunk for each step, and every filter would pay for them all.
    table = table.select(_READ_COLUMNS).combine_chunks()
    names = pc.unique(table["world"]).to_pylist()
    worlds = []
    for name in names:
        rows = table.filter(pc.field("world") == name).sort_by("step").combine_chunks()
        causes = rows.filter(pc.field("status") == "cause")
        error_steps = np.unique(causes["step"].to_numpy())
        steps = np.unique(rows["step"].to_numpy())
        axis = Axis.over(int(steps[0]), int(steps[-1]), NUM_COLUMNS, error_steps.tolist())
        world = {"name": name, "num_steps": len(steps), "error_steps": error_steps}
        world["depth"] = _by_depth(rows, steps, error_steps, MAX_POINTS_IN_ALL // len(names))
        world["by_step"] = _by_step(rows, axis, error_steps)
        world["cause"] = _of_cause(rows, causes.slice(0, 1).to_pylist()[0], axis) if causes.num_rows else None
        worlds.append(world)
    return worlds


def _by_depth(table: pa.Table, steps: NDArray[Any], error_steps: NDArray[Any], max_points: int) -> list[Row]:
    """One chart for each step that is shown: its tensors' errors, in the order of cause and effect."""
    points_per_step = min(MAX_POINTS, table.num_rows // len(steps))
    step_of_row = table["step"].to_numpy()
    charts = []
    for step in _steps_to_show(steps, error_steps, min(MAX_STEPS, max_points // points_per_step)):
        start, stop = np.searchsorted(step_of_row, [step, step + 1])
        rows = table.slice(start, stop - start)
        errors = _errors(rows)
        positions = _downsample(rows, errors)
        chart = {"step": step, "num_tensors": rows.num_rows, "position": positions}
        chart |= rows.select(_SHOWN_COLUMNS).take(positions).to_pydict()
        for name, values in errors.items():
            chart[name] = values[positions]
        charts.append(chart)
    return charts


def _steps_to_show(steps: NDArray[Any], error_steps: NDArray[Any], limit: int) -> list[int]:
    """All of them if they fit. Otherwise those around an error, and others at even distances."""
    indices = set(np.linspace(0, len(steps) - 1, max(2, limit)).round().astype(int).tolist())
    for index in np.searchsorted(steps, error_steps).tolist():
        indices.update(range(max(0, index - 1), min(len(steps), index + NUM_STEPS_AFTER + 1)))
    shown: list[int] = steps[sorted(indices)].tolist()
    return shown


def _by_step(table: pa.Table, axis: Axis, error_steps: NDArray[Any]) -> Row:
    """For each span of steps, the largest share of its limit that any tensor's error takes, and what that proves."""
    # An operator raises no error by itself.
    judged = table.filter(pc.field("kind") != "op")
    if judged.num_rows:
        table = judged
    steps = table["step"].to_numpy()
    states = np.full(len(steps), WITHIN_ROUNDING)
    states[pc.equal(table["difference"], kinds.INHERITED).to_numpy()] = WITHIN_DRIFT
    if len(error_steps):
        # The limits have taken the error in, so that it may well go on below them.
        states[steps > error_steps[0]] = NOT_JUDGED
    differs = ~pc.is_in(table["difference"], pa.array(kinds.HARMLESS)).to_numpy()
    states[differs & pc.not_equal(table["status"], "unjudged").to_numpy()] = DIFFERS
    spans, by_cell = _largest_by_cell(axis, steps, {"excess": _share_of_limit(_errors(table)), "state": states})
    return {"steps": spans, **by_cell}


def _of_cause(table: pa.Table, cause: Row, axis: Axis) -> Row:
    """The errors of the tensor that differed first. Unlike their limits, these don't depend on what came before."""
    tensor = {column: cause[column] for column in ("kind", "name", "role", "slot")}
    for column, value in tensor.items():
        table = table.filter(pc.field(column).is_null() if value is None else pc.field(column) == value)
    errors = _errors(table)
    shown = {name: errors[name] for name in ("distance", "scale")}
    spans, by_cell = _largest_by_cell(axis, table["step"].to_numpy(), shown)
    return {"steps": spans, **by_cell, **tensor}


def _largest_by_cell(
    axis: Axis, steps: NDArray[Any], columns: dict[str, NDArray[Any]]
) -> tuple[NDArray[Any], dict[str, NDArray[np.float64]]]:
    """The spans of the cells that have any of the steps, and each column's largest value in them."""
    cells, cell_of = np.unique(axis.cells(steps), return_inverse=True)
    by_cell = {}
    for name, values in columns.items():
        by_cell[name] = np.full(len(cells), np.nan)
        np.fmax.at(by_cell[name], cell_of, values)
    return axis.spans[cells], by_cell


def _downsample(rows: pa.Table, errors: dict[str, NDArray[np.float64]]) -> NDArray[Any]:
    """The rows to draw. Of neighbours that share a point, a cause is kept, or else the one nearest to its limit."""
    is_cause = pc.equal(rows["status"], "cause").to_numpy()
    priorities = np.where(is_cause, np.inf, _share_of_limit(errors).clip(max=1e300))
    buckets = np.array_split(np.arange(rows.num_rows), min(rows.num_rows, MAX_POINTS))
    return np.array([bucket[priorities[bucket].argmax()] for bucket in buckets])


def _errors(rows: pa.Table) -> dict[str, NDArray[np.float64]]:
    factor = np.abs(rows["factor"].to_numpy())
    return {
        "distance": rows["distance"].to_numpy(),
        "distance_limit": rows["distance_limit"].to_numpy(),
        "scale": np.abs(factor - 1) / np.maximum(factor, 1),
        "scale_limit": rows["factor_limit"].to_numpy(),
    }


def _share_of_limit(errors: dict[str, NDArray[np.float64]]) -> NDArray[np.float64]:
    """The larger of the two errors, each over its limit. 0 where there is no limit."""
    with np.errstate(divide="ignore", invalid="ignore"):
        distance_share = errors["distance"] / errors["distance_limit"]
        scale_share = errors["scale"] / errors["scale_limit"]
    return np.nan_to_num(np.fmax(distance_share, scale_share))
