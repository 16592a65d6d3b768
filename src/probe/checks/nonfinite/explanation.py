"""Puts an origin into words: where it was, what went in and came out, and what to try."""

import itertools
import json
from dataclasses import dataclass, replace

from probe.analysis.ingest.rank_updates import Row
from probe.analysis.ingest.step_summary import FLOAT16_MAX
from probe.analysis.state.rank import Rank
from probe.analysis.state.records import Record
from probe.checks.nonfinite.gradient_boundary import first_spoilt_module
from probe.checks.nonfinite.origin import STORED_ROLES, Origin, is_of_cheap_tier, may_lack_inputs
from probe.storage.schema import MASTER_SUFFIX
from probe.utils import formatting

# By the role of a result, the roles of what it was computed from. For all others that is "input".
_INPUT_ROLES = {"grad_input": ("grad_output",), "updated": ("parameter", "grad"), "state": ("parameter", "grad")}
MAX_RANGES_SHOWN = 3


@dataclass
class Explanation:
    """The parts of a finding that depend on the kind of origin."""

    where: str
    source: str | None
    # The first says what went in and what came out.
    details: list[str]
    advice: str
    # Whether `where` is only the first place in which the value was seen.
    may_be_earlier: bool = False


def explain(origin: Origin, rank: Rank) -> Explanation:
    record = origin.record
    call = rank.call(record.call)
    is_gradient = record.role == "grad" or (record.kind == "collective" and record.phase == "backward")
    if is_gradient and origin.kind == "code" and (module := first_spoilt_module(record, rank)):
        return _at_gradient_boundary(module, record, rank)
    if record.kind == "collective":
        return _in_collective(origin, rank, rank.source_of(call))
    if origin.kind == "stored":
        return _in_stored_tensor(record, rank)
    if record.kind == "op" and call:
        return _in_operator(origin, call, rank)
    if record.role in ("updated", "state") and call:
        return _in_update(record, call, rank)
    if (record.phase == "backward" and record.role != "loss") or record.kind == "parameter":
        return _in_backward(record, rank)
    if origin.kind == "call":
        source = rank.source_of_module(record.name) or rank.source_of(call)
        detail = _in_and_out(record, rank, "its input", "its output")
        return Explanation(_at(record.name, source), source, [detail], _advice(record, _rerun_advice(rank)))
    if record.role == "loss":
        return _in_loss(record, rank, rank.source_of(call))
    return _before_module(record, call, rank)


def explain_saturation(origin: Origin, rank: Rank) -> Explanation:
    record = origin.record
    detail = "the device raised its overflow flag there, and clamped the values, so they stay finite"
    if record.min is not None:
        detail += f" (min {record.min:.5g}, max {record.max:.5g} in the next record)"
    advice = "compute this part in bfloat16 or float32, and use a loss scaler that skips such steps"
    if record.kind != "op":
        advice += f"; {_rerun_advice(rank)}"
    return replace(explain(origin, rank), details=[detail], advice=advice)


def inputs_of(record: Record, rank: Rank) -> list[Record]:
    """The records that its call computed it from."""
    step = rank.step(record.step)
    if step is None or record.call is None:
        return []
    roles = _INPUT_ROLES.get(record.role, ("input",))
    inputs = [given for given in step.having("call", record.call) if given.role in roles and given.unread is None]
    inputs = [given for given in inputs if given.kind != "batch"]
    if record.kind == "parameter":
        return [given for given in inputs if given.name == record.name]
    return inputs


def describe_counts(num_nan: int, num_pos_inf: int, num_neg_inf: int, numel: int | None) -> str:
    """As in "3 NaN and 1 +Inf of 1,024". Without `numel`, it is only known that there are some."""
    counts = {"NaN": num_nan, "+Inf": num_pos_inf, "-Inf": num_neg_inf}
    counts = {kind: count for kind, count in counts.items() if count}
    if numel is None or not counts:
        return " and ".join(counts)
    listed = " and ".join(f"{count:,} {kind}" for kind, count in counts.items())
    return f"{listed} of {numel:,}"


