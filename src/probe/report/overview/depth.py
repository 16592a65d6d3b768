"""A comparison's error along the model's depth, beside what rounding explains."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.finding import Finding
from probe.analysis.ingest.rank_updates import Row
from probe.report.overview.axes import Axis

MAX_STEPS, MAX_POINTS, NUM_COLUMNS = 6, 2000, 500
_SHOWN = ["name", "role", "slot", "ranks", "status", "difference"]


def by_depth(table: pa.Table, findings: list[Finding]) -> list[Row]:
    """For the findings' steps, the first and the last: the tensors in the order of cause and effect."""
    both = table.group_by(["world", "step"], use_threads=False).aggregate([])
    known = list(zip(both["world"].to_pylist(), both["step"].to_pylist(), strict=True))
    found = [each for finding in findings for each in known if each[1] == finding.step and finding.severity == "error"]
    charts = []
    for world, step in list(dict.fromkeys([*found, *known[:1], *known[-1:]]))[:MAX_STEPS]:
        rows = table.filter((pc.field("world") == world) & (pc.field("step") == step))
        errors = _errors(rows)
        # Of neighbours that share a point, a cause stands, or else the one nearest to its limit.
        weights = np.where(pc.equal(rows["status"], "cause").to_numpy(), np.inf, _excess(errors).clip(max=1e300))
        shares = np.array_split(np.arange(rows.num_rows), min(rows.num_rows, MAX_POINTS))
        kept = np.array([share[weights[share].argmax()] for share in shares])
        columns = rows.select(_SHOWN).take(kept).to_pydict() | {name: each[kept] for name, each in errors.items()}
        charts.append({"world": world, "step": step, "position": kept, **columns})
    return charts


def by_step(table: pa.Table) -> dict[str, NDArray[Any]]:
    """The largest share of its limit that any tensor's error takes."""
    steps = table["step"].to_numpy()
    axis = Axis.over(int(steps.min()), int(steps.max()), NUM_COLUMNS, ())
    worst = np.full(axis.num_cells, np.nan)
    np.fmax.at(worst, axis.cells(steps), _excess(_errors(table)))
    return {"steps": axis.spans[~np.isnan(worst)], "excess": worst[~np.isnan(worst)]}


def _errors(rows: pa.Table) -> dict[str, NDArray[np.float64]]:
    factor = np.abs(rows["factor"].to_numpy())
    return {
        "distance": rows["distance"].to_numpy(),
        "distance_limit": rows["distance_limit"].to_numpy(),
        "scale": np.abs(factor - 1) / np.maximum(factor, 1),
        "scale_limit": rows["factor_limit"].to_numpy(),
    }


def _excess(errors: dict[str, NDArray[np.float64]]) -> NDArray[np.float64]:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(np.fmax(*(errors[each] / errors[f"{each}_limit"] for each in ("distance", "scale"))))
