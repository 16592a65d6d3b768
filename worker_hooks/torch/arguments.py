"""The tensors among an operator's arguments and results."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def written_by(operator: Any, arguments: Any) -> list[torch.Tensor]:
    args, kwargs = arguments
    is_written = (
        (at, each) for at, each in enumerate(operator._schema.arguments) if each.alias_info and each.alias_info.is_write
    )
    return tensors_in([args[at] if at < len(args) else kwargs.get(each.name) for at, each in is_written])
