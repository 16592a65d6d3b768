"""Puts a birth into words: where it was, what went in and came out, and how it spread."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.rank import Rank
from probe.analysis.state.records import Record
from probe.checks.nonfinite.backtrack import STORED_ROLES, Birth
from probe.utils import formatting

FLOAT16_MAX = 65504.0
MAX_PATH = 30
_ZOOM = 'run again with zoom=True or level="op" to name the operator'


@dataclass
class Account:
    where: str
    source: str | None
    lines: list[str]
    advice: str


def contents(record: Record) -> str:
    counts = {"NaN": record.num_nan, "+Inf": record.num_inf - record.num_neg_inf, "-Inf": record.num_neg_inf}
    if record.num_zero is None and max(counts.values()) <= 1:  # a summary may tell only that there are some
        return " and ".join(kind for kind, count in counts.items() if count)
    return f"{' and '.join(f'{count:,} {kind}' for kind, count in counts.items() if count)} of {record.numel:,}"


def summary(record: Record) -> dict[str, Any]:
    columns = ("step", "seq", "call", "phase", "name", "module", "role", "slot", "dtype", "shape", "min", "max")
    return {"rank": record.rank} | {column: getattr(record, column) for column in (*columns, "num_nan", "num_inf")}


def path_summary(birth: Birth) -> list[dict[str, Any]]:
    path = birth.path
    return [summary(each) for each in (path if len(path) <= MAX_PATH else path[: MAX_PATH - 5] + path[-5:])]


def inputs_of(record: Record, rank: Rank) -> list[Record]:
    step = rank.step(record.step)
    if step is None or record.call is None:
        return []
    roles = {"grad_input": ("grad_output",), "updated": ("parameter", "grad"), "state": ("parameter", "grad")}
    found = [each for each in step.having("call", record.call) if each.role in roles.get(record.role, ("input",))]
    return [each for each in found if each.unread is None and (record.kind != "parameter" or each.name == record.name)]


def account(birth: Birth, rank: Rank, ranks: dict[int, Rank]) -> Account:
    record, call = birth.record, rank.call(birth.record.call)
    source = rank.sources.get(call["stack"]) if call else None
    if record.kind == "collective":
        return _in_collective(birth, rank, ranks, source)
    if birth.nature == "stored":
        line = f"it holds {contents(record)}, and no recorded update put them there"
        advice = (
            "check what writes to it: a checkpoint, an initialiser, running statistics, or code outside the optimizer"
        )
        if record.step - 1 >= rank.manifest.config.get("first_step", 0) and not _was_recorded(rank, record.step - 1):
            line += "; the step before was not recorded, so they may be older"
        return Account(record.name, None, [line], advice)
    if record.kind == "op" and call:
        return _in_operator(birth, call, rank, source)
    if record.role in ("updated", "state") and call:
        what = f"its state {record.slot}" if record.role == "state" else "the updated parameter"
        advice = "check the optimizer's eps and learning rate"
        advice += ", and keep weights and state in float32: eps=1e-8 is 0 in float16" * (record.dtype == "float16")
        line = _in_and_out(record, inputs_of(record, rank), "the parameter and its gradient", what)
        return Account(formatting.place(call["name"], record.name, formatting.line(source)), source, [line], advice)
    if (record.phase == "backward" and record.role != "loss") or record.kind == "parameter":
        return _in_backward(record, rank)
    if birth.nature == "call":
        source = own_source(rank, record.name) or source
        line = _in_and_out(record, inputs_of(record, rank), "its input", "its output")
        return Account(formatting.place(record.name, formatting.line(source)), source, [line], _advice(record, _ZOOM))
    return _before(record, call, rank, source)


def saturation(birth: Birth, rank: Rank, ranks: dict[int, Rank]) -> Account:
    record, told = birth.record, account(birth, rank, ranks)
    line = "the device raised its overflow flag there, and clamped the values, so they stay finite"
    line += "" if record.min is None else f" (min {record.min:.5g}, max {record.max:.5g} in the next record)"
    advice = "compute this part in bfloat16 or float32, and use a loss scaler that skips such steps"
    return Account(told.where, told.source, [line], advice if record.kind == "op" else f"{advice}; {_ZOOM}")


def _was_recorded(rank: Rank, number: int) -> bool:
    step = rank.step(number)
    return step is not None and step.has_records


def own_source(rank: Rank, module: str) -> str | None:
    """Where a module's forward is defined, unless it is one of the framework's own layers."""
    row = rank.modules.get(module)
    return (
        row["source"]
        if row and not row["type"].startswith(("torch.", "mindspore.", "mindtorch.", "msadapter."))
        else None
    )


def _in_and_out(record: Record, inputs: list[Record], what_in: str, what_out: str) -> str:
    out = f"{what_out} has {contents(record)}"
    floats = [each for each in inputs if "float" in each.dtype or "complex" in each.dtype] or inputs
    if not floats:
        return out
    if held := [each for each in floats if each.num_bad]:
        return f"{what_in} held {contents(held[0])}, which looks intended (a mask or a mark); {out}"
    ranges = [f"min {each.min:.3g}, max {each.max:.3g}" for each in floats if None not in (each.min, each.max)]
    if len(floats) > 1:
        return f"{what_in}{'s' * what_in.endswith('input')} were finite ({'; '.join(ranges[:3])}); {out}"
    return f"{what_in} was finite{f' ({ranges[0]})' if ranges else ''}; {out}"


def _advice(record: Record, otherwise: str) -> str:
    if record.dtype == "float16" and record.num_inf:
        return f"float16 ends at {FLOAT16_MAX:,.0f}: compute this part in bfloat16 or float32"
    return otherwise


def _in_operator(birth: Birth, call: Row, rank: Rank, source: str | None) -> Account:
    record = birth.record
    arguments = json.loads(call["arguments"] or "{}")
    node = arguments.get("node")
    inside = record.module
    if record.phase == "optimizer" and (update := rank.call(call["parent"])):
        updated = next((each.name for each in birth.path if each.kind == "parameter"), None)
        inside = ", ".join(filter(None, (update["name"], updated)))
    phase = f"backward{f' of {node}' if node else ''}" if record.phase == "backward" else None
    where = formatting.place(
        arguments.get("entry", record.name), phase, inside or rank.functions.get(call["stack"]), formatting.line(source)
    )
    if record.phase == "user":
        where += _heading_for(birth, rank)
    if record.name == "aten.lift_fresh":
        line = f"a tensor was made from numbers or an array that held {contents(record)}"
        return Account(where, source, [line], "check the data that this line turns into a tensor")
    if birth.nature == "code":
        line = f"it already held {contents(record)}, and no recorded operator made them"
        return Account(
            f"the input of {where}", source, [line], "check the data, and code outside torch that writes to it"
        )
    line = _in_and_out(record, inputs_of(record, rank), "its input", "its output")
    advice = "keep this operator's input inside its domain, with a clamp or an epsilon"
    if record.phase == "backward":
        advice = "the forward value was fine but its derivative is not: keep the input off that point with an epsilon"
    return Account(where, source, [line], _advice(record, advice))


def _heading_for(birth: Birth, rank: Rank) -> str:
    """What a value that was made outside every module turned out to be."""
    step, early = rank.step(birth.record.step), list(itertools.takewhile(lambda each: each.phase == "user", birth.path))
    storages = {each.storage for each in early if each.storage}
    for each in step.bad if step else ():
        if each.role in STORED_ROLES and each.storage in storages:
            return f", written into {each.name}"
    first = next((each for each in birth.path if each.kind != "op"), None)
    if first is not None and first.role == "loss":
        return ", on the way to the loss"
    if first is None or (first.kind, first.role) != ("module", "input"):
        return ""
    takers = itertools.takewhile(lambda each: each.role == "input", birth.path[birth.path.index(first) :])
    return f", on the way to the input of {[each.name for each in takers if each.kind == 'module'][-1]}"


def _in_collective(birth: Birth, rank: Rank, ranks: dict[int, Rank], source: str | None) -> Account:
    record, operation = birth.record, rank.operation(birth.record.call)
    place = operation.place if operation else record.name
    if birth.nature == "unseen":
        lines = [
            f"every recorded input was finite, and rank {record.rank} received {contents(record)}",
            f"{formatting.verb(birth.ranks, 'has', 'have')} no records here: it was born there, or in the call itself",
        ]
        return Account(f"or before {place}", source, lines, "record those ranks too")
    if birth.nature == "code":
        line = f"it held {contents(record)}, and every earlier record of the step was finite"
        where = f"the input of {place}"
        if operation and (module := operation.row["module"]):
            where = formatting.place(f"{module}'s own code, before {operation.title}", formatting.line(source))
        return Account(where, source, [line], _advice(record, _ZOOM))
    if birth.nature == "reduction":
        largest = max(
            (abs(value) for each in inputs_of(record, rank) for value in (each.min, each.max) if value), default=0
        )
        line = f"every rank's input was finite (up to {largest:.3g} on rank {record.rank}); "
        line += f"the result has {contents(record)}"
        return Account(
            place, source, [line], f"divide before the reduction, or reduce in a wider dtype than {record.dtype}"
        )
    line = f"rank {record.rank} received {contents(record)}, which no sender newly put in"
    return Account(
        place, source, [line], "check that senders fill the whole buffer, and then the network and the device"
    )


def _in_backward(record: Record, rank: Rank) -> Account:
    module = record.module or record.name
    if record.role == "grad_output":
        parent = rank.modules.get(module, {}).get("parent")
        where = f"the backward of {f'{parent} after ' if parent else 'the code after '}{module}"
        line, source = f"the gradient of {module}'s output has {contents(record)}", parent and own_source(rank, parent)
    elif record.role == "grad_input":
        module = _common_user(record, rank) or module
        where, source = f"the backward of {module}", own_source(rank, module)
        line = _in_and_out(record, inputs_of(record, rank), "its output's gradient", "its input's gradient")
    elif record.kind == "parameter":
        where, source = f"the gradient of {record.name}", own_source(rank, module)
        line = f"it has {contents(record)}, and every earlier record of the step was finite"
    else:
        where, source, line = f"the gradient given to {record.name}", None, f"it has {contents(record)}"
    return Account(formatting.place(where, formatting.line(source)), source, [line], _advice(record, _ZOOM))


def _common_user(record: Record, rank: Rank) -> str | None:
    """A tensor's gradient is the sum over all that use it, so with several users only their parent can be named."""
    step = rank.step(record.step)
    same = (
        [
            each
            for each in step.bad
            if (each.role, each.hash, each.storage) == (record.role, record.hash, record.storage)
        ]
        if step
        else []
    )
    users = {each.name for each in same if each.seq - record.seq < 2 * len(same)}
    innermost = [name for name in users if not any(other.startswith(f"{name}.") for other in users)]
    return formatting.common_module(*innermost) or None


