"""The tensors among an operator's arguments and results."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in a nest of lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def written_by(operator: Any, arguments: Any) -> list[torch.Tensor]:
    """The tensors in `(args, kwargs)` that the operator's schema says it writes to."""
    args, kwargs = arguments
    written = []
    for index, argument in enumerate(operator._schema.arguments):
        if not (argument.alias_info and argument.alias_info.is_write):
            continue
        if index < len(args):
            written.append(args[index])
        else:
            written.append(kwargs.get(argument.name))
    return tensors_in(written)
