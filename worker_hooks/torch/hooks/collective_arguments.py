"""What the arguments of a c10d operator say: its tensors, and the columns of the table `collectives`."""

from collections.abc import Iterator
from typing import Any

import torch

from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.reader import dtype_name

Tensors = list[torch.Tensor]


def inputs_and_outputs(op: str, arguments: dict[str, Any]) -> tuple[Tensors, Tensors]:
    """The tensors that a call reads, and those that it writes. `arguments` are by their names in the schema."""
    if "tensors" not in arguments:
        return _tensors_named(arguments, "input"), _tensors_named(arguments, "output")
    tensors = arguments["tensors"]
    if op == "send":
        return tensors, []
    if op == "recv":
        return [], tensors
    return tensors, tensors


def columns_of(
    op: str, arguments: dict[str, Any], inputs: Tensors, outputs: Tensors, members: list[int]
) -> dict[str, Any]:
    """The call's columns in `collectives`. `members` are the group's global ranks."""
    columns: dict[str, Any] = {
        "dtype": next((dtype_name(tensor.dtype) for tensor in inputs + outputs), None),
        "input_numels": [tensor.numel() for tensor in inputs],
        "output_numels": [tensor.numel() for tensor in outputs],
        "root": _global_rank(arguments.get("root_rank"), members),
        "peer": _global_rank(arguments.get("dst", arguments.get("src")), members),
        "tag": arguments.get("tag"),
        "reduce_op": arguments.get("reduce_op_name"),
    }
    if "reduce_op" in arguments:
        columns["reduce_op"] = compat.reduce_op_name(arguments["reduce_op"])
    if op == "all_to_all":
        columns["input_splits"] = _splits(inputs, arguments.get("input_split_sizes"), len(members))
        columns["output_splits"] = _splits(outputs, arguments.get("output_split_sizes"), len(members))
    return columns


def _tensors_named(arguments: dict[str, Any], prefix: str) -> Tensors:
    tensors: Tensors = []
    for name, value in arguments.items():
        if name.startswith(prefix) and not name.endswith("split_sizes"):
            tensors.extend(_flatten(value))
    return tensors


def _flatten(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    for item in value:
        yield from _flatten(item)


def _global_rank(group_rank: int | None, members: list[int]) -> int | None:
    if group_rank is None or not 0 <= group_rank < len(members):
        return None
    return members[group_rank]


def _splits(tensors: Tensors, rows: list[int] | None, num_members: int) -> list[int]:
    """The number of elements for each member."""
    if rows is None:  # one tensor for each member
        return [tensor.numel() for tensor in tensors]
    if not rows:  # one tensor, split evenly
        return [tensors[0].numel() // max(num_members, 1)] * num_members
    row_numel = tensors[0].shape[1:].numel()
    return [num_rows * row_numel for num_rows in rows]