def operator_advice(is_backward: bool) -> str:
    if is_backward:
        return "the forward value was fine but its derivative is not: keep the input off that point with an epsilon"
    return "keep this operator's input inside its domain, with a clamp or an epsilon"


def _rerun_advice(rank: Rank) -> str:
    """Only a launched job can zoom."""
    options = 'zoom=True or level="op"' if rank.manifest.launcher else 'level="op"'
    return f"run again with {options} to name the operator"


def _contents(record: Record) -> str:
    counts = (record.num_nan, record.num_inf - record.num_neg_inf, record.num_neg_inf)
    is_only_summary = record.num_zero is None and max(counts) <= 1
    return describe_counts(*counts, None if is_only_summary else record.numel)


def _at(name: str, source: str | None) -> str:
    return formatting.place(name, formatting.line(source))


def _in_and_out(record: Record, rank: Rank, what_in: str, what_out: str) -> str:
    result = f"{what_out} has {_contents(record)}"
    inputs = inputs_of(record, rank)
    if may_lack_inputs(record, rank) and not any(given.num_bad for given in inputs):
        return f"all that was read before it was finite; {result}"
    inputs = [given for given in inputs if "float" in given.dtype or "complex" in given.dtype] or inputs
    if not inputs:
        return result
    ranges = []
    for given in inputs:
        if given.num_bad:
            return f"{what_in} held {_contents(given)}, which looks intended (a mask or a mark); {result}"
        if given.min is not None and given.max is not None:
            ranges.append(f"min {given.min:.3g}, max {given.max:.3g}")
    if len(inputs) > 1:
        subject = f"{what_in}s" if what_in.endswith("input") else what_in
        return f"{subject} were finite ({'; '.join(ranges[:MAX_RANGES_SHOWN])}); {result}"
    if ranges:
        return f"{what_in} was finite ({ranges[0]}); {result}"
    return f"{what_in} was finite; {result}"


def _advice(record: Record, otherwise: str) -> str:
    if record.dtype == "float16" and record.num_inf:
        return f"float16 ends at {FLOAT16_MAX:,.0f}: compute this part in bfloat16 or float32"
    return otherwise


def _in_stored_tensor(record: Record, rank: Rank) -> Explanation:
    detail = f"it holds {_contents(record)}, and no recorded update put them there"
    previous = rank.step(record.step - 1)
    if record.step > rank.first_step:
        if previous is None or not previous.has_records:
            detail += "; the step before was not recorded, so they may be older"
        elif previous.skipped_signals & {"weights", "buffers"}:
            detail += "; the update before was not recorded, so they may be older"
        elif "modules" not in previous.signals and not any(previous.having("name", record.name)):
            detail += "; the step before did not read it, so they may be older"
    advice = "check what writes to it: a checkpoint, an initialiser, running statistics, or code outside the optimizer"
    return Explanation(record.name, None, [detail], advice)


def _in_update(record: Record, call: Row, rank: Rank) -> Explanation:
    source = rank.source_of(call)
    result = f"its state {record.slot}" if record.role == "state" else "the updated parameter"
    advice = "check the optimizer's eps and learning rate"
    has_read_parameter = any(given.role == "parameter" for given in inputs_of(record, rank))
    # No forward pass uses a master weight, so nothing else shows that it was finite.
    if record.name.endswith(MASTER_SUFFIX) and not has_read_parameter:
        detail = _in_and_out(record, rank, "its gradient", result)
        detail += "; the master weight was last read after the update before"
        advice += ", and what else writes to the master weights"
    else:
        detail = _in_and_out(record, rank, "the parameter and its gradient", result)
    if record.dtype == "float16":
        advice += ", and keep weights and state in float32: eps=1e-8 is 0 in float16"
    return Explanation(formatting.place(call["name"], record.name, formatting.line(source)), source, [detail], advice)


