"""The CSV files of msprobe's two monitors, and of its free benchmark."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from probe.interop.msprobe import entries, files, folders
from probe.interop.msprobe.calls import UNNAMED_MODEL, Calls
from probe.interop.msprobe.entries import Entry
from probe.interop.msprobe.rows import Call, Row, Rows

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
_METRICS = {"min": "min", "max": "max", "mean": "mean", "norm": "norm", "zeros": "zero_share", "nans": "num_nan"}
_PORT = re.compile(r"(.*)\.(input|output)(?:[._](\d+))?")
# The kind of each line, and its cells.
Lines = list[tuple[str, dict[str, str]]]


def steps_of(paths: tuple[Path, ...], damage: list[str]) -> Iterator[tuple[int, Lines]]:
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
    modules: dict[tuple[str, str, int], dict[str, dict[str, Row]]] = {}
    parameters: dict[str, list[tuple[str, str, Row]]] = defaultdict(list)
    for kind, cells in lines:
        path, (role, series) = cells.get("name") or cells.get("module_name") or "", _KINDS.get(kind, ("", kind))
        port, tensor = _PORT.fullmatch(path) if role in ("forward", "backward") else None, _tensor(cells)
        if tensor is None:
            continue
        slot = kind if role == "state" else port[2] if port else ""
        name = entries.without_wrappers(port[1] if port else path.removesuffix(f".{kind}"))
        for column, metric in _METRICS.items():
            if (value := entries.number(cells.get(column))) is not None and math.isfinite(value):
                rows.add(
                    "monitors", name=_full(name) if role else path, tensor=series, slot=slot, metric=metric, value=value
                )
        if port:
            # A module's line comes after its children's, or in the second monitor, that of its output does.
            key = (role, name, int(entries.number(cells.get("micro_step")) or 0))
            sides = modules[key] = modules.pop(key, {})
            sides.setdefault(port[2], {})[port[3] or "0"] = tensor
        elif role:
            parameters[role].append((name, slot, tensor))
    listed = [_entry(*key, sides) for key, sides in sorted(modules.items(), key=lambda each: each[0][0] == "backward")]
    Calls(rows, listed, {}, {}, None).add_all()
    call = None
    for role in ("local_grad", "parameter", "grad", "updated", "state"):
        if role != "local_grad" and parameters[role] and call is None:
            call = rows.call(Call(None, "optimizer", "update", "the optimizer", None)).seq
        for name, slot, tensor in parameters[role]:
            own = Call(
                call,
                "backward" if call is None else "optimizer",
                "parameter",
                _full(name),
                _full(name.rpartition(".")[0]),
            )
            rows.record(own, role, slot, tensor)


def add_perturbations(rows: Rows, path: Path) -> None:
    lines = files.read_csv(path, rows.damage, "api_name") if path.exists() else []
    for cells in lines:
        value = entries.number(cells.get("max_rel"))
        rows.add(
            "monitors",
            name=cells["api_name"],
            tensor="perturbed",
            slot=cells.get("pert_mode"),
            metric="max_rel",
            value=value,
        )
    if lines:
        names = ", ".join(cells["api_name"] for cells in lines[:3])
        rows.event(
            "remark",
            message=f"msprobe's free benchmark lists {len(lines)} calls, first {names}. Healthy operators pass its "
            'fixed limit too, so this is no verdict. task="self_check" allows for conditioning',
        )


def _full(path: str) -> str:
    return f"{UNNAMED_MODEL}.{path}" if path else UNNAMED_MODEL


def _tensor(cells: dict[str, str]) -> Row | None:
    """None for a line of nothing but NaN, its count too: no such tensor existed."""
    num_nan = entries.number(cells.get("nans"))
    if cells.get("shape") == "nan" or (num_nan is not None and not math.isfinite(num_nan)):
        return None
    shape = [int(size[:18]) for size in re.findall(r"\d+", cells["shape"])] if "shape" in cells else None
    tensor: dict[str, Any] = {"dtype": cells.get("dtype") or "float", "shape": shape}
    tensor |= {key.title(): cells.get(key) or None for key in ("min", "max", "mean", "norm")}
    return tensor | ({} if num_nan is None else {"counts": (min(int(num_nan), 1 << 62), None, None)})


def _entry(part: str, name: str, index: int, sides: dict[str, dict[str, Row]]) -> Entry:
    inputs, outputs = (list(sides.get(side, {}).values()) for side in ("input", "output"))
    content = {"input_args": inputs, "output": outputs} if part == "forward" else {"input": outputs, "output": inputs}
    return Entry(f"{_full(name)}.{part}.{index}", "module", name, None, part, index, content)
