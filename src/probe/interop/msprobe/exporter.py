"""Writes a rank's steps as a dump: `dump.json`, `stack.json` and `construct.json`."""

import contextlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from probe.storage import events
from probe.storage.layout import atomic_write
from probe.storage.reader.stored_run import StoredRank
from probe.storage.schema import Batch
from probe.utils.ranges import Ranges

Row = dict[str, Any]
_EXPORTED_KINDS = ("module", "op", "collective")
# By an operator's namespace, the first part of its key.
_OPERATOR_PREFIXES = {"aten": "Aten", "npu": "NPU", "ops": "Primitive"}


def export(rank: StoredRank, steps: Ranges, folder: Path) -> int:
    """Write the given steps below `folder`. Returns the number of steps that had something to write."""
    context = _RankContext(is_mindspore="mindspore" in rank.manifest.versions)
    num_written = 0
    for step, rows in _read_steps(rank, context):
        if step not in steps:
            continue
        dump = _StepExporter(context, rows).export()
        if not dump.data:
            continue
        has_operators = any(call["kind"] == "op" for call in rows.calls)
        header = {
            "task": "statistics",
            "level": "mix" if has_operators else "L0",
            "framework": "mindspore" if context.is_mindspore else "pytorch",
            "dump_data_dir": None,
        }
        step_folder = folder / f"step{step}" / f"rank{rank.keys.rank}"
        _write_json(step_folder / "dump.json", header | {"data": dump.data})
        _write_json(step_folder / "stack.json", dump.stacks)
        _write_json(step_folder / "construct.json", dump.parents)
        num_written += 1
    return num_written


def _write_json(path: Path, content: Row) -> None:
    with atomic_write(path) as hidden:
        hidden.write_text(json.dumps(content, indent=1))


@dataclass
class _RankContext:
    """What a rank's small tables have told so far."""

    is_mindspore: bool
    is_under_ddp: bool = False
    modules: dict[str, Row] = field(default_factory=dict)
    frames: dict[int | None, list[str]] = field(default_factory=dict)
    placements: dict[int | None, Row] = field(default_factory=dict)

    def update(self, batch: Batch) -> None:
        for row in _rows(batch, "modules"):
            self.modules[row["name"]] = row
        for row in _rows(batch, "stacks"):
            self.frames[row["stack"]] = row["frames"]
        for row in _rows(batch, "placements"):
            self.placements[row["placement"]] = row
        for row in _rows(batch, "events"):
            # An event that is damaged costs the dump no values, so the export goes on.
            with contextlib.suppress(ValueError):
                event = events.parse(row["kind"], row["data"] or "")
                if isinstance(event, events.ReplicaDeclaration) and event.by == "DistributedDataParallel":
                    self.is_under_ddp = True


@dataclass
class _StepRows:
    calls: list[Row] = field(default_factory=list)
    records: list[Row] = field(default_factory=list)


class _StepDump(NamedTuple):
    """The contents of one step's three files."""

    data: Row
    stacks: Row
    parents: Row


class _Entry(NamedTuple):
    # Its place among the rank's rows. A dump lists a call when it returns.
    position: float
    key: str
    content: Row


def _rows(batch: Batch, table: str) -> list[Row]:
    if table not in batch:
        return []
    if table == "records":
        return batch[table].drop_columns("sketch").to_pylist()
    return batch[table].to_pylist()


def _read_steps(rank: StoredRank, context: _RankContext) -> Iterator[tuple[int, _StepRows]]:
    pending: dict[int, _StepRows] = defaultdict(_StepRows)
    for segment in rank.segments:
        context.update(segment.batch)
        for row in _rows(segment.batch, "calls"):
            pending[row["step"]].calls.append(row)
        for row in _rows(segment.batch, "records"):
            pending[row["step"]].records.append(row)
        # The last step may go on in the next segment.
        for step in sorted(pending)[:-1]:
            yield step, pending.pop(step)
    yield from pending.items()


