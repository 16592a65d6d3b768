"""The monitors' figures that follow from a step's records, with no further read of any tensor."""

import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.schema import TABLES

# The largest and the smallest normal value.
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
# What each kind and role of record is called in a series.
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


def derive(records: pa.Table, every: int) -> pa.Table:
    """Rows of `monitors`. A module's calls in one step count as one tensor, and a parameter's last record stands."""
    roles = pa.array([role for _, role in _TENSORS])
    is_wanted = pc.and_(pa.array(records["step"].to_numpy() % every == 0), pc.is_in(records["role"], roles))
    chosen = records.select(_COLUMNS).filter(pc.and_(is_wanted, pc.not_equal(records["kind"].cast(pa.string()), "op")))
    groups: dict[tuple[int, str, str, str], list[Row]] = {}
    for row in chosen.cast(pa.schema(map(TABLES["records"].field, _COLUMNS))).to_pylist():
        tensor = _TENSORS.get((row["kind"], row["role"]))
        if tensor and row["norm"] is not None and row["dtype"] in RANGES and row["phase"] != "recompute":
            group = groups.setdefault((row["step"], row["name"], tensor, row["slot"]), [])
            group[:] = [*group, row] if row["kind"] != "parameter" else group if group and tensor == "weight" else [row]
    rows = []
    for (step, name, tensor, slot), group in groups.items():
        if tensor == "updated":
            tensor, figures = "weight", _of_update(groups.get((step, name, "weight", slot), []), group[0])
        else:
            figures = _of_loss(group) if tensor == "loss" else _of_tensor(group)
        head = (step, group[0]["seq"], name, tensor, slot)
        rows += [(*head, *figure, group[0]["placement"]) for figure in figures]
    columns = list(zip(*rows, strict=True)) or [()] * len(TABLES["monitors"])
    return pa.Table.from_arrays([list(each) for each in columns], schema=TABLES["monitors"])


def _of_tensor(group: list[Row]) -> Iterator[tuple[str, float, float]]:
    numel, norm = sum(math.prod(row["shape"]) for row in group), math.hypot(*(row["norm"] for row in group))
    yield "norm", norm, numel
    if all(row["num_zero"] is not None for row in group):
        num_zero, (largest, smallest) = sum(row["num_zero"] for row in group), RANGES[group[0]["dtype"]]
        yield "zero_share", num_zero / numel, numel
        if norm:
            yield "headroom_bits", math.log2(largest) - math.log2(max(max(row["max"], -row["min"]) for row in group)), 1
            typical = math.log2(norm) - math.log2(max(1, numel - num_zero)) / 2
            yield "underflow_bits", typical - math.log2(smallest), numel - num_zero


def _of_loss(group: list[Row]) -> Iterator[tuple[str, float, float]]:
    yield "mean", sum(row["mean"] for row in group) / len(group), len(group)


def _of_update(before: list[Row], after: Row) -> Iterator[tuple[str, float, float]]:
    if before and before[0]["norm"] and before[0]["sketch"] and after["sketch"]:
        yield "update_ratio", math.dist(before[0]["sketch"], after["sketch"]) / before[0]["norm"], before[0]["norm"]