def _in_operator(origin: Origin, call: Row, rank: Rank) -> Explanation:
    record = origin.record
    source = rank.source_of(call)
    where = _operator_place(origin, call, rank)
    if record.name == "aten.lift_fresh":
        detail = f"a tensor was made from numbers or an array that held {_contents(record)}"
        return Explanation(where, source, [detail], "check the data that this line turns into a tensor")
    if origin.kind == "code":
        detail = f"it already held {_contents(record)}, and no recorded operator made them"
        advice = "check the data, and code outside torch that writes to it"
        return Explanation(f"the input of {where}", source, [detail], advice)
    advice = operator_advice(record.phase == "backward")
    return Explanation(where, source, [_in_and_out(record, rank, "its input", "its output")], _advice(record, advice))


def _operator_place(origin: Origin, call: Row, rank: Rank) -> str:
    record = origin.record
    arguments = json.loads(call["arguments"] or "{}")
    inside = record.module
    if record.phase == "optimizer" and (update := rank.call(call["parent"])):
        parameter = next((later.name for later in origin.path if later.kind == "parameter"), None)
        inside = ", ".join(filter(None, (update["name"], parameter)))
    phase = None
    if record.phase == "backward":
        phase = f"backward of {arguments['node']}" if arguments.get("node") else "backward"
    inside = inside or rank.functions.get(call["stack"])
    where = formatting.place(arguments.get("entry", record.name), phase, inside, formatting.line(rank.source_of(call)))
    if record.phase == "user" and (destination := _destination(origin, rank)):
        return f"{where}, {destination}"
    return where


def _destination(origin: Origin, rank: Rank) -> str | None:
    """What a value that was made outside every module turned out to be."""
    outside = itertools.takewhile(lambda record: record.phase == "user", origin.path)
    storages = {record.storage for record in outside if record.storage}
    if step := rank.step(origin.record.step):
        for record in step.nonfinite_as(*STORED_ROLES):
            if record.storage in storages:
                return f"written into {record.name}"
    after_operators = list(itertools.dropwhile(lambda record: record.kind == "op", origin.path))
    if not after_operators:
        return None
    first = after_operators[0]
    if first.role == "loss":
        return "on the way to the loss"
    if first.kind != "module" or first.role != "input":
        return None
    inputs = itertools.takewhile(lambda record: record.role == "input", after_operators)
    modules = [record.name for record in inputs if record.kind == "module"]
    return f"on the way to the input of {modules[-1]}"


def _in_collective(origin: Origin, rank: Rank, source: str | None) -> Explanation:
    record = origin.record
    call = rank.collective(record.call)
    where = call.place if call else record.name
    if origin.kind == "unseen":
        details = [
            f"every recorded input was finite, and rank {record.rank} received {_contents(record)}",
            f"{formatting.verb(origin.ranks, 'has', 'have')} no records here: it began there, or in the call itself",
        ]
        return Explanation(where, source, details, "record those ranks too", may_be_earlier=True)
    if origin.kind == "code":
        detail = f"it held {_contents(record)}, and every earlier record of the step was finite"
        if call and call.row["module"]:
            where = _at(f"{call.row['module']}'s own code, before {call.title}", source)
        elif call and (block := _block_in_backward(record, rank)):
            source = rank.source_of_module(block)
            where = _at(f"the backward of {block}, at {call.title}", source)
            return Explanation(where, source, [detail], _advice(record, _rerun_advice(rank)), may_be_earlier=True)
        else:
            where = f"the input of {where}"
        return Explanation(where, source, [detail], _advice(record, _rerun_advice(rank)))
    if origin.kind == "reduction":
        largest = 0.0
        for given in inputs_of(record, rank):
            largest = max(largest, abs(given.min or 0), abs(given.max or 0))
        detail = f"every rank's input was finite (up to {largest:.3g} on rank {record.rank}); "
        detail += f"the result has {_contents(record)}"
        advice = f"divide before the reduction, or reduce in a wider dtype than {record.dtype}"
        return Explanation(where, source, [detail], advice)
    detail = f"rank {record.rank} received {_contents(record)}, which no sender newly put in"
    advice = "check that senders fill the whole buffer, and then the network and the device"
    return Explanation(where, source, [detail], advice)