class _StepExporter:
    """Turns the calls and records of one step into a dump's entries."""

    def __init__(self, context: _RankContext, rows: _StepRows) -> None:
        self._context = context
        self._calls = {call["seq"]: call for call in rows.calls}
        # By call and role.
        self._records: dict[tuple[int, str], list[Row]] = defaultdict(list)
        # By module, and the parameter's name in it.
        self._weights: dict[str | None, dict[str, Row]] = defaultdict(dict)
        self._gradients: dict[str | None, dict[str, Row]] = defaultdict(dict)
        for row in sorted(rows.records, key=itemgetter("seq")):
            self._index_record(row)
        self._keys: dict[int, str] = {}
        self._num_calls: Counter[str] = Counter()

    def export(self) -> _StepDump:
        entries = []
        parents = {}
        keys_by_stack: dict[int | None, list[str]] = {}
        for seq, call in sorted(self._calls.items()):
            key = self._key(call)
            if not key:
                continue
            self._keys[seq] = key
            for entry in self._entries(call, key):
                entries.append(entry)
                parent = self._parent_module_key(call)
                sharing_stack = keys_by_stack.setdefault(call["stack"], [])
                if entry.key == key:
                    sharing_stack.append(key)
                elif parent:
                    parent = _with_part(parent, "backward")
                parents[entry.key] = parent
        entries.sort(key=attrgetter("position"))
        stacks = {}
        for number, (stack, keys) in enumerate(keys_by_stack.items()):
            innermost_first = reversed(self._context.frames.get(stack, []))
            stacks[str(number)] = [keys, list(map(_frame, innermost_first))]
        return _StepDump({entry.key: entry.content for entry in entries}, stacks, parents)

    def _index_record(self, row: Row) -> None:
        if row["kind"] != "parameter":
            self._records[row["call"], row["role"]].append(row)
            return
        name = row["name"].rpartition(".")[2]
        if row["role"] in ("initial", "parameter"):
            self._weights[row["module"]].setdefault(name, row)
        elif row["role"] == "local_grad":
            self._gradients[row["module"]][name] = row
        elif row["role"] == "grad":
            self._gradients[row["module"]].setdefault(name, row)

    def _parent_module_key(self, call: Row) -> str | None:
        parent = self._calls.get(call["parent"])
        if parent is None or parent["kind"] != "module":
            return None
        return self._keys.get(call["parent"])

    def _key(self, call: Row) -> str | None:
        """The key of the call's own entry, or None for a call that a dump does not list."""
        if call["kind"] not in _EXPORTED_KINDS:
            return None
        if call["kind"] == "module":
            return self._module_key(call["name"])
        arguments = json.loads(call["arguments"] or "{}")
        if isinstance(arguments, dict) and "entry" in arguments:
            return str(arguments["entry"])  # the call was imported from a dump
        if call["kind"] == "collective":
            base = f"Distributed.{call['name']}"
        else:
            namespace, _, name = call["name"].partition(".")
            base = f"{_OPERATOR_PREFIXES.get(namespace, namespace)}.{name}"
        # An operator of the backward pass is a call like any other, and no gradient of a forward one.
        return f"{base}.{self._next_number(base)}.forward"

    def _module_key(self, name: str) -> str | None:
        context = self._context
        path = name.partition(".")[2]
        if context.is_under_ddp:
            path = ".".join(filter(None, ("module", path)))
        if not path:
            return None  # msprobe leaves out the outermost module
        prefix = "Cell" if context.is_mindspore else "Module"
        qualified_class = context.modules.get(name, {}).get("type") or "Module"
        base = f"{prefix}.{path}.{qualified_class.rpartition('.')[2]}"
        return f"{base}.forward.{self._next_number(base)}"

    def _next_number(self, base: str) -> int:
        self._num_calls[base] += 1
        return self._num_calls[base] - 1

    def _records_of(self, call: Row, role: str) -> list[Row]:
        return self._records.get((call["seq"], role), [])

    def _entries(self, call: Row, key: str) -> Iterator[_Entry]:
        inputs = self._records_of(call, "input")
        outputs = self._records_of(call, "output")
        if key.endswith(".backward"):
            yield _Entry(call["seq"], key, {"input": self._tensors(inputs), "output": self._tensors(outputs)})
        elif inputs or outputs:
            yield _Entry(_last_seq(inputs + outputs), key, self._forward_content(call, inputs, outputs))
        grad_outputs = self._records_of(call, "grad_output")
        grad_inputs = self._records_of(call, "grad_input")
        if not grad_outputs and not grad_inputs:
            return
        position = _last_seq(grad_outputs + grad_inputs)
        if gradients := self._gradients.pop(call["name"], None):
            content = {name: [self._tensor(row)] for name, row in gradients.items()}
            yield _Entry(position - 0.5, _with_part(key, "parameters_grad"), content)
        content = {"input": self._tensors(grad_outputs), "output": self._tensors(grad_inputs)}
        yield _Entry(position, _with_part(key, "backward"), content)

    def _forward_content(self, call: Row, inputs: list[Row], outputs: list[Row]) -> Row:
        arguments = json.loads(call["arguments"] or "{}")
        by_slot = {row["slot"]: self._tensor(row) for row in inputs}
        content: Row = {}
        if "args" in arguments:
            content["input_args"] = _argument(arguments["args"], "", by_slot)
        else:
            content["input_args"] = self._tensors(inputs)
        content["input_kwargs"] = _argument(arguments.get("kwargs", {}), "", by_slot)
        content["output"] = self._tensors(outputs)
        if call["kind"] == "module":
            weights = self._weights[call["name"]]
            content["parameters"] = {name: self._tensor(row) for name, row in weights.items()}
        return content

    def _tensors(self, rows: list[Row]) -> list[Row]:
        return [self._tensor(row) for row in rows]

    def _tensor(self, row: Row) -> Row:
        """A record as a dump describes a tensor."""
        description = {"shape": row["shape"] or [], **_statistics(row)}
        if self._context.is_mindspore:
            dtype = row["dtype"].title().replace("Bf", "BF").replace("Ui", "UI")
            tensor = {"type": "mindspore.Tensor", "dtype": dtype, **description}
        else:
            dtype = f"torch.{row['dtype']}"
            tensor = {"type": "torch.Tensor", "dtype": dtype, **description}
        if row["requires_grad"] is not None:
            tensor["requires_grad"] = row["requires_grad"]
        if row["crc32"] is not None:
            tensor["md5"] = f"{row['crc32']:08x}"
        if placement := self._context.placements.get(row["placement"]):
            tensor |= _dtensor_fields(placement)
        return tensor


