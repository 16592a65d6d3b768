"""Reads the autograd graph behind a loss, and leaves it as it is."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

# They pass values on as they are, though perhaps in another shape or type.
PASSING = frozenset(
    (
        "Alias", "Clone", "Permute", "ReshapeAlias", "Select", "Slice", "Squeeze", "T", "ToCopy", "Transpose",
        "UnsafeView", "Unsqueeze", "View",
    )
)  # fmt: skip


def kind_of(node: Any) -> str:
    """As in "LogSoftmax" for `LogSoftmaxBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def earlier_nodes(node: Any) -> list[Any]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def walk(roots: Iterable[Any], limit: int, passes_through: Callable[[Any], bool] = lambda node: True) -> list[Any]:
    """Up to about `limit` nodes, those nearest to the loss first."""
    nodes = [root.grad_fn for root in roots if isinstance(root, torch.Tensor) and root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        if len(nodes) >= limit:
            break
        if passes_through(node):
            new = [earlier for earlier in dict.fromkeys(earlier_nodes(node)) if earlier not in seen]
            seen.update(new)
            nodes += new
    return nodes
