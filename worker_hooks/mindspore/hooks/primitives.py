"""What each of MindSpore's communication primitives does, in the terms of the `collectives` table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mindspore import communication

from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.reader import dtype_name

# Those whose settings are attributes, and whose result is a new tensor.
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
# Behind `mint.distributed` and `ops.communication`. The names go on after one of `PREFIXES`, and the longest fits.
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


class Described(NamedTuple):
    op: str
    group: str
    members: list[int]
    inputs: list[Any]
    # None if they are what the call returns.
    outputs: list[Any] | None
    columns: dict[str, Any]


def generated_op(name: str) -> str | None:
    rest = next((name.removeprefix(prefix) for prefix in PREFIXES if name.startswith(prefix)), "")
    return next((op for start, op in _GENERATED.items() if rest.startswith(start)), None)


def is_communication(name: str) -> bool:
    return name in CLASSIC or name.startswith(PREFIXES)


def of_classic(primitive: Any, args: tuple[Any, ...]) -> list[Described]:
    op, attrs = CLASSIC[primitive.name], primitive.attrs
    ranks = (attrs[key] for key in ("root_rank", "dest_rank", "src_rank") if key in attrs)
    given = {"op_type": attrs.get("op"), "dst": next(ranks, None), "tag": attrs.get("sr_tag")}
    inputs = [] if op == "recv" else tensors_in(args[:1])
    return [_described(op, attrs.get("group"), inputs, None, given)]


def of_generated(name: str, given: Mapping[str, Any]) -> list[Described]:
    if name == BATCH:
        parts = zip(given["input"], given["op_types"], given["remotes_ranks"], strict=True)
        return [
            _described("recv", given["group"], [], [tensor], {"src": peer, "tag": 0})
            if is_receive
            else _described("send", given["group"], [tensor], [], {"dst": peer, "tag": 0})
            for tensor, is_receive, peer in parts
        ]
    op = generated_op(name) or name
    inputs = tensors_in([given.get(key) for key in ("input", "input_list", "scatter_list")])
    outputs = tensors_in([given.get(key) for key in ("other", "tensor_list", "gather_list")])
    outputs = inputs if op in _IN_PLACE else outputs
    return [_described(op, given["group"], [] if op == "recv" else inputs, None if "Inner" in name else outputs, given)]


def of_reducer(reducer: Any, gradients: Any) -> list[Described]:
    """It is a compiled graph, whose all-reduces can be seen only as one."""
    reduced = [each for each, is_reduced in zip(gradients, reducer.allreduce_filter, strict=True) if is_reduced]
    return [_described("all_reduce", reducer.allgather.group, tensors_in(reduced), None, {"op_type": "sum"})]


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, compat.BaseTensor) else []


def _described(
    op: str, group: Any, inputs: list[Any], outputs: list[Any] | None, given: Mapping[str, Any]
) -> Described:
    """Before `init`, the default group goes by Ascend's name on every device."""
    group = communication.GlobalComm.WORLD_COMM_GROUP if group in (None, "hccl_world_group") else group
    members = list(communication.get_process_group_ranks(group))
    other = given.get("dst", given.get("src"))
    other = members[other] if isinstance(other, int) and 0 <= other < len(members) else None
    is_p2p, sizes = op in ("send", "recv"), [compat.numel(each) for each in inputs]
    columns = {
        "dtype": next((dtype_name(each.dtype) for each in inputs + (outputs or [])), None),
        "input_numels": sizes,
        "output_numels": sizes
        if outputs is None and op in _IN_PLACE
        else [compat.numel(each) for each in outputs or ()],
        "reduce_op": given["op_type"].upper().replace("PROD", "PRODUCT") if given.get("op_type") else None,
        "root": None if is_p2p else other,
        "peer": other if is_p2p else None,
        "tag": given.get("tag"),
        "input_splits": list(given.get("send_numel_list") or ()) or None,
        "output_splits": list(given.get("recv_numel_list") or ()) or None,
    }
    is_root = other == communication.get_rank()
    inputs = [] if op in ("broadcast", "scatter") and not is_root else inputs
    outputs = [] if op == "send" or (op in ("reduce", "gather") and not is_root) else outputs
    return Described(op, group, members, inputs, outputs, columns)
