"""The tables of a comparison: one with a row for each matched tensor, and one for those that have no partner."""

import math
from typing import Any

import pyarrow as pa

from probe.comparison.numerics.kinds import PairResult
from probe.utils import formatting

# The first fields of `ExactMetrics`, in their order.
_EXACT_COLUMNS = ("cosine", "max_abs_error", "max_rel_error", "share_beyond_0_1_percent", "share_beyond_0_5_percent")
_NO_EXACT_METRICS = (None,) * len(_EXACT_COLUMNS)

SCHEMA = pa.schema(
    {
        "world": pa.string(),
        "step": pa.int64(),
        "ranks": pa.string(),
        "status": pa.string(),
        "difference": pa.string(),
        "kind": pa.string(),
        "name": pa.string(),
        "module": pa.string(),
        "role": pa.string(),
        "slot": pa.string(),
        "call": pa.int64(),
        "reference_name": pa.string(),
        "dtype": pa.string(),
        "reference_dtype": pa.string(),
        "shape": pa.list_(pa.int64()),
        "reference_shape": pa.list_(pa.int64()),
        "compared_by": pa.string(),
        "distance": pa.float64(),
        "distance_limit": pa.float64(),
        "factor": pa.float64(),
        "factor_limit": pa.float64(),
        "norm": pa.float64(),
        "reference_norm": pa.float64(),
        **dict.fromkeys(_EXACT_COLUMNS, pa.float64()),
    }
)
UNMATCHED_SCHEMA = pa.schema(
    {
        "world": pa.string(),
        "name": pa.string(),
        "role": pa.string(),
        "slot": pa.string(),
        "reason": pa.string(),
        "num_steps": pa.int64(),
    }
)


def row(world: str, step: int, result: PairResult, status: str) -> tuple[Any, ...]:
    """One pair's values, in the order of `SCHEMA`."""
    run = result.pair.run
    reference = result.pair.reference
    distance = result.distance
    exact_values: tuple[float | None, ...] = _NO_EXACT_METRICS
    if result.exact:
        compared_by = "tensor"
        exact_values = result.exact[: len(_EXACT_COLUMNS)]
    elif run.sketch and reference.sketch and distance:
        compared_by = "sketch"
    else:
        compared_by = "statistics"
    return (
        world,
        step,
        formatting.numbers(result.pair.ranks),
        status,
        result.difference,
        run.kind,
        run.name,
        run.module,
        result.pair.key.role,
        run.slot,
        run.call,
        reference.name,
        run.dtype,
        reference.dtype,
        run.shape,
        reference.shape,
        compared_by,
        distance and distance.elementwise,
        _null_if_unlimited(result.limits.elementwise),
        distance and distance.factor,
        _null_if_unlimited(result.limits.scale),
        run.norm,
        reference.norm,
        *exact_values,
    )


def from_rows(rows: list[tuple[Any, ...]], schema: pa.Schema = SCHEMA) -> pa.Table:
    if not rows:
        return schema.empty_table()
    columns = list(zip(*rows, strict=True))
    return pa.table(columns, schema=schema)


def _null_if_unlimited(limit: float) -> float | None:
    if limit < math.inf:
        return limit
    return None