def _last_seq(rows: list[Row]) -> int:
    return max(map(itemgetter("seq"), rows))


def _statistics(row: Row) -> Row:
    """A record's statistics cover its finite elements, and msprobe's cover all."""
    if row["num_nan"]:
        return dict.fromkeys(("Max", "Min", "Mean", "Norm"), math.nan)
    low, high = row["min"], row["max"]
    has_neg_inf = bool(row["num_neg_inf"])
    has_pos_inf = (row["num_inf"] or 0) > (row["num_neg_inf"] or 0)
    if has_pos_inf and has_neg_inf:
        return {"Max": math.inf, "Min": -math.inf, "Mean": math.nan, "Norm": math.inf}
    if has_pos_inf:
        return {"Max": math.inf, "Min": math.inf if low is None else low, "Mean": math.inf, "Norm": math.inf}
    if has_neg_inf:
        return {"Max": -math.inf if high is None else high, "Min": -math.inf, "Mean": -math.inf, "Norm": math.inf}
    if "float" in row["dtype"] or "complex" in row["dtype"] or None in (low, high):
        return {"Max": high, "Min": low, "Mean": row["mean"], "Norm": row["norm"]}
    convert = bool if row["dtype"] == "bool" else int
    return {"Max": convert(high), "Min": convert(low), "Mean": None, "Norm": None}


def _with_part(forward_key: str, part: str) -> str:
    """The key of another entry of the same module call, such as its `backward`."""
    head, _, number = forward_key.rpartition(".forward.")
    return f"{head}.{part}.{number}"


def _argument(value: Any, slot: str, tensors: dict[str, Row]) -> Any:
    """A value from the column `arguments` as a dump has it. `tensors` holds the call's inputs by slot."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_argument(item, f"{slot}.{index}".lstrip("."), tensors) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return {"type": type(value).__name__, "value": value}
    if "$" not in value:
        return {key: _argument(item, f"{slot}.{key}".lstrip("."), tensors) for key, item in value.items()}
    if value["$"] == "float":
        return {"type": "float", "value": float(value["value"])}
    if value["$"] == "dtype":
        return {"type": "torch.dtype", "value": f"torch.{value['value']}"}
    return tensors.get(slot)


def _dtensor_fields(placement: Row) -> Row:
    mesh = placement["mesh_ranks"]
    for size in reversed(placement["mesh_shape"][1:]):
        mesh = [mesh[start : start + size] for start in range(0, len(mesh), size)]
    placements = []
    for text in placement["placements"]:
        name, _, detail = text.rstrip(")").partition("(")
        details: Row = {}
        if "Shard" in name:
            details["dim"] = int(detail.partition(",")[0])
        elif detail:
            details["reduce_op"] = detail
        placements.append({name.removeprefix("Strided"): details})
    return {"type": "torch.distributed.tensor.DTensor", "device_mesh": mesh, "placements": placements}


def _frame(text: str) -> str:
    """A frame as in `train.py:9 in forward`, in the form of a dump."""
    place, _, function = text.rpartition(" in ")
    path, _, line = place.rpartition(":")
    return f"File {path}, line {line}, in {function}, \n ..."
