"""The data of a comparison's charts: its errors along the model's depth and over the steps, beside their limits."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.finding import Finding
from probe.analysis.ingest.rank_updates import Row
from probe.report.overview.axes import Axis

MAX_STEPS = 6
MAX_POINTS = 2000
NUM_COLUMNS = 500
_SHOWN_COLUMNS = ["name", "role", "slot", "ranks", "status", "difference"]


def by_depth(table: pa.Table, findings: list[Finding]) -> list[Row]:
    """One chart for each step that is shown: its tensors' errors, in the order of cause and effect."""
    charts = []
    for world, step in _steps_to_show(table, findings):
        rows = table.filter((pc.field("world") == world) & (pc.field("step") == step))
        errors = _errors(rows)
        positions = _downsample(rows, errors)
        chart = {"world": world, "step": step, "position": positions}
        chart |= rows.select(_SHOWN_COLUMNS).take(positions).to_pydict()
        for name, values in errors.items():
            chart[name] = values[positions]
        charts.append(chart)
    return charts


def by_step(table: pa.Table) -> dict[str, NDArray[Any]]:
    """For each span of steps, the largest share of its limit that any tensor's error takes."""
    steps = table["step"].to_numpy()
    axis = Axis.over(int(steps.min()), int(steps.max()), NUM_COLUMNS, ())
    worst = np.full(axis.num_cells, np.nan)
    np.fmax.at(worst, axis.cells(steps), _share_of_limit(_errors(table)))
    has_rows = ~np.isnan(worst)
    return {"steps": axis.spans[has_rows], "excess": worst[has_rows]}


def _steps_to_show(table: pa.Table, findings: list[Finding]) -> list[tuple[str, int]]:
    """The world and number of the steps that have an error, then of the first and the last."""
    groups = table.group_by(["world", "step"], use_threads=False).aggregate([])
    compared = list(zip(groups["world"].to_pylist(), groups["step"].to_pylist(), strict=True))
    shown = []
    for finding in findings:
        if finding.severity == "error":
            shown += [(world, step) for world, step in compared if step == finding.step]
    shown += compared[:1] + compared[-1:]
    return list(dict.fromkeys(shown))[:MAX_STEPS]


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
