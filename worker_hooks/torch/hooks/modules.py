"""Sees every module call by wrapping `nn.Module.__call__`, so that no model is touched and all can be copied."""

import functools
import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from probe.worker_hooks.calls import Call, CallContext
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.modules import Modules
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.rng_and_flags import RngAndFlags
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat, settings
from probe.worker_hooks.torch.hooks.gradients import Gradients
from probe.worker_hooks.torch.hooks.open_calls import OpenCalls
from probe.worker_hooks.torch.hooks.training import Training
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry

compat.never_compiled(Modules.enter)
compat.never_compiled(Modules.leave)
compat.never_compiled(Modules.note_skipped)


class TorchModules(Modules):
    """Records the calls of all `nn.Module`s."""

    def __init__(
        self,
        recorder: Recorder,
        registry: TorchModuleRegistry,
        gradients: Gradients,
        training: Training,
        open_calls: OpenCalls,
    ) -> None:
        rng_and_flags = RngAndFlags(recorder, settings.current)
        super().__init__(recorder, registry, gradients, rng_and_flags, training.before_forward)
        self._open_calls = open_calls
        self.is_in_backward = compat.is_in_backward
        self.is_grad_enabled = torch.is_grad_enabled
        self.is_traced = compat.tracing_state
        self.next_node = compat.sequence_number

    def install(self, patches: Patches) -> None:
        """The wrapper must call `enter` directly, since that counts frames to find the module's caller."""
        original = nn.Module.__call__
        is_compiling = torch.compiler.is_compiling
        parts = (self, self._policy, self._context, self._registry.block_ids, self._recorder.cheap_tier.compared_ids)

        # Dynamo breaks its graph at a module that is made inside it, unless the wrapper closes over functions alone.
        @compat.never_compiled
        def get_parts() -> tuple["TorchModules", Policy, CallContext, set[int], set[int]]:
            return parts

        @functools.wraps(original)
        @compat.transparent
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(module, *args, **kwargs)
            hooks, policy, context, block_ids, compared_ids = get_parts()
            if not policy.is_on:
                return original(module, *args, **kwargs)
            is_hidden = context.module and not policy.follows_inner_modules
            if is_hidden and not (policy.follows_blocks and (id(module) in block_ids or id(module) in compared_ids)):
                if policy.is_paused and policy.records_inner_modules:
                    hooks.note_skipped()
                return original(module, *args, **kwargs)
            outer_call = context.call
            outer_module = context.module
            try:
                if compat.has_function_modes():
                    with compat.without_torch_function():
                        entered = hooks.enter(module, args, kwargs)
                else:
                    entered = hooks.enter(module, args, kwargs)
                if entered is None:
                    return original(module, *args, **kwargs)
                try:
                    output = original(module, *args, **kwargs)
                except BaseException as error:
                    hooks.leave(entered, None, error)
                    raise
                if compat.has_function_modes():
                    with compat.without_torch_function():
                        hooks.leave(entered, output, None)
                else:
                    hooks.leave(entered, output, None)
                return output
            except BaseException:
                # Another thread can make this one raise anywhere, even between `enter` and `leave`.
                context.call = outer_call
                context.module = outer_module
                raise

        self.wrapper_code = __call__.__code__  # type: ignore[attr-defined]
        patches.replace(nn.Module, "__call__", __call__)

    def _register(self, module: nn.Module, outer: Call | None) -> ModuleEntry | None:
        if compat.is_being_traced() or _is_compiler_made(module):
            return None
        with compat.unobserved():
            return self._registry.register(module, outer.site if outer else None)

    def _without_unfinished(self, call: Call, role: str, found: SlotTensors) -> SlotTensors:
        return self._open_calls.postpone_unfinished(call, role, found)


def _is_compiler_made(module: nn.Module) -> bool:
    """Dynamo's and AOTAutograd's graphs are modules, but no part of the model."""
    if not isinstance(module, torch.fx.GraphModule):
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if "/_dynamo/" in path or "/_functorch/" in path:
            return True
        frame = frame.f_back
    return False
