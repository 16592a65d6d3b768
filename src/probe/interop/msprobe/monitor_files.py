"""Imports the CSV files of msprobe's two monitors, and of its free benchmark."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from probe.interop.msprobe import entries, files, folders
from probe.interop.msprobe.calls import UNNAMED_MODEL, Calls, full_name
from probe.interop.msprobe.entries import Entry
from probe.interop.msprobe.rows import Call, Row, Rows
from probe.storage.events import Remark

# By the first monitor's file or the second's scope: the role of a record, and the tensor of a series.
_KINDS = {
    **dict.fromkeys(("actv", "forward"), ("forward", "activation")),
    **dict.fromkeys(("actv_grad", "backward"), ("backward", "activation_grad")),
    **dict.fromkeys(("grad_unreduced", "unreduced"), ("local_grad", "local_grad")),
    **dict.fromkeys(("grad_reduced", "reduced"), ("grad", "grad")),
    "param_origin": ("parameter", "weight"),
    "param_updated": ("updated", "updated"),
    **dict.fromkeys(("exp_avg", "exp_avg_sq"), ("state", "state")),
}
# By column, its metric in the table `monitors`.
_METRICS = {"min": "min", "max": "max", "mean": "mean", "norm": "norm", "zeros": "zero_share", "nans": "num_nan"}
# The name of a module's input or output, as in `fc1.output.0`.
_MODULE_TENSOR = re.compile(r"(?P<path>.*)\.(?P<side>input|output)(?:[._](?P<index>\d+))?")

# The kind of each line, and its cells.
Lines = list[tuple[str, dict[str, str]]]
# A module's tensors, by side (`input` or `output`) and index.
_Sides = dict[str, dict[str, Row]]


class _ModuleCall(NamedTuple):
    # "forward" or "backward".
    part: str
    path: str
    microbatch: int


class _ParameterTensor(NamedTuple):
    path: str
    slot: str
    tensor: Row


def steps_of(paths: tuple[Path, ...], damage: list[str]) -> Iterator[tuple[int, Lines]]:
    """The lines of some monitor files, by step and in the order of the steps."""
    by_step: dict[int, Lines] = defaultdict(list)
    for path in paths:
        for cells in files.read_csv(path, damage, "step"):
            step = entries.number(cells["step"])
            if step is None or not 0 <= step < 1 << 40:
                damage.append(f"{path} has {cells['step'][:40]!r} for a step")
            elif not (cells.get("name") or cells.get("module_name")):
                damage.append(f"{path} has a line with no name")
            else:
                by_step[int(step)].append((cells.get("scope") or folders.kind_of(path), cells))
    yield from sorted(by_step.items())


def add_step(rows: Rows, lines: Lines) -> None:
    """Add one step's lines: as series in `monitors`, and as records, so that they can be judged."""
    modules: dict[_ModuleCall, _Sides] = {}
    parameters: dict[str, list[_ParameterTensor]] = defaultdict(list)
    for kind, cells in lines:
        tensor = _tensor(cells)
        if tensor is None:
            continue
        name = cells.get("name") or cells.get("module_name") or ""
        if kind not in _KINDS:
            _add_series(rows, cells, name, kind, "")
            continue
        role, series = _KINDS[kind]
        if role in ("forward", "backward") and (match := _MODULE_TENSOR.fullmatch(name)):
            path = entries.without_wrappers(match["path"])
            _add_series(rows, cells, _full_name(path), series, match["side"])
            call = _ModuleCall(role, path, int(entries.number(cells.get("micro_step")) or 0))
            # A module moves to the end: its line, or in the second monitor its output's, comes after its children's.
            sides = modules.pop(call, {})
            sides.setdefault(match["side"], {})[match["index"] or "0"] = tensor
            modules[call] = sides
        else:
            path = entries.without_wrappers(name.removesuffix(f".{kind}"))
            slot = kind if role == "state" else ""
            _add_series(rows, cells, _full_name(path), series, slot)
            parameters[role].append(_ParameterTensor(path, slot, tensor))
    forward_first = sorted(modules, key=lambda call: call.part == "backward")
    Calls(rows, [_entry(call, modules[call]) for call in forward_first], {}, {}, None).add_all()
    _add_parameters(rows, parameters)