def _before(record: Record, call: Row | None, rank: Rank, source: str | None) -> Account:
    if record.role == "loss":
        line = f"the loss is {'NaN' if record.num_nan else 'infinite'}, and the model's outputs before it were finite"
        advice = f"check the labels and any division or log in the loss; {_ZOOM}"
        return Account(formatting.place("the loss", formatting.line(source)), source, [line], _advice(record, advice))
    parent = call and rank.call(call["parent"])
    if parent and parent["kind"] == "module":
        source = own_source(rank, parent["name"]) or source
        where = formatting.place(f"{parent['name']}'s own code, before {record.name}", formatting.line(source))
        line = f"what it passed to {record.name} has {contents(record)}, and every earlier record inside it was finite"
        return Account(where, source, [line], _advice(record, _ZOOM))
    where = formatting.place(f"the {record.role} of {record.name}", formatting.line(source))
    line = f"it already held {contents(record)}{f' (argument {record.slot})' if record.slot else ''}"
    return Account(where, source, [line], "check this batch and its preprocessing; keep_batches=1 saves it")


def spread(birth: Birth, ranks: dict[int, Rank], damage: list[Record], num_parameters: tuple[int, int]) -> str:
    parts = []
    others = {each.rank for each in damage} - set(birth.ranks)
    if others:
        rank, born = ranks[birth.record.rank], birth.record
        later = (each for step in rank.steps() for each in step.bad if each.seq >= born.seq)
        sent = next((each for each in later if each.kind == "collective" and not each.is_only_negative_infinity), None)
        operation = rank.operation(sent.call) if sent else None
        parts.append(formatting.ranks(others) + (f" through {operation.title}" if operation else ""))
    num_bad, num_all = num_parameters
    if num_bad:
        parts.append(f"{num_bad:,} of {formatting.count(num_all, 'parameter')}")
    elif (last := birth.path[-1]) is not birth.record or not parts:
        parts.append("the loss" if last.role == "loss" else f"the {formatting.role(last.role)} of {last.name}")
    return f"reached {', then '.join(parts)}"
