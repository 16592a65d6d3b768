"""What each of MindSpore's communication primitives does, in the terms of the `collectives` table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mindspore import communication

from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.reader import dtype_name

# The classic primitives, whose settings are attributes, and whose result is a new tensor.
CLASSIC = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "AllGatherV": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "ReduceScatterV": "reduce_scatter",
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "AlltoAll": "all_to_all",
    "AlltoAllV": "all_to_all",
    "CollectiveScatter": "scatter",
    "CollectiveGather": "gather",
    "Barrier": "barrier",
    "Send": "send",
    "Receive": "recv",
}
# Behind `mint.distributed` and `ops.communication`. A name is one of `PREFIXES`, and then begins with a key
# of `_GENERATED`. The first key that fits counts, so longer ones come first.
PREFIXES = ("DistComm", "InnerComm")
_GENERATED = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "AllToAll": "all_to_all",
    "ReduceScatter": "reduce_scatter",
    "Reduce": "reduce",
    "Broadcast": "broadcast",
    "Scatter": "scatter",
    "Gather": "gather",
    "Barrier": "barrier",
    "Isend": "send",
    "Irecv": "recv",
}
BATCH = "DistCommBatchIsendIrecv"
_IN_PLACE = ("all_reduce", "broadcast", "reduce", "recv")


class CollectiveSpec(NamedTuple):
    """One collective or P2P call, as it is known before it runs."""

    op: str
    group: str
    members: list[int]
    inputs: list[Any]
    # None if they are what the call returns.
    outputs: list[Any] | None
    columns: dict[str, Any]


def generated_op(name: str) -> str | None:
    """The collective that the generated primitive of this name performs, if any."""
    for prefix in PREFIXES:
        if name.startswith(prefix):
            for start, op in _GENERATED.items():
                if name.startswith(prefix + start):
                    return op
    return None


def is_communication(name: str) -> bool:
    return name in CLASSIC or name.startswith(PREFIXES)


def describe_classic(primitive: Any, args: tuple[Any, ...]) -> list[CollectiveSpec]:
    """A call of a primitive such as `ops.AllReduce`."""
    op = CLASSIC[primitive.name]
    attrs = primitive.attrs
    ranks = (attrs[key] for key in ("root_rank", "dest_rank", "src_rank") if key in attrs)
    arguments = {"op_type": attrs.get("op"), "dst": next(ranks, None), "tag": attrs.get("sr_tag")}
    inputs = [] if op == "recv" else tensors_in(args[:1])
    return [_build_spec(op, attrs.get("group"), inputs, None, arguments)]


def describe_generated(name: str, arguments: Mapping[str, Any]) -> list[CollectiveSpec]:
    """A call of a generated primitive, with its arguments by name."""
    if name == BATCH:
        return _describe_batch(arguments)
    op = generated_op(name) or name
    inputs = tensors_in([arguments.get(key) for key in ("input", "input_list", "scatter_list")])
    if "Inner" in name:
        outputs = None
    elif op in _IN_PLACE:
        outputs = inputs
    else:
        outputs = tensors_in([arguments.get(key) for key in ("other", "tensor_list", "gather_list")])
    if op == "recv":
        inputs = []
    return [_build_spec(op, arguments["group"], inputs, outputs, arguments)]


def describe_reducer(reducer: Any, gradients: Any) -> list[CollectiveSpec]:
    """A call of a `DistributedGradReducer`. It is a compiled graph, whose all-reduces can be seen only as one."""
    pairs = zip(gradients, reducer.allreduce_filter, strict=True)
    reduced = [gradient for gradient, is_reduced in pairs if is_reduced]
    return [_build_spec("all_reduce", reducer.allgather.group, tensors_in(reduced), None, {"op_type": "sum"})]


def tensors_in(value: Any) -> list[Any]:
    """The tensors in nested lists and tuples, in order."""
    if isinstance(value, list | tuple):
        tensors = []
        for item in value:
            tensors += tensors_in(item)
        return tensors
    if isinstance(value, compat.BaseTensor):
        return [value]
    return []


def _describe_batch(arguments: Mapping[str, Any]) -> list[CollectiveSpec]:
    specs = []
    transfers = zip(arguments["input"], arguments["op_types"], arguments["remotes_ranks"], strict=True)
    for tensor, is_receive, peer in transfers:
        if is_receive:
            specs.append(_build_spec("recv", arguments["group"], [], [tensor], {"src": peer, "tag": 0}))
        else:
            specs.append(_build_spec("send", arguments["group"], [tensor], [], {"dst": peer, "tag": 0}))
    return specs


def _build_spec(
    op: str, group: Any, inputs: list[Any], outputs: list[Any] | None, arguments: Mapping[str, Any]
) -> CollectiveSpec:
    if group in (None, "hccl_world_group"):  # before `init`, the default group has Ascend's name on every device
        group = communication.GlobalComm.WORLD_COMM_GROUP
    members = list(communication.get_process_group_ranks(group))
    root_or_peer = _global_rank(arguments.get("dst", arguments.get("src")), members)
    columns = _columns(op, inputs, outputs, arguments, root_or_peer)

    # Leave out the tensors whose values play no part on this rank.
    is_root = root_or_peer == communication.get_rank()
    if op in ("broadcast", "scatter") and not is_root:
        inputs = []
    if op == "send" or (op in ("reduce", "gather") and not is_root):
        outputs = []
    return CollectiveSpec(op, group, members, inputs, outputs, columns)


def _global_rank(group_rank: Any, members: list[int]) -> int | None:
    if isinstance(group_rank, int) and 0 <= group_rank < len(members):
        return members[group_rank]
    return None


def _columns(
    op: str, inputs: list[Any], outputs: list[Any] | None, arguments: Mapping[str, Any], root_or_peer: int | None
) -> dict[str, Any]:
    tensors = inputs + (outputs or [])
    input_numels = [compat.numel(tensor) for tensor in inputs]
    output_numels = [compat.numel(tensor) for tensor in outputs or ()]
    if outputs is None and op in _IN_PLACE:
        output_numels = input_numels
    columns: dict[str, Any] = {
        "dtype": None,
        "input_numels": input_numels,
        "output_numels": output_numels,
        "reduce_op": None,
        "root": None,
        "peer": None,
        "tag": arguments.get("tag"),
        "input_splits": list(arguments.get("send_numel_list") or ()) or None,
        "output_splits": list(arguments.get("recv_numel_list") or ()) or None,
    }
    if tensors:
        columns["dtype"] = dtype_name(tensors[0].dtype)
    if arguments.get("op_type"):
        columns["reduce_op"] = arguments["op_type"].upper().replace("PROD", "PRODUCT")
    if op in ("send", "recv"):
        columns["peer"] = root_or_peer
    else:
        columns["root"] = root_or_peer
    return columns
