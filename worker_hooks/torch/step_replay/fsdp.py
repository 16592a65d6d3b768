"""Runs a model that FSDP2 has sharded without FSDP's own hooks, whose state a broken-off pass would spoil."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from probe.worker_hooks.torch.reader import PLAIN_TYPES, local_part
from probe.worker_hooks.torch.step_replay.kept_arguments import CannotReplayError


class Unsharder:
    """Gathers each block's weights as it is entered. `ModuleState.preserved` must be around it, to undo its hooks."""

    def __init__(self, model: nn.Module) -> None:
        # The whole weights that the pass has used, if it builds a graph.
        self.leaves: list[torch.Tensor] = []
        self._model = model

    def install(self) -> None:
        for module in self._model.modules():
            if not hasattr(module, "_get_fsdp_state"):
                continue
            state = module._get_fsdp_state()  # type: ignore[operator]
            parameters = _parameters_by_module(state)[id(module)]
            _replace_hook(module._forward_pre_hooks, functools.partial(self._before, state, parameters))
            _replace_hook(module._forward_hooks, functools.partial(self._after, state, parameters))

    def _before(self, state: Any, parameters: list[Any], _: nn.Module, args: Any, kwargs: Any) -> Any:
        for parameter in parameters:
            whole = _unshard(parameter)
            if torch.is_grad_enabled() and whole.requires_grad:
                self.leaves.append(whole)
            _set(parameter, whole)
        policy = state._mp_policy
        return _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)

    def _after(self, state: Any, parameters: list[Any], _: nn.Module, args: Any, output: Any) -> Any:
        # A recompute of a part of the block does not enter the block again.
        if not torch.is_grad_enabled():
            for parameter in parameters:
                _set(parameter, parameter.sharded_param)
        return _cast(output, state._mp_policy.output_dtype)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    from torch.distributed.fsdp._fully_shard._fsdp_common import _cast_fp_tensor
    from torch.distributed.utils import _apply_to_tensors

    return value if dtype is None else _apply_to_tensors(functools.partial(_cast_fp_tensor, dtype), value)


def _parameters_by_module(state: Any) -> dict[int, list[Any]]:
    """One state may serve several modules."""
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    by_module = defaultdict(list)
    for module in state._modules:
        inside = set(map(id, module.modules()))
        for parameter in parameters:
            info = parameter._module_info
            if not inside.isdisjoint(map(id, (info.module, *info.shared_modules))):
                by_module[id(module)].append(parameter)
    return by_module


def _replace_hook(hooks: dict[int, Any], replacement: Any) -> None:
    for key, hook in hooks.items():
        if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            hooks[key] = replacement
            return
    raise CannotReplayError("FSDP's hooks were not found")


def _unshard(parameter: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    sharded = parameter.sharded_param
    if type(local_part(sharded)) not in PLAIN_TYPES or parameter.offload_to_cpu:
        raise CannotReplayError("FSDP holds its weights on the host, or in a tensor subclass")
    with torch.no_grad():
        values = sharded.detach().to(parameter.param_dtype or sharded.dtype)
        if not parameter.is_dtensor:
            return nn.Parameter(values.full_tensor(), sharded.requires_grad)
        # Under tensor parallelism it stays split along the mesh's last dims.
        spec = getattr(parameter, "_unsharded_dtensor_spec", None) or parameter._tp_spec
        replicated = [Replicate()] * (values.device_mesh.ndim - spec.mesh.ndim)
        local = values.redistribute(placements=[*replicated, *spec.placements]).to_local()
        whole = DTensor.from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
    return nn.Parameter(whole, sharded.requires_grad)


def _set(parameter: Any, value: torch.Tensor) -> None:
    info = parameter._module_info
    info.module._parameters[info.param_name] = value
    for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
        module._parameters[name] = value
