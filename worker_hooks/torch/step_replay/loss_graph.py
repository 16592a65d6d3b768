"""Watches the autograd nodes between the models and the loss, since that code can't be called again.

It only holds on to their small tensors. They are read if the step goes wrong.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.reader import PLAIN_TYPES
from probe.worker_hooks.torch.step_replay.kept_passes import Edge
from probe.worker_hooks.torch.step_replay.line_tracer import LineTracer, Position

MAX_NODES = 200
MAX_GRAPHS = 256
MAX_TENSOR_BYTES = 4 << 20
MAX_BYTES = 16_000_000
MAX_SHAPES = 64
# The saved numbers that it takes to run a node's operator again.
_NUMBERS = ("exponent", "self_sym_numel", "reduction")


@dataclass(eq=False)
class LossNode:
    """What is left of an autograd node after its backward pass. A tensor that was too large is absent."""

    name: str
    number: int
    # The nodes that made its inputs, as far as they are part of the loss code.
    earlier: list["LossNode"] = field(default_factory=list)
    position: Position = field(default_factory=Position)
    # By the name of the operator's argument, or "result".
    saved: dict[str, Any] = field(default_factory=dict)
    # None until it has run, and if any is too large.
    received: list[torch.Tensor] | None = None
    produced: list[torch.Tensor] | None = None

    @property
    def operator(self) -> str:
        """As in "aten.log_softmax". A custom function has its own name."""
        match = re.fullmatch(r"(.+)Backward\d+", self.name)
        if match is None:
            return self.name.removesuffix("Backward")
        return "aten." + re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", match[1]).lower()


class LossGraphs:
    """Holds the loss code's nodes of each backward pass of the open step."""

    def __init__(self, lines: LineTracer) -> None:
        # Each in the order in which the forward code made them.
        self.graphs: list[list[LossNode]] = []
        self._lines = lines
        self._num_bytes = 0
        self._handles: list[Any] = []
        # By the names of a graph's nodes.
        self._positions: dict[tuple[str, ...], list[Position]] = {}

    def watch(self, roots: Iterable[Any], models: list[range]) -> set[Edge]:
        """A backward pass is about to start. Returns the edges by which it leaves the loss code.

        `models` are the numbers of the nodes that belong to a model.
        """
        edges: set[Edge] = set()
        if len(self.graphs) >= MAX_GRAPHS:
            return edges
        with compat.unobserved():
            nodes = self._walk(roots, models, edges)
        nodes.sort(key=lambda node: node.number)
        self._add_positions(nodes)
        self.graphs.append(nodes)
        return edges

    def end_backward(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def clear(self) -> None:
        self.graphs = []
        self._num_bytes = 0

    def _walk(self, roots: Iterable[Any], models: list[range], edges: set[Edge]) -> list[LossNode]:
        first = min(numbers.start for numbers in models)
        unvisited: list[tuple[Any, int, LossNode | None]] = [
            (root.grad_fn, root.output_nr, None) for root in roots if isinstance(root, torch.Tensor)
        ]
        found: dict[Any, LossNode] = {}
        for node, index, later in unvisited:
            if node is None or hasattr(node, "variable"):  # it accumulates into a leaf
                continue
            if node not in found:
                number = node._sequence_nr()
                if number < first or any(number in numbers for numbers in models) or len(found) >= MAX_NODES:
                    edges.add((number, index))
                    continue
                found[node] = watched = LossNode(type(node).__name__, number, saved=self._saved_by(node))
                self._handles.append(node.register_hook(functools.partial(self._after_node, watched)))
                unvisited += [(earlier, output, watched) for earlier, output in node.next_functions]
            if later is not None:
                later.earlier.append(found[node])
        return list(found.values())

    def _saved_by(self, node: Any) -> dict[str, Any]:
        tensor_names, number_names = _saved_names(node.__class__)
        saved = {name: getattr(node, f"_saved_{name}") for name in number_names}
        for name in tensor_names:
            tensor = compat.saved_tensor(node, name)
            if tensor is not None and self._has_room_for(tensor):
                saved[name] = tensor.detach()
        return saved

    @compat.never_compiled
    def _after_node(self, node: LossNode, produced: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        with compat.without_torch_function():
            node.received = self._held(received)
            node.produced = self._held(produced)

    def _held(self, gradients: tuple[Any, ...]) -> list[torch.Tensor] | None:
        present = [gradient for gradient in gradients if gradient is not None]
        if all(not gradient.requires_grad and self._has_room_for(gradient) for gradient in present):
            return present
        return None

    def _has_room_for(self, tensor: torch.Tensor) -> bool:
        """If so, it counts against the limit."""
        if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
            return False
        num_bytes = tensor.nbytes
        if num_bytes > MAX_TENSOR_BYTES or self._num_bytes + num_bytes > MAX_BYTES:
            return False
        self._num_bytes += num_bytes
        return True

    def _add_positions(self, nodes: list[LossNode]) -> None:
        """A graph of the same nodes as one that was traced comes from the same lines."""
        shape = tuple(node.name for node in nodes)
        traced = self._lines.take([node.number for node in nodes])
        if traced is not None and len(self._positions) < MAX_SHAPES:
            self._positions[shape] = traced
        self._lines.is_wanted = shape not in self._positions
        for node, position in zip(nodes, self._positions.get(shape, ()), strict=False):
            node.position = position


@functools.lru_cache(1024)
def _saved_names(node_type: type) -> tuple[list[str], list[str]]:
    """Of the tensors, and of the numbers, that a kind of node saves."""
    attributes = vars(node_type)
    tensors = [name.removeprefix("_raw_saved_") for name in attributes if name.startswith("_raw_saved_")]
    return tensors, [name for name in _NUMBERS if f"_saved_{name}" in attributes and name not in tensors]
