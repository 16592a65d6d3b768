"""A dump's `Distributed` entries as collectives. It has no numbers for them, so each step's are counted anew."""

import math
from collections import Counter
from typing import Any

from probe.interop.msprobe import entries
from probe.interop.msprobe.entries import Entry
from probe.interop.msprobe.rows import Call, Row, Rows

# The operation, and the function's parameters. "<" marks what it sends, and ">" what it receives into.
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
    return (
        entry.kind == "collective"
        and entry.part == "forward"
        and entry.name.rpartition(".")[2] in (*_SIGNATURES, _BATCH)
    )


class Collectives:
    """Of one rank's step."""

    def __init__(self, rows: Rows, world_size: int) -> None:
        self._rows, self._everyone = rows, list(range(world_size))
        self._counts: Counter[str] = Counter()

    def add(self, entry: Entry, call: Call, parent: Call | None, stack: int | None) -> None:
        function, content = entry.name.rpartition(".")[2], entry.content
        args, kwargs = content.get("input_args") or [], content.get("input_kwargs") or {}
        if function == _BATCH:
            for each in next(iter([*args, *kwargs.values()]), None) or ():
                given = {"tensor": each["tensor"], "src": each["peer"], "dst": each["peer"], "tag": each.get("tag")}
                self._issue(each["op"], given, given, call, parent, stack)
        else:
            names = [*(name.lstrip("<>") for name in _SIGNATURES[function][1].split()[: len(args)]), *kwargs]
            before = dict(zip(names, [*args, *kwargs.values()], strict=False))
            self._issue(
                function, before, dict(zip(names, content.get("output") or (), strict=False)), call, parent, stack
            )

    def _issue(
        self, function: str, before: Row, after: Row, call: Call, parent: Call | None, stack: int | None
    ) -> None:
        rows, (op, signature) = self._rows, _SIGNATURES[function]
        sent, received = (
            [
                each
                for name in signature.split()
                if mark in name
                for _, each in entries.tensors(given.get(name.lstrip("<>")))
            ]
            for mark, given in (("<", before), (">", after))
        )
        values = {name: entries.plain(before.get(name)) for name in ("op", "src", "dst", "tag", "async_op")}
        is_p2p, other = op in ("send", "recv"), values["src" if op in ("recv", "broadcast", "scatter") else "dst"]
        other = other if type(other) is int else None
        group = self._group(None if is_p2p else before.get("group"))
        self._counts[group] += not is_p2p
        reduce_op = str(values["op"] or "SUM").rpartition(".")[2].upper() if "reduce" in op else None
        call = rows.call(call._replace(name=op), parent, stack=stack)
        rows.add(
            "collectives",
            seq=call.seq,
            time_ns=0,
            phase=call.phase,
            module=call.module,
            stack=stack,
            op=op,
            group=group,
            group_seq=None if is_p2p else self._counts[group],
            reduce_op=reduce_op,
            dtype=next((entries.dtype_name(each["dtype"]) for each in sent + received), None),
            input_numels=[math.prod(each["shape"]) for each in sent],
            output_numels=[math.prod(each["shape"]) for each in received],
            **({"peer": other, "tag": values["tag"] or 0} if is_p2p else {"root": other}),
        )
        is_root = other == rows.rank
        for slot, tensor in enumerate([] if op == "broadcast" and not is_root else sent):
            rows.record(call, "input", str(slot), tensor)
        for slot, tensor in enumerate([] if op == "reduce" and not is_root else received):
            rows.record(
                call, "output", str(slot), tensor, _STALE if function == "irecv" or values["async_op"] else None
            )
        rows.add("completions", time_ns=0, call=call.seq)

    def _group(self, given: Any) -> str:
        """Two groups of the same ranks can't be told apart. Of one of MindSpore's, a dump has only the name."""
        name = entries.plain(given)
        if isinstance(given, dict) and "group_ranks" in given:
            members, name = [int(each) for each in given["group_ranks"]], None
        else:
            members, name = ([], name) if isinstance(name, str) and "world" not in name else (self._everyone, None)
        ends = members if len(members) <= 4 else [*members[:2], "...", members[-1]]
        group = f"{name or ','.join(map(str, ends))} of step {self._rows.step}"
        if group not in self._counts:
            self._counts[group], self._rows.highest_rank = 0, max(self._rows.highest_rank, *members, 0)
            self._rows.add("groups", group=group, members=members)
        return group