def _at_gradient_boundary(module: str, record: Record, rank: Rank) -> Explanation:
    source = rank.source_of_module(module)
    detail = f"the gradients of the layers after {module} are finite, and from there to the first layer none is"
    where = _at(f"the backward of {module}", source)
    return Explanation(where, source, [detail], _advice(record, _rerun_advice(rank)), may_be_earlier=True)


def _block_in_backward(record: Record, rank: Rank) -> str | None:
    """At level `auto`, the last block that the backward pass had entered."""
    step = rank.step(record.step)
    if step is None or record.phase != "backward" or not is_of_cheap_tier(record, rank):
        return None
    gradients = (found for found in step.having("role", "grad_output", newest_first=True) if found.seq < record.seq)
    return next((gradient.name for gradient in gradients), None)


def _in_backward(record: Record, rank: Rank) -> Explanation:
    module = record.module or record.name
    source = None
    if record.role == "grad_output":
        parent = rank.modules.get(module, {}).get("parent")
        where = f"the backward of {parent or 'the code'} after {module}"
        if parent:
            source = rank.source_of_module(parent)
        detail = f"the gradient of {module}'s output has {_contents(record)}"
    elif record.role == "grad_input":
        module = _common_user(record, rank) or module
        where = f"the backward of {module}"
        source = rank.source_of_module(module)
        detail = _in_and_out(record, rank, "its output's gradient", "its input's gradient")
    elif record.kind == "parameter":
        where = f"the gradient of {record.name}"
        source = rank.source_of_module(module)
        detail = f"it has {_contents(record)}, and every earlier record of the step was finite"
    else:
        where = f"the gradient given to {record.name}"
        detail = f"it has {_contents(record)}"
    return Explanation(_at(where, source), source, [detail], _advice(record, _rerun_advice(rank)))


def _common_user(record: Record, rank: Rank) -> str | None:
    """A tensor's gradient is the sum over all that use it, so with several users only their parent can be named."""
    step = rank.step(record.step)
    if step is None:
        return None
    tensor = (record.hash, record.storage)
    same = [other for other in step.nonfinite_as(record.role) if (other.hash, other.storage) == tensor]
    users = {other.name for other in same if other.seq - record.seq < 2 * len(same)}
    innermost = [name for name in users if not _holds_any(name, users)]
    return formatting.common_module(*innermost) or None


def _holds_any(module: str, names: set[str]) -> bool:
    return any(name.startswith(f"{module}.") for name in names)


def _in_loss(record: Record, rank: Rank, source: str | None) -> Explanation:
    detail = "the loss is NaN" if record.num_nan else "the loss is infinite"
    step = rank.step(record.step)
    if step is not None and "activations" not in step.signals:
        detail += ", and the model's outputs before it were not all read"
        return Explanation(
            _at("the loss", source), source, [detail], "record the forward pass too", may_be_earlier=True
        )
    detail += ", and the model's outputs before it were finite"
    advice = f"check the labels and any division or log in the loss; {_rerun_advice(rank)}"
    return Explanation(_at("the loss", source), source, [detail], _advice(record, advice))


def _before_module(record: Record, call: Row | None, rank: Rank) -> Explanation:
    source = rank.source_of(call)
    parent = call and rank.call(call["parent"])
    if parent and parent["kind"] == "module":
        source = rank.source_of_module(parent["name"]) or source
        where = _at(f"{parent['name']}'s own code, before {record.name}", source)
        detail = f"what it passed to {record.name} has {_contents(record)}"
        detail += ", and every earlier record inside it was finite"
        return Explanation(where, source, [detail], _advice(record, _rerun_advice(rank)))
    detail = f"it already held {_contents(record)}"
    if record.slot:
        detail += f" (argument {record.slot})"
    advice = "check this batch and its preprocessing; keep_batches=1 saves it"
    return Explanation(_at(f"the {record.role} of {record.name}", source), source, [detail], advice)
