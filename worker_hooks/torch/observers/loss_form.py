"""Looks through the first autograd graphs for a softmax that is applied twice, and for a broadcast of [N] to [N, N]."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.autograd_graph import PASSING, earlier_nodes, kind_of, walk
from probe.worker_hooks.torch.observers.observer import Backward, Observer

# For each line that calls `backward`.
NUM_FIRST_PASSES = 2
MAX_CALL_SITES = 16
MAX_NODES = 200
MAX_CHAIN = 16
MAX_COMPILED_OUTPUTS = 8

# By a loss's node: its function, and the node that makes probabilities, which it must not be given.
_TAKING_LOGITS = {
    "LogSoftmax": ("cross_entropy or log_softmax", "Softmax"),
    "BinaryCrossEntropyWithLogits": ("binary_cross_entropy_with_logits", "Sigmoid"),
}
_BROADCASTING = {"Sub": "sub", "Mul": "mul", "Div": "div", "Add": "add"}
_LOSSES = {"MseLoss": "mse_loss", "SmoothL1Loss": "smooth_l1_loss", "HuberLoss": "huber_loss"}
# All that may stand between a mistaken broadcast and the loss. A pairwise loss has more, such as a softmax or a mask.
_TOWARD_LOSS = frozenset(
    (*_BROADCASTING, *_LOSSES, "Abs", "Clamp", "Maximum", "Mean", "Minimum", "Neg", "Pow", "Sqrt", "Sum", "ToCopy")
)
# A column that is made by one of these is meant to be broadcast.
_MAKING_COLUMNS = ("Unsqueeze", "View", "UnsafeView", "ReshapeAlias", "Slice", "T", "Transpose", "Permute", "Sum")


class LossFormObserver(Observer):
    """A compiled model is one node, so there its output's values tell whether it ends in a softmax."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._num_passes: Counter[int] = Counter()
        # By the number of their node.
        self._compiled_outputs: dict[int, Reading] = {}
        self._num_compiled_outputs = 0

    def after_model(self, entry: ModuleEntry, output: Any, random_state: dict[str, Any]) -> None:
        if self._num_compiled_outputs >= MAX_COMPILED_OUTPUTS or type(output) is not torch.Tensor:
            return
        self._num_compiled_outputs += output.requires_grad
        # Asking a view for its node may raise.
        node: Any = output.grad_fn if output._base is None else None
        if kind_of(node) == "CompiledFunction":
            self._compiled_outputs[node._sequence_nr()] = self._observations.read(output)

    def before_backward(self, backward: Backward) -> None:
        stack = backward.stack
        if self._num_passes[stack] >= NUM_FIRST_PASSES or len(self._num_passes) >= MAX_CALL_SITES:
            return
        self._num_passes[stack] += 1
        where = backward.models[0].site.name if len(backward.models) == 1 else "the model"
        report = functools.partial(self._observations.report, step=self._clock.step, source=self._source(stack))
        for node in walk(backward.roots, MAX_NODES):
            if kind_of(node) in _TAKING_LOGITS:
                self._look_at_logits(node, functools.partial(report, "probabilities as logits", where))
        for node in walk(backward.roots, MAX_NODES, lambda node: kind_of(node) in _TOWARD_LOSS):
            if size := _broadcast_size(node):
                function = (_BROADCASTING | _LOSSES)[kind_of(node)]
                report("broadcast", f"the loss of {where}", function=function, size=size)

    def _look_at_logits(self, loss_node: Any, report: Callable[..., None]) -> None:
        function, activation = _TAKING_LOGITS[kind_of(loss_node)]
        report = functools.partial(report, function=function, activation=activation.lower())
        maker = _maker_of_input(loss_node)
        if kind_of(maker) == activation:
            report()
        elif activation == "Softmax" and kind_of(maker) == "CompiledFunction":
            reading = self._compiled_outputs.get(maker._sequence_nr())
            if reading is not None:
                self._observations.when_read([reading], functools.partial(_report_probabilities, reading, report))


def _maker_of_input(node: Any) -> Any:
    """The node that has computed its first input, or None."""
    for _ in range(MAX_CHAIN):
        node, _ = node.next_functions[0]
        if node is None or kind_of(node) not in PASSING:
            break
    return node


def _report_probabilities(reading: Reading, report: Callable[[], None]) -> None:
    """Rows that sum to 1 have a mean of 1 over their length."""
    statistics = reading.statistics
    shape = reading.meta.shape
    if statistics is None or not shape or len(shape) < 2 or not 0 <= statistics.min < statistics.max <= 1:
        return
    if any(math.isclose(statistics.mean * size, 1, rel_tol=2e-3) for size in (shape[1], shape[-1])):
        report()


def _broadcast_size(node: Any) -> int | None:
    """N, if the node has broadcast tensors of N elements to [N, N] with no sign of intent."""
    kind = kind_of(node)
    edges = [(earlier, index) for earlier, index in node.next_functions if earlier is not None]
    if not edges or (kind not in _LOSSES and kind not in _BROADCASTING):
        return None
    # torch's own losses expand their operands first.
    if kind_of(edges[0][0]) == "Expand":
        result = compat.output_shape(*edges[0])
        edges = list(edges[0][0].next_functions)
    else:
        result = compat.output_shape(node, 0) if kind in _BROADCASTING else None
    if result is None or len(result) != 2 or result[0] != result[1] or result[0] < 2:
        return None
    size = result[0]
    for earlier, index in edges:
        shape = compat.output_shape(earlier, index)
        if shape not in ((size,), (size, 1)) or not earlier_nodes(earlier):
            return None
        if shape == (size, 1) and kind_of(earlier) in _MAKING_COLUMNS:
            return None
    factors = [compat.saved_tensor(node, name) for name in ("self", "other") if kind in ("Mul", "Div")]
    if factors and not compat.SHOWS_SAVED_TENSORS:
        return None
    if any(factor is not None and factor.numel() != size for factor in factors):
        return None
    return size
