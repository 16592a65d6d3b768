"""Writes a rank's steps as a dump: `dump.json`, `stack.json` and `construct.json`."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from probe.storage.layout import appearing
from probe.storage.reader.stored_run import StoredRank
from probe.utils.ranges import Ranges

Row = dict[str, Any]
_KINDS = ("module", "op", "collective")


def export(rank: StoredRank, steps: Ranges, folder: Path) -> int:
    """Returns the number of steps that had something to write."""
    is_mindspore, count = "mindspore" in rank.manifest.versions, 0
    known = _Known(is_mindspore)
    for step, calls, records in _steps(rank, known):
        data, stacks, parents = _Step(known, calls, records).files()
        if data and step in steps:
            level = "mix" if any(call["kind"] == "op" for call in calls) else "L0"
            header = {"task": "statistics", "level": level, "framework": "mindspore" if is_mindspore else "pytorch"}
            contents = {"dump": header | {"dump_data_dir": None, "data": data}, "stack": stacks, "construct": parents}
            for name, content in contents.items():
                with appearing(folder / f"step{step}" / f"rank{rank.keys.rank}" / f"{name}.json") as hidden:
                    hidden.write_text(json.dumps(content, indent=1))
            count += 1
    return count


class _Known:
    """What earlier steps have told."""

    def __init__(self, is_mindspore: bool) -> None:
        self.is_mindspore, self.is_under_ddp = is_mindspore, False
        self.modules: dict[str, Row] = {}
        self.frames: dict[int | None, list[str]] = {}
        self.placements: dict[int | None, Row] = {}


def _steps(rank: StoredRank, known: _Known) -> Iterator[tuple[int, list[Row], list[Row]]]:
    waiting: dict[int, dict[str, list[Row]]] = defaultdict(lambda: {"calls": [], "records": []})
    for segment in rank.segments:
        rows = {
            name: table.drop_columns("sketch") if name == "records" else table for name, table in segment.batch.items()
        }
        lists = defaultdict(list, {name: table.to_pylist() for name, table in rows.items() if name != "monitors"})
        known.modules |= {row["name"]: row for row in lists["modules"]}
        known.frames |= {row["stack"]: row["frames"] for row in lists["stacks"]}
        known.placements |= {row["placement"]: row for row in lists["placements"]}
        events = (json.loads(row["data"]) for row in lists["events"] if row["kind"] == "replicas")
        known.is_under_ddp |= any(each.get("by") in (None, "DistributedDataParallel") for each in events)
        for table in ("calls", "records"):
            for row in lists[table]:
                waiting[row["step"]][table].append(row)
        for step in sorted(waiting)[:-1]:
            yield step, *waiting.pop(step).values()  # type: ignore[misc]
    for step, tables in waiting.items():
        yield step, tables["calls"], tables["records"]


class _Step:
    def __init__(self, known: _Known, calls: list[Row], records: list[Row]) -> None:
        self._known, self._calls = known, {call["seq"]: call for call in calls}
        self._records: dict[tuple[int, str], list[Row]] = defaultdict(list)
        self._weights: dict[str | None, dict[str, Row]] = defaultdict(dict)
        self._gradients: dict[str | None, dict[str, Row]] = defaultdict(dict)
        for row in sorted(records, key=lambda row: row["seq"]):
            own = row["name"].rpartition(".")[2]
            if row["kind"] != "parameter":
                self._records[row["call"], row["role"]].append(row)
            elif row["role"] in ("initial", "parameter"):
                self._weights[row["module"]].setdefault(own, row)
            elif row["role"] == "local_grad" or (row["role"] == "grad" and own not in self._gradients[row["module"]]):
                self._gradients[row["module"]][own] = row
        self._names: dict[int, str] = {}
        self._counts: Counter[str] = Counter()

    def files(self) -> tuple[Row, Row, Row]:
        timed: list[tuple[float, str, Row]] = []
        stacks: dict[int | None, list[str]] = defaultdict(list)
        parents = {}
        for seq, call in sorted(self._calls.items()):
            if call["kind"] in _KINDS and (name := self._name(call)):
                self._names[seq] = name
                for position, key, content in self._entries(call, name):
                    timed.append((position, key, content))
                    parent = self._names.get(call["parent"], "")
                    is_inside = self._calls.get(call["parent"], {}).get("kind") == "module" and parent
                    parents[key] = (parent if key == name else _as(parent, "backward")) if is_inside else None
                    stacks[call["stack"]] += [key] if key == name else []
        data = {key: content for _, key, content in sorted(timed, key=lambda each: each[0])}
        grouped = [
            [names, list(map(_frame, reversed(self._known.frames.get(stack, []))))] for stack, names in stacks.items()
        ]
        return data, {str(number): each for number, each in enumerate(grouped)}, parents

    def _name(self, call: Row) -> str | None:
        known, (_, _, path) = self._known, call["name"].partition(".")
        if call["kind"] == "module":
            path = ".".join(filter(None, ("module" * known.is_under_ddp, path)))
            kind = (known.modules.get(call["name"], {}).get("type") or "Module").rpartition(".")[2]
            base = f"{'Cell' if known.is_mindspore else 'Module'}.{path}.{kind}"
            # msprobe leaves out the outermost module.
            return f"{base}.forward.{self._count(base)}" if path else None
        given = json.loads(call["arguments"] or "{}")
        if isinstance(given, dict) and "entry" in given:
            return str(given["entry"])
        namespace = call["name"].partition(".")[0]
        prefix = {"aten": "Aten", "npu": "NPU", "ops": "Primitive"}.get(namespace, namespace)
        base = f"Distributed.{call['name']}" if call["kind"] == "collective" else f"{prefix}.{path}"
        # An operator of the backward pass is a call like any other, and no gradient of a forward one.
        return f"{base}.{self._count(base)}.forward"

    def _entries(self, call: Row, name: str) -> Iterator[tuple[float, str, Row]]:
        inputs, outputs, given, taken = (
            self._records.get((call["seq"], role), []) for role in ("input", "output", "grad_output", "grad_input")
        )
        if name.endswith(".backward"):
            yield call["seq"], name, {"input": self._listed(inputs), "output": self._listed(outputs)}
        elif inputs or outputs:
            arguments = json.loads(call["arguments"] or "{}")
            by_slot = {
                row["slot"]: self._tensor(row, any(row["slot"] == each["slot"] for each in taken)) for row in inputs
            }
            args = _argument(arguments["args"], "", by_slot) if "args" in arguments else self._listed(inputs)
            content = {"input_args": args, "input_kwargs": _argument(arguments.get("kwargs", {}), "", by_slot)}
            content["output"] = self._listed(outputs, bool(given))
            if call["kind"] == "module":
                content["parameters"] = {
                    key: self._tensor(row, True) for key, row in self._weights[call["name"]].items()
                }
            yield max(row["seq"] for row in inputs + outputs), name, content
        if given or taken:
            position = max(row["seq"] for row in given + taken)
            if gradients := self._gradients.pop(call["name"], None):
                yield (
                    position - 0.5,
                    _as(name, "parameters_grad"),
                    {key: [self._tensor(row)] for key, row in gradients.items()},
                )
            yield position, _as(name, "backward"), {"input": self._listed(given), "output": self._listed(taken)}

    def _listed(self, rows: list[Row], requires_grad: bool = False) -> list[Row]:
        return [self._tensor(row, requires_grad) for row in rows]

    def _tensor(self, row: Row, requires_grad: bool = False) -> Row:
        """One NaN makes all four statistics NaN there."""
        low, high, mean, norm = row["min"], row["max"], row["mean"], row["norm"]
        below = bool(row["num_neg_inf"])
        above = (row["num_inf"] or 0) > (row["num_neg_inf"] or 0)
        if row["num_nan"]:
            low = high = mean = norm = math.nan
        elif above or below:
            low = -math.inf if below else math.inf if low is None else low
            high = math.inf if above else -math.inf if high is None else high
            mean, norm = math.nan if above and below else high if above else low, math.inf
        elif "float" not in row["dtype"] and "complex" not in row["dtype"] and None not in (low, high):
            whole = bool if row["dtype"] == "bool" else int
            low, high, mean, norm = whole(low), whole(high), None, None
        is_mindspore, dtype = self._known.is_mindspore, row["dtype"]
        tensor = {
            "type": "mindspore.Tensor" if is_mindspore else "torch.Tensor",
            "dtype": dtype.title().replace("Bf", "BF").replace("Ui", "UI") if is_mindspore else f"torch.{dtype}",
            "shape": row["shape"] or [],
            "Max": high,
            "Min": low,
            "Mean": mean,
            "Norm": norm,
        }
        tensor |= {} if is_mindspore else {"requires_grad": requires_grad}
        tensor |= {} if row["crc32"] is None else {"md5": f"{row['crc32']:08x}"}
        return tensor | _placed(self._known.placements.get(row["placement"]))

    def _count(self, base: str) -> int:
        self._counts[base] += 1
        return self._counts[base] - 1


def _as(name: str, part: str) -> str:
    head, _, index = name.rpartition(".forward.")
    return f"{head}.{part}.{index}"


def _argument(value: Any, slot: str, tensors: dict[str, Row]) -> Any:
    if isinstance(value, list):
        return [_argument(item, f"{slot}.{index}".lstrip("."), tensors) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return None if value is None else {"type": type(value).__name__, "value": value}
    if "$" not in value:
        return {key: _argument(item, f"{slot}.{key}".lstrip("."), tensors) for key, item in value.items()}
    if value["$"] == "float":
        return {"type": "float", "value": float(value["value"])}
    return {"type": "torch.dtype", "value": f"torch.{value['value']}"} if value["$"] == "dtype" else tensors.get(slot)


def _placed(placement: Row | None) -> Row:
    if placement is None:
        return {}
    mesh = placement["mesh_ranks"]
    for size in reversed(placement["mesh_shape"][1:]):
        mesh = [mesh[start : start + size] for start in range(0, len(mesh), size)]
    kinds = []
    for name, _, detail in (each.rstrip(")").partition("(") for each in placement["placements"]):
        details = {"dim": int(detail.partition(",")[0])} if "Shard" in name else {"reduce_op": detail} if detail else {}
        kinds.append({name.removeprefix("Strided"): details})
    return {"type": "torch.distributed.tensor.DTensor", "device_mesh": mesh, "placements": kinds}


def _frame(text: str) -> str:
    place, _, function = text.rpartition(" in ")
    path, _, line = place.rpartition(":")
    return f"File {path}, line {line}, in {function}, \n ..."
