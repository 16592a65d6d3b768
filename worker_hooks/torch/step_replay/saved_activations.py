"""Finds what the compiled graphs of a forward pass have saved for backward. It is in memory until then anyway."""

import contextlib
from typing import Any, NamedTuple

import torch

from probe.worker_hooks.torch import compat


class SavedSlot(NamedTuple):
    """Names a saved tensor alike in every pass through the same graphs."""

    # Which of the pass's calls of compiled graphs, and the graph's autograd function.
    call: int
    function: type
    position: int


def saved_activations(outputs: list[Any], first_node: int) -> dict[SavedSlot, torch.Tensor]:
    """Of the autograd nodes from the number `first_node` on that lead to `outputs`. Weights are among them."""
    saved = {}
    for call, node in enumerate(_compiled_nodes(outputs, first_node)):
        for position, tensor in enumerate(compat.saved_by_compiled(node)):
            if tensor is not None and tensor.is_floating_point():
                saved[SavedSlot(call, type(node), position)] = tensor
    return saved


def _compiled_nodes(outputs: list[Any], first_node: int) -> list[Any]:
    """In the order in which they were made."""
    unvisited = []
    for output in outputs:
        # Autograd refuses to rebase some views, which the job may never use.
        with contextlib.suppress(RuntimeError):
            unvisited.append(getattr(output, "grad_fn", None))
    visited = set()
    while unvisited:
        node = unvisited.pop()
        if node is None or node in visited or node._sequence_nr() < first_node:
            continue
        visited.add(node)
        unvisited += [earlier for earlier, _ in node.next_functions]
    return sorted(filter(compat.is_compiled_node, visited), key=lambda node: node._sequence_nr())
