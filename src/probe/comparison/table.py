"""The table of a comparison: one row per matched tensor."""

from typing import Any

import pyarrow as pa

from probe.comparison.numerics.exact import Exact
from probe.comparison.numerics.kinds import Judged
from probe.utils import formatting

_TEXT, _FLOAT, _INTS = pa.string(), pa.float64(), pa.list_(pa.int64())
_EXACT = Exact._fields[:-1]
SCHEMA = pa.schema(
    {
        "world": _TEXT,
        "step": pa.int64(),
        **dict.fromkeys(("ranks", "status", "difference", "kind", "name", "module", "role", "slot"), _TEXT),
        "call": pa.int64(),
        **dict.fromkeys(("reference_name", "dtype", "reference_dtype"), _TEXT),
        "shape": _INTS,
        "reference_shape": _INTS,
        "compared_by": _TEXT,
        **dict.fromkeys(("distance", "distance_limit", "factor", "factor_limit", "norm", "reference_norm"), _FLOAT),
        **dict.fromkeys(_EXACT, _FLOAT),
    }
)
UNMATCHED = pa.schema(dict.fromkeys(("world", "name", "role", "slot", "reason"), _TEXT) | {"num_steps": pa.int64()})


def row(world: str, step: int, judged: Judged, status: str) -> tuple[Any, ...]:
    pair, distance, limits, exact = judged.pair, judged.distance, judged.limits, judged.exact
    run, reference = pair.run, pair.reference
    basis = "tensor" if exact else "sketch" if run.sketch and reference.sketch and distance else "statistics"
    return (
        *(world, step, formatting.numbers(pair.ranks), status, judged.difference),
        *(run.kind, run.name, run.module, pair.key.role, run.slot, run.call),
        *(reference.name, run.dtype, reference.dtype, run.shape, reference.shape, basis),
        *(distance and distance.apart, _finite(limits.apart), distance and distance.factor, _finite(limits.scale)),
        *(run.norm, reference.norm),
        *(exact[: len(_EXACT)] if exact else [None] * len(_EXACT)),
    )


def table(rows: list[tuple[Any, ...]], schema: pa.Schema = SCHEMA) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=schema) if rows else schema.empty_table()


def _finite(limit: float) -> float | None:
    return limit if limit < float("inf") else None
