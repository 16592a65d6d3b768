"""Turns a dump's `Distributed` entries into collectives. A dump doesn't number them, so each step counts anew."""

import math
from typing import Any

from probe.interop.msprobe import entries
from probe.interop.msprobe.entries import Entry
from probe.interop.msprobe.rows import Call, Row, Rows
from probe.storage.schema import P2P_OPS

# By function, its operation and its parameters. "<" marks what it sends, and ">" what it receives into.
_SIGNATURES = {
    "all_reduce": ("all_reduce", "<>tensor op group async_op"),
    "broadcast": ("broadcast", "<>tensor src group async_op"),
    "reduce": ("reduce", "<>tensor dst op group async_op"),
    "all_gather": ("all_gather", ">tensor_list <tensor group async_op"),
    "all_gather_into_tensor": ("all_gather", ">output_tensor <input_tensor group async_op"),
    "_all_gather_base": ("all_gather", ">output_tensor <input_tensor group async_op"),
    "reduce_scatter": ("reduce_scatter", ">output <input_list op group async_op"),
    "reduce_scatter_tensor": ("reduce_scatter", ">output <input op group async_op"),
    "_reduce_scatter_base": ("reduce_scatter", ">output <input op group async_op"),
    "all_to_all": ("all_to_all", ">output_tensor_list <input_tensor_list group async_op"),
    "all_to_all_single": ("all_to_all", ">output <input output_split_sizes input_split_sizes group async_op"),
    "gather": ("gather", "<tensor >gather_list dst group async_op"),
    "scatter": ("scatter", ">tensor <scatter_list src group async_op"),
    "barrier": ("barrier", "group async_op"),
    **dict.fromkeys(("send", "isend"), ("send", "<tensor dst group tag")),
    **dict.fromkeys(("recv", "irecv"), ("recv", ">tensor src group tag")),
}
_BATCH = "batch_isend_irecv"
_STALE = "it was dumped before the call had completed"


def is_known(entry: Entry) -> bool:
    """Whether the entry is a call of a collective function whose parameters are known here."""
    if entry.kind != "collective" or entry.part != "forward":
        return False
    function = entry.name.rpartition(".")[2]
    return function in _SIGNATURES or function == _BATCH


class Collectives:
    """Adds the collective calls of one rank's step to its `Rows`."""

    def __init__(self, rows: Rows, world_size: int) -> None:
        self._rows = rows
        self._all_ranks = list(range(world_size))
        # By group, how many collectives it has had in this step.
        self._counts: dict[str, int] = {}

    def add(self, entry: Entry, call: Call, parent: Call | None, stack: int | None) -> None:
        """Add an entry that `is_known`."""
        function = entry.name.rpartition(".")[2]
        args = entry.content.get("input_args") or []
        kwargs = entry.content.get("input_kwargs") or {}
        values = [*args, *kwargs.values()]
        if function == _BATCH:
            p2p_ops = next(iter(values), None) or ()
            for p2p in p2p_ops:
                arguments = {"tensor": p2p["tensor"], "src": p2p["peer"], "dst": p2p["peer"], "tag": p2p.get("tag")}
                self._add_call(p2p["op"], arguments, arguments, call, parent, stack)
            return
        _, signature = _SIGNATURES[function]
        positional = [name.lstrip("<>") for name in signature.split()[: len(args)]]
        names = [*positional, *kwargs]
        before = dict(zip(names, values, strict=False))
        # The entry's output is the arguments again, as the call left them.
        after = dict(zip(names, entry.content.get("output") or (), strict=False))
        self._add_call(function, before, after, call, parent, stack)

    def _add_call(
        self, function: str, before: Row, after: Row, call: Call, parent: Call | None, stack: int | None
    ) -> None:
        """`before` and `after` hold the arguments by name."""
        rows = self._rows
        op, signature = _SIGNATURES[function]
        sent = _marked_tensors(signature, "<", before)
        received = _marked_tensors(signature, ">", after)
        other_rank = _other_rank(op, before)
        columns: Row
        if op in P2P_OPS:
            columns = {"group": self._group(None), "peer": other_rank, "tag": entries.plain(before.get("tag")) or 0}
        else:
            group = self._group(before.get("group"))
            self._counts[group] += 1
            columns = {"group": group, "group_seq": self._counts[group], "root": other_rank}
        if "reduce" in op:
            reduce_op = str(entries.plain(before.get("op")) or "SUM")
            columns["reduce_op"] = reduce_op.rpartition(".")[2].upper()
        if tensors := sent + received:
            columns["dtype"] = entries.dtype_name(tensors[0]["dtype"])
        call = rows.call(call._replace(name=op), parent, stack=stack)
        rows.add(
            "collectives",
            seq=call.seq,
            time_ns=0,
            phase=call.phase,
            module=call.module,
            stack=stack,
            op=op,
            input_numels=[math.prod(tensor["shape"]) for tensor in sent],
            output_numels=[math.prod(tensor["shape"]) for tensor in received],
            **columns,
        )
        is_root = other_rank == rows.rank
        if op != "broadcast" or is_root:
            for slot, tensor in enumerate(sent):
                rows.record(call, "input", str(slot), tensor)
        if op != "reduce" or is_root:
            is_async = function == "irecv" or entries.plain(before.get("async_op"))
            unread = _STALE if is_async else None
            for slot, tensor in enumerate(received):
                rows.record(call, "output", str(slot), tensor, unread)
        rows.add("completions", time_ns=0, call=call.seq)

    def _group(self, argument: Any) -> str:
        """The name of a call's group, which is added on first use. Two groups of the same ranks can't be told apart."""
        given = entries.plain(argument)
        if isinstance(argument, dict) and "group_ranks" in argument:
            members = list(map(int, argument["group_ranks"]))
            name = _abbreviate(members)
        elif isinstance(given, str) and "world" not in given:
            # Of one of MindSpore's groups, a dump has only the name.
            members = []
            name = given
        else:
            members = self._all_ranks
            name = _abbreviate(members)
        group = f"{name} of step {self._rows.step}"
        if group not in self._counts:
            self._counts[group] = 0
            self._rows.highest_rank = max([self._rows.highest_rank, *members])
            self._rows.add("groups", group=group, members=members)
        return group


def _marked_tensors(signature: str, mark: str, arguments: Row) -> list[Row]:
    tensors = []
    for parameter in signature.split():
        if mark in parameter:
            for _, tensor in entries.tensors(arguments.get(parameter.lstrip("<>"))):
                tensors.append(tensor)
    return tensors


def _other_rank(op: str, arguments: Row) -> int | None:
    """The root of a collective, or the peer of a send or a receive."""
    parameter = "src" if op in ("recv", "broadcast", "scatter") else "dst"
    rank = entries.plain(arguments.get(parameter))
    if type(rank) is not int:
        return None
    return rank


def _abbreviate(members: list[int]) -> str:
    if len(members) <= 4:
        return ",".join(map(str, members))
    return f"{members[0]},{members[1]},...,{members[-1]}"
