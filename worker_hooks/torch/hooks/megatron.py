"""Megatron-Core's own data-parallel wrapper, loss scaler and way into autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from probe.storage import events
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.optimizers import LibraryScaler, Optimizers
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.hooks.training import Training
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry

_WRAPPER_MODULE = "megatron.core.distributed.distributed_data_parallel"


class Megatron:
    """It leaves alone what the version in use does not have."""

    def __init__(
        self,
        recorder: Recorder,
        registry: TorchModuleRegistry,
        parameters: TorchParameters,
        optimizers: Optimizers,
        training: Training,
    ) -> None:
        self._recorder = recorder
        self._registry = registry
        self._parameters = parameters
        self._optimizers = optimizers
        self._training = training

    def install(self, patches: Patches) -> None:
        self._registry.on_instance_of("DistributedDataParallel", self._watch_wrapper)
        when_imported("megatron.core.optimizer.optimizer", lambda module: self._watch_steps(module, patches), patches)
        when_imported(
            "megatron.core.pipeline_parallel.schedules", lambda module: self._watch_backward(module, patches), patches
        )

    def _watch_wrapper(self, wrapper: Any, wrapper_type: type) -> None:
        if wrapper_type.__module__ != _WRAPPER_MODULE:
            return
        self._parameters.note_master_weights(wrapper.module)
        model = self._registry.known[id(wrapper)]
        trained = [pair for pair in self._registry.parameters(model.model or model) if pair[1].requires_grad]
        # An expert's parameters are reduced over a group of their own.
        dense = [site.name for site, parameter in trained if getattr(parameter, "allreduce", True)]
        experts = [site.name for site, parameter in trained if not getattr(parameter, "allreduce", True)]
        for names, attribute in ((dense, "dp_cp_group"), (experts, "expt_dp_group")):
            group = vars(wrapper).get(attribute)
            if names and group is not None and group.size() > 1:
                members = tuple(compat.group_members(group))
                self._recorder.journal.event(events.ReplicaDeclaration(members, tuple(names)))

    def _watch_steps(self, module: Any, patches: Patches) -> None:
        for name in ("MixedPrecisionOptimizer", "ChainedOptimizer"):
            optimizer_type = getattr(module, name, None)
            if optimizer_type is not None:
                patches.replace(optimizer_type, "step", self._wrap_step(optimizer_type.step))

    def _wrap_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """When the loss scaler skips an update, none of torch's optimizers is called."""

        @functools.wraps(original)
        @compat.transparent
        def step(outer: Any, *args: Any, **kwargs: Any) -> Any:
            members = getattr(outer, "chained_optimizers", [outer])
            scaled = [member for member in members if getattr(member, "grad_scaler", None) is not None]
            if not scaled or not self._recorder.policy.is_on:
                return original(outer, *args, **kwargs)
            with self._optimizers.scaled_by(LibraryScaler(scaled[0].grad_scaler.scale)):
                num_updates = self._optimizers.num_updates
                result = original(outer, *args, **kwargs)
                if self._optimizers.num_updates == num_updates:
                    for member in members:
                        self._optimizers.record_skip(vars(member).get("optimizer"))
            return result

        return step

    def _watch_backward(self, schedules: Any, patches: Patches) -> None:
        """With `deallocate_pipeline_outputs`, the schedules free their outputs and call autograd's engine directly."""
        if hasattr(schedules, "custom_backward") and hasattr(schedules, "deallocate_output_tensor"):
            patches.replace(schedules, "custom_backward", self._wrap_backward(schedules.custom_backward))
            patches.replace(schedules, "deallocate_output_tensor", _sparing_losses(schedules.deallocate_output_tensor))

    def _wrap_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @calls_the_job
        @compat.transparent
        def run(roots: Any, gradients: Any, *, accumulate_grad: bool) -> Any:
            return original(roots[0], gradients[0])

        followed = self._training.following(run)

        @functools.wraps(original)
        @compat.transparent
        def custom_backward(output: Any, grad_output: Any) -> Any:
            return followed((output,), (grad_output,), accumulate_grad=True)

        return custom_backward


def _sparing_losses(original: Callable[..., Any]) -> Callable[..., Any]:
    """The original swaps a tensor's data for one uninitialised number. A loss keeps its own, so that it can be read."""

    @functools.wraps(original)
    @compat.transparent
    def deallocate_output_tensor(out: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(out, torch.Tensor) and out.numel() == 1:
            return None
        return original(out, *args, **kwargs)

    return deallocate_output_tensor
