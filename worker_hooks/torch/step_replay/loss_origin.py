"""Finds where a non-finite value first appeared in the loss code, from what its autograd nodes have held."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from probe.storage.events import ReplayCause
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.torch.step_replay.loss_graph import LossNode
from probe.worker_hooks.torch.step_replay.origins import Inspector, OperatorCall, Origin, Values, floats_in, in_float32

Saved = dict[str, Any]


def _own_input(saved: Saved) -> tuple[Any, ...]:
    return (saved["self"],)


# By node, the arguments of its operator. Those that are not saved follow from the result, or make no difference.
_ARGUMENTS: dict[str, Callable[[Saved], tuple[Any, ...]]] = {
    **{f"{name}Backward0": _own_input for name in ("Log", "Log1P", "Log2", "Log10", "Logit")},
    **{f"{name}Backward0": _own_input for name in ("Acos", "Asin", "Acosh", "Atanh", "Erfinv", "Lgamma")},
    "DivBackward0": lambda saved: (saved.get("self", torch.ones_like(saved["other"])), saved["other"]),
    "MulBackward0": lambda saved: (saved["self"], saved["other"]),
    "PowBackward0": lambda saved: (saved["self"], saved["exponent"]),
    "PowBackward1": lambda saved: (saved["self"], saved["exponent"]),
    "MseLossBackward0": lambda saved: (saved["self"], saved["target"]),
    "SqrtBackward0": lambda saved: (saved["result"].square(),),
}
_EMPTY_MEAN = Values(Statistics(num_nan=1), None, 1)


class LossOrigins:
    """Judges one graph. Call it under `compat.unobserved`."""

    def __init__(self, inspector: Inspector, nodes: list[LossNode], batch_size: int | None) -> None:
        self._inspector = inspector
        self._nodes = nodes
        self._batch_size = batch_size

    def find(self, *, has_bad_loss: bool) -> Origin | None:
        spoiler = next(filter(self._spoils_gradient, reversed(self._nodes)), None)
        # A value that the loss never shows can still be the cause of a gradient's.
        suspects: list[LossNode] = []
        if spoiler is not None and (has_bad_loss or not self._inspector.are_finite(spoiler.saved)):
            suspects += sorted(_with_earlier(spoiler), key=lambda node: node.number)
        if has_bad_loss:
            suspects += self._nodes
        for node in suspects:
            if origin := self._in_forward(node):
                return origin
        if spoiler is None or has_bad_loss:
            return None
        return self._in_backward(spoiler)

    def _spoils_gradient(self, node: LossNode) -> bool:
        if node.received is None or node.produced is None:
            return False
        return self._inspector.are_finite(node.received) and not self._inspector.are_finite(node.produced)

    def _in_forward(self, node: LossNode) -> Origin | None:
        results = floats_in([value for name, value in node.saved.items() if name.startswith("result")])
        inputs = floats_in([value for name, value in node.saved.items() if not name.startswith("result")])
        for tensor in inputs:
            if self._inspector.values(tensor).is_broken:
                return self._origin(node, Origin("before", "loss"), tensor)
        if _is_mean_of_nothing(node):
            origin = Origin("operator", "loss", "data or code", "it takes a mean over no elements", node.operator)
            origin.position = node.position
            origin.values = _EMPTY_MEAN
            return origin
        for tensor in results:
            if self._inspector.values(tensor).is_broken:
                # An infinity from `exp` is its own. A NaN may have come in.
                may_be_earlier = not inputs and self._inspector.values(tensor).statistics.num_nan > 0
                return self._origin(node, Origin("operator", "loss", may_be_earlier=may_be_earlier), tensor, inputs)
        call = _call_of(node)
        if call is None:
            return None
        result = call.operator(*call.args)
        if self._inspector.are_finite(result) or not self._inspector.are_finite(inputs):
            return None
        cause: ReplayCause = "precision" if self._inspector.is_finite_in_float32(call) else "data or code"
        origin = self._origin(node, Origin("operator", "loss", cause), result, inputs)
        if node.name == "DivBackward0" and "self" not in node.saved:
            # Whether it gave NaN or an infinity depends on the dividend.
            origin.values = origin.values._replace(statistics=Statistics())
        else:
            origin.call = call
        return origin

    def _in_backward(self, node: LossNode) -> Origin:
        assert node.produced is not None and node.received is not None
        spoilt = next(tensor for tensor in node.produced if not self._inspector.are_finite(tensor))
        origin = Origin("operator", "loss backward", node=node.name)
        call = _call_of(node)
        if call is not None and not self._has_finite_gradient(call, node.received, lambda value: value):
            is_finite = self._has_finite_gradient(call, node.received, in_float32)
            origin.cause = "precision" if is_finite else "data or code"
        return self._origin(node, origin, spoilt, floats_in([node.received, node.saved]))

    def _has_finite_gradient(self, call: OperatorCall, received: list[torch.Tensor], cast: Callable[..., Any]) -> bool:
        args = [cast(value.clone()) if isinstance(value, torch.Tensor) else value for value in call.args]
        leaves = [tensor.requires_grad_() for tensor in floats_in(args)]
        with torch.enable_grad():
            total = (call.operator(*args) * cast(received[0])).sum()
        return self._inspector.are_finite(torch.autograd.grad(total, leaves, allow_unused=True))

    def _origin(
        self, node: LossNode, origin: Origin, tensor: torch.Tensor, inputs: list[torch.Tensor] | None = None
    ) -> Origin:
        origin.operator = node.operator
        origin.position = node.position
        origin.values = self._inspector.values(tensor)
        origin.inputs = list(map(self._inspector.values, inputs or ()))
        origin.samples = self._inspector.bad_samples(tensor, self._batch_size)
        return origin


def _call_of(node: LossNode) -> OperatorCall | None:
    if node.name not in _ARGUMENTS:
        return None
    try:
        args = _ARGUMENTS[node.name](node.saved)
    except KeyError:  # a tensor that was too large to hold, or that no gradient needs
        return None
    return OperatorCall(getattr(torch.ops.aten, node.operator.removeprefix("aten.")), args, {})


def _is_mean_of_nothing(node: LossNode) -> bool:
    if node.name.startswith("NllLoss"):
        return "total_weight" in node.saved and node.saved.get("reduction") == 1 and not node.saved["total_weight"]
    return node.name.startswith("MeanBackward") and node.saved.get("self_sym_numel") == 0


def _with_earlier(last: LossNode) -> Iterator[LossNode]:
    seen = {last}
    unvisited = [last]
    while unvisited:
        node = unvisited.pop()
        yield node
        new = set(node.earlier) - seen
        seen |= new
        unvisited += new
