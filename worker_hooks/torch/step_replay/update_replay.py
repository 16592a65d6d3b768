"""Repeats an update that has spoilt a parameter, on copies of that parameter and of its state."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from probe.worker_hooks.torch.reader import local_part
from probe.worker_hooks.torch.step_replay.kept_arguments import CannotReplayError
from probe.worker_hooks.torch.step_replay.line_tracer import Position
from probe.worker_hooks.torch.step_replay.modes import OriginMode
from probe.worker_hooks.torch.step_replay.origins import Inspector, Origin, in_float32, is_low_precision

_DOUBT = "the update was repeated from the state that it left, since the one before is gone"


def replay_update(inspector: Inspector, optimizer: Optimizer, parameter: torch.Tensor) -> Origin:
    """The update has overwritten its inputs, so zeros stand in for what is no longer finite."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        raise CannotReplayError(f"{type(optimizer).__name__} is not one of torch's own optimizers")
    if parameter.grad is None:
        raise CannotReplayError("the parameter's gradient is gone")
    origin = _repeat(inspector, optimizer, parameter, widens=False)
    if origin is None or origin.outcome != "operator":
        return Origin("finite", "optimizer", reason=_DOUBT)
    origin.cause = "data or code"
    if is_low_precision(parameter) and _repeat(inspector, optimizer, parameter, widens=True) is None:
        origin.cause = "precision"
    return origin


def _repeat(inspector: Inspector, optimizer: Optimizer, parameter: torch.Tensor, *, widens: bool) -> Origin | None:
    def copied(tensor: torch.Tensor) -> torch.Tensor:
        values = local_part(tensor).detach().clone()
        if widens:
            values = in_float32(values)
        return values.nan_to_num_(0.0, 0.0, 0.0) if values.is_floating_point() else values

    weight = copied(parameter).requires_grad_()
    weight.grad = copied(parameter.grad)  # type: ignore[arg-type]
    group = next(group for group in optimizer.param_groups if any(other is parameter for other in group["params"]))
    twin = copy.copy(optimizer)
    twin.param_groups = [group | {"params": [weight]}]
    state: Any = tree_map_only(torch.Tensor, copied, optimizer.state.get(parameter, {}))
    twin.state = defaultdict(dict, {weight: state})

    mode = OriginMode(inspector, lambda _: (None, Position()), "optimizer", None)
    mode.own([weight, weight.grad, *(value for value in state.values() if isinstance(value, torch.Tensor))])
    # Past the wrapper that calls the hooks.
    step = inspect.unwrap(type(optimizer).step)
    with torch.no_grad(), mode.guarding():
        step(twin)
        return mode.origin_of([weight, state])