def add_perturbations(rows: Rows, path: Path) -> None:
    """Add the lines of a `free_benchmark.csv`, if there is one, as series and with a remark."""
    if not path.exists():
        return
    lines = files.read_csv(path, rows.damage, "api_name")
    for cells in lines:
        value = entries.number(cells.get("max_rel"))
        slot = cells.get("pert_mode")
        rows.add("monitors", name=cells["api_name"], tensor="perturbed", slot=slot, metric="max_rel", value=value)
    if lines:
        names = ", ".join(cells["api_name"] for cells in lines[:3])
        message = (
            f"msprobe's free benchmark lists {len(lines)} calls, first {names}. Healthy operators pass its "
            'fixed limit too, so this is no verdict. task="self_check" allows for conditioning'
        )
        rows.event(Remark(message))


def _add_series(rows: Rows, cells: dict[str, str], name: str, series: str, slot: str) -> None:
    for column, metric in _METRICS.items():
        value = entries.number(cells.get(column))
        if value is not None and math.isfinite(value):
            rows.add("monitors", name=name, tensor=series, slot=slot, metric=metric, value=value)


def _add_parameters(rows: Rows, by_role: dict[str, list[_ParameterTensor]]) -> None:
    """Unreduced gradients belong to the backward pass, and all else to one update."""
    for parameter in by_role["local_grad"]:
        _record_parameter(rows, parameter, "local_grad", "backward", None)
    roles = ("parameter", "grad", "updated", "state")
    if not any(by_role[role] for role in roles):
        return
    update = rows.call(Call(None, "optimizer", "update", "the optimizer", None))
    for role in roles:
        for parameter in by_role[role]:
            _record_parameter(rows, parameter, role, "optimizer", update.seq)


def _record_parameter(rows: Rows, parameter: _ParameterTensor, role: str, phase: str, call: int | None) -> None:
    module = _full_name(parameter.path.rpartition(".")[0])
    owner = Call(call, phase, "parameter", _full_name(parameter.path), module)
    rows.record(owner, role, parameter.slot, parameter.tensor)


def _full_name(path: str) -> str:
    return full_name(UNNAMED_MODEL, path)


def _tensor(cells: dict[str, str]) -> Row | None:
    """A line as a dump would describe its tensor. None if even its count or shape is NaN: no such tensor existed."""
    num_nan = entries.number(cells.get("nans"))
    if cells.get("shape") == "nan" or (num_nan is not None and not math.isfinite(num_nan)):
        return None
    tensor: dict[str, Any] = {"dtype": cells.get("dtype") or "float", "shape": None}
    if "shape" in cells:
        tensor["shape"] = [int(size[:18]) for size in re.findall(r"\d+", cells["shape"])]
    for column in ("min", "max", "mean", "norm"):
        tensor[column.title()] = cells.get(column) or None
    if num_nan is not None:
        tensor["counts"] = (min(int(num_nan), 1 << 62), None, None)
    return tensor


def _entry(call: _ModuleCall, sides: _Sides) -> Entry:
    """A module's lines as the entry that a dump would have."""
    inputs = list(sides.get("input", {}).values())
    outputs = list(sides.get("output", {}).values())
    if call.part == "forward":
        content = {"input_args": inputs, "output": outputs}
    else:
        # A backward takes the gradients of the outputs, and gives those of the inputs.
        content = {"input": outputs, "output": inputs}
    key = f"{_full_name(call.path)}.{call.part}.{call.microbatch}"
    return Entry(key, "module", call.path, None, call.part, call.microbatch, content)
