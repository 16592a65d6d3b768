"""Derives rows of the table `monitors` from a step's records, with no further read of any tensor."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.schema import TABLES

# By dtype, the largest and the smallest normal value.
RANGES = {
    "float16": (65504.0, 2.0**-14),
    "bfloat16": (3.3895313892515355e38, 2.0**-126),
    "float32": (3.4028234663852886e38, 2.0**-126),
    "float64": (1.7976931348623157e308, 2.0**-1022),
    "float8_e4m3fn": (448.0, 2.0**-6),
    "float8_e4m3fnuz": (240.0, 2.0**-7),
    "float8_e5m2": (57344.0, 2.0**-14),
    "float8_e5m2fnuz": (57344.0, 2.0**-15),
}
# By a record's kind and role, its value in the column `tensor` of `monitors`.
_TENSORS = {
    ("module", "output"): "activation",
    ("module", "grad_output"): "activation_grad",
    ("parameter", "local_grad"): "local_grad",
    ("parameter", "grad"): "grad",
    ("parameter", "parameter"): "weight",
    ("parameter", "updated"): "updated",
    ("parameter", "state"): "state",
    ("backward", "loss"): "loss",
}
_COLUMNS = ["step", "seq", "kind", "phase", "name", "role", "slot", "dtype", "shape", "placement"]
_COLUMNS += ["min", "max", "mean", "norm", "num_zero", "sketch"]

Row = dict[str, Any]
# A metric's name, its value, and the weight with which shards add up. It is a plain tuple, for there are many.
_Metric = tuple[str, float, float]


class _Series(NamedTuple):
    """One tensor in one step."""

    step: int
    name: str
    tensor: str
    slot: str


def derive(records: pa.Table, every: int) -> pa.Table:
    """The rows of `monitors` for the steps that are multiples of `every`."""
    groups = _group_by_series(_monitored_records(records, every))
    rows = []
    for (step, name, tensor, slot), group in groups.items():
        first = group[0]
        if tensor == "updated":
            tensor = "weight"
            metrics = _update_metrics(groups.get(_Series(step, name, tensor, slot), []), first)
        elif tensor == "loss":
            metrics = _loss_metrics(group)
        else:
            metrics = _tensor_metrics(group)
        for metric, value, weight in metrics:
            rows.append((step, first["seq"], name, tensor, slot, metric, value, weight, first["placement"]))
    if not rows:
        return TABLES["monitors"].empty_table()
    columns = [list(column) for column in zip(*rows, strict=True)]
    return pa.Table.from_arrays(columns, schema=TABLES["monitors"])


def _monitored_records(records: pa.Table, every: int) -> list[Row]:
    in_step = pa.array(records["step"].to_numpy() % every == 0)
    has_role = pc.is_in(records["role"], pa.array([role for _, role in _TENSORS]))
    is_not_operator = pc.not_equal(records["kind"].cast(pa.string()), "op")
    chosen = records.select(_COLUMNS).filter(pc.and_(pc.and_(in_step, has_role), is_not_operator))
    plain_text = pa.schema(map(TABLES["records"].field, _COLUMNS))
    return chosen.cast(plain_text).to_pylist()


def _group_by_series(records: list[Row]) -> dict[_Series, list[Row]]:
    """A module's calls in one step count as one tensor. Of a parameter, one record stands."""
    groups: dict[_Series, list[Row]] = {}
    for row in records:
        tensor = _TENSORS.get((row["kind"], row["role"]))
        if not tensor or row["norm"] is None or row["dtype"] not in RANGES or row["phase"] == "recompute":
            continue
        group = groups.setdefault(_Series(row["step"], row["name"], tensor, row["slot"]), [])
        if row["kind"] != "parameter" or not group:
            group.append(row)
        elif tensor != "weight":
            # The last record stands, but of the weight before the update, the first.
            group[0] = row
    return groups


def _tensor_metrics(group: list[Row]) -> Iterator[_Metric]:
    numel = sum(math.prod(row["shape"]) for row in group)
    norm = math.hypot(*(row["norm"] for row in group))
    yield "norm", norm, numel
    zero_counts = [row["num_zero"] for row in group]
    if None in zero_counts:
        return
    num_zero = sum(zero_counts)
    yield "zero_share", num_zero / numel, numel
    if not norm:
        return
    largest, smallest = RANGES[group[0]["dtype"]]
    magnitude = max(max(row["max"], -row["min"]) for row in group)
    yield "headroom_bits", math.log2(largest) - math.log2(magnitude), 1
    typical_bits = math.log2(norm) - math.log2(max(1, numel - num_zero)) / 2
    yield "underflow_bits", typical_bits - math.log2(smallest), numel - num_zero


def _loss_metrics(group: list[Row]) -> Iterator[_Metric]:
    yield "mean", sum(row["mean"] for row in group) / len(group), len(group)


def _update_metrics(weights: list[Row], after: Row) -> Iterator[_Metric]:
    if not weights:
        return
    before = weights[0]
    if before["norm"] and before["sketch"] and after["sketch"]:
        yield "update_ratio", math.dist(before["sketch"], after["sketch"]) / before["norm"], before["norm"]
