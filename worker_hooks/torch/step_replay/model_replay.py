"""Runs one kept pass of a model again, and leaves the job as it was."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.step_replay.fsdp import Unsharder
from probe.worker_hooks.torch.step_replay.kept_arguments import CannotReplayError
from probe.worker_hooks.torch.step_replay.kept_passes import AUTOCAST_DEVICES, KeptPass, weight_version
from probe.worker_hooks.torch.step_replay.layer_modes import LayerNamesMode
from probe.worker_hooks.torch.step_replay.line_tracer import Position
from probe.worker_hooks.torch.step_replay.modes import Float32Mode, GuardMode, OriginMode, Place
from probe.worker_hooks.torch.step_replay.module_state import ModuleState
from probe.worker_hooks.torch.step_replay.origins import Fingerprint, Inspector, Origin
from probe.worker_hooks.torch.step_replay.stage_inputs import set_stage_inputs

# These wrappers compute nothing, and keep state from pass to pass.
_BYPASSED = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "OptimizedModule")
# No copy or mode protects what these keep, and nothing can hold back what they send.
_UNSAFE_CLASSES = {
    "DistributedDataParallel": "a part of the model is wrapped in DDP",
    "FullyShardedDataParallel": "FSDP1 holds its weights",
    "TransformerEngineBaseModule": "Transformer Engine keeps state in its own kernels",
}
_UNSAFE_PACKAGES = {"deep_ep": "DeepEP communicates past torch"}

# Is given the model's outputs, or else the gradients.
Judge = Callable[[Any], Any]


class ModelReplay:
    """Each method runs the pass once more. They raise CannotReplayError, or whatever the model raises."""

    def __init__(
        self, recorder: Recorder, registry: TorchModuleRegistry, inspector: Inspector, wrapper_code: Any, kept: KeptPass
    ) -> None:
        # Why a run of this pass may differ from the first, with no fault of the hardware's.
        self.doubt: str | None = None
        self._recorder = recorder
        self._registry = registry
        self._inspector = inspector
        self._wrapper_code = wrapper_code
        self.kept = kept
        if isinstance(kept.arguments, str):
            raise CannotReplayError(kept.arguments)
        self._arguments = kept.arguments
        outermost = kept.module()
        if outermost is None:
            raise CannotReplayError("the model is gone")
        if outermost.training != kept.is_training:
            raise CannotReplayError("the model has changed between training and evaluation")
        self._wrappers = _bypassed_wrappers(registry, outermost)
        self._model = self._wrappers.pop()
        _check_is_safe(self._model)
        self._first_run: GuardMode | None = None
        if self._arguments.has_objects:
            self.doubt = "an argument of the model may have changed since"
        then, now = kept.weight_version, weight_version(outermost)
        if then and now and then[0] == now[0] and then != now:
            self.doubt = "the weights have changed since"

    @property
    def draws_random_numbers(self) -> bool:
        return self._first_run is not None and self._first_run.has_drawn

    def find_origin(self, *, with_backward: bool) -> Origin | None:
        """Of what is wrong in the model's outputs, or with `with_backward` in its gradients."""
        mode = OriginMode(self._inspector, self._locate, "forward", self._arguments.batch_size)
        self._first_run = mode
        with compat.compile_stance("force_eager"):
            origin: Origin | None = self._run(self._model, mode, mode.origin_of, with_backward=with_backward)
        if mode.has_own_generator or mode.has_written_to_job:
            self.doubt = "the model keeps state from pass to pass"
        return origin

    def is_finite_in_float32(self) -> bool:
        """Of the forward pass. False too if it has no lower precision."""
        if self._first_run is None or not self._first_run.has_low_precision:
            return False
        return bool(self.run_forward(Float32Mode(self._inspector), self._is_unbroken))

    def run_forward(self, mode: GuardMode, judge: Judge) -> Any:
        """In eager mode and without gradients. Returns what `judge` makes of the outputs."""
        with compat.compile_stance("force_eager"):
            return self._run(self._model, mode, judge, with_backward=False)

    def name_layers(self) -> dict[Fingerprint, str]:
        """The modules of the forward pass, by the weights that their operators are given."""
        mode = LayerNamesMode(self._inspector, self._locate, self._model.parameters())
        self.run_forward(mode, lambda outputs: None)
        return mode.layers()

    def is_finite_when_compiled(self, *, with_backward: bool) -> bool:
        return bool(self.run_compiled(None, self._is_unbroken, with_backward=with_backward))

    def run_compiled(self, mode: GuardMode | None, judge: Judge, *, with_backward: bool = False) -> Any:
        """With the graphs that the job has, and no new one."""
        assert self._first_run is not None
        if self._first_run.has_written_to_job or self._first_run.has_own_generator:
            raise CannotReplayError("compiled code would change the model's state")
        if compat.may_use_cuda_graphs():
            raise CannotReplayError("a CUDA graph would overwrite its last results")
        model: Callable[..., Any] = self._model
        for wrapper in self._wrappers:
            if (compiled := compat.compiled_like(wrapper, self._model)) is not None:
                model = compiled
        with compat.compile_stance("fail_on_recompile"):
            return self._run(model, mode, judge, with_backward=with_backward, is_compiled=True)

    @calls_the_job
    def _run(
        self,
        call: Callable[..., Any],
        mode: GuardMode | None,
        judge: Judge,
        *,
        with_backward: bool,
        is_compiled: bool = False,
    ) -> Any:
        kept = self.kept
        # Without gradients it takes far less memory. A compiled graph needs them as they were.
        is_grad_enabled = with_backward or (is_compiled and kept.is_grad_enabled)
        state = ModuleState(self._model)
        unsharder = Unsharder(self._model)
        with state.preserved(), torch.set_grad_enabled(is_grad_enabled), _checkpoints_without_reentry():
            unsharder.install()
            args, kwargs, inputs = self._arguments.rebuild(self._input_device())
            if kept.stage_inputs is not None:
                stage_inputs, _, tensors = kept.stage_inputs.rebuild(None)
                set_stage_inputs(self._model, stage_inputs)
                inputs += tensors
            if mode is not None:
                self._introduce(mode, inputs, state)
            kept.random_state.restore()
            with mode.guarding() if mode else contextlib.nullcontext():
                with self._autocast(is_enabled=not isinstance(mode, Float32Mode)):
                    outputs, _ = self._recorder.pytree.value(call(*args, **kwargs))
                results = [tensor for _, tensor in outputs]
                if with_backward:
                    leaves = [*self._model.parameters(), *unsharder.leaves, *inputs]
                    results = self._backward(dict(outputs), leaves, mode)
                verdict = judge(results)
        if state.has_changed:
            self.doubt = "the model keeps state from pass to pass"
        return verdict

    @calls_the_job
    def _backward(self, outputs: dict[str, Any], leaves: list[torch.Tensor], mode: GuardMode | None) -> list[Any]:
        """`autograd.grad` accumulates nothing, and so fires no hook of DDP's."""
        if any("main_grad" in vars(parameter) for parameter in self._model.parameters()):
            raise CannotReplayError("its backward pass accumulates into main_grad")
        roots = []
        gradients = []
        for slot, gradient in (dict.fromkeys(sorted(self.kept.used_slots)) | self.kept.gradients).items():
            output = outputs.get(slot)
            if not isinstance(output, torch.Tensor) or not output.requires_grad:
                raise CannotReplayError("the model has returned something else this time")
            if gradient is None:
                self.doubt = "the gradient of the model's output was too large to keep, and a constant stood in for it"
                gradient = torch.full_like(output, output.numel() ** -0.5)
            roots.append(output)
            gradients.append(gradient)
        if isinstance(mode, OriginMode):
            mode.label(gradients, "input")
        leaves = list({id(leaf): leaf for leaf in leaves if leaf.requires_grad and leaf.is_leaf}.values())
        if not roots or not leaves:
            return []
        # Other threads would not know that this is a replay.
        with torch.autograd.set_multithreading_enabled(False), self._autocast(is_enabled=False):
            return list(torch.autograd.grad(roots, leaves, gradients, allow_unused=True))

    def _introduce(self, mode: GuardMode, inputs: list[torch.Tensor], state: ModuleState) -> None:
        mode.own([*inputs, *(copy for _, copy in state.copies)])
        if not isinstance(mode, OriginMode):
            return
        mode.label(inputs, "input")
        mode.label([copy for _, copy in state.copies], "stored")
        entry = self._registry.known[id(self._model)]
        model = entry.model or entry
        for site, tensor in (*self._registry.parameters(model), *self._registry.buffers(model)):
            mode.label([tensor], "stored", site.name)

    def _is_unbroken(self, tensors: Any) -> bool:
        return not self._inspector.is_any_damaged(tensors)

    def _input_device(self) -> torch.device | None:
        """DDP moves the inputs to its device."""
        for wrapper in self._wrappers:
            if isinstance(wrapper, DistributedDataParallel) and wrapper.device_ids:
                return torch.device(wrapper.device_type, wrapper.device_ids[0])
        return None

    @contextlib.contextmanager
    def _autocast(self, *, is_enabled: bool) -> Iterator[None]:
        """The cache is emptied, so that no cast without a graph is left for the job."""
        kept = self.kept
        with contextlib.ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            for device in AUTOCAST_DEVICES:
                if is_enabled and device in kept.autocast:
                    stack.enter_context(torch.autocast(device, kept.autocast[device], cache_enabled=kept.caches_casts))
                elif (device == "cpu" or device in kept.random_state.by_generator) and torch.is_autocast_enabled(
                    device
                ):
                    stack.enter_context(torch.autocast(device, enabled=False))
            yield

    def _locate(self, frame: FrameType | None) -> Place:
        """The innermost module and line of the user's that are part of the replay."""
        module = None
        position = Position()
        while frame is not None and frame.f_code is not ModelReplay._run.__code__:
            if position.source is None and self._recorder.stacks.is_users(frame.f_code.co_filename):
                position = Position.of(frame)
            if module is None and frame.f_code is self._wrapper_code:
                entry = self._registry.known.get(id(frame.f_locals["module"]))
                module = entry.site.name if entry else None
            if module and position.source:
                break
            frame = frame.f_back
        return module, position


def _bypassed_wrappers(registry: TorchModuleRegistry, outermost: nn.Module) -> list[nn.Module]:
    """From the outside in, and last what is to be called."""
    chain = [outermost]
    while _class_names(chain[-1]).intersection(_BYPASSED) and (inner := registry.wrapped(chain[-1])) is not None:
        chain.append(inner)
    return chain


def _check_is_safe(model: nn.Module) -> None:
    for package, reason in _UNSAFE_PACKAGES.items():
        if package in sys.modules:
            raise CannotReplayError(reason)
    for module in model.modules():
        for name in _class_names(module).intersection(_UNSAFE_CLASSES):
            raise CannotReplayError(_UNSAFE_CLASSES[name])
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise CannotReplayError("DeepSpeed's ZeRO-3 holds its weights")


def _class_names(module: nn.Module) -> set[str]:
    return {cls.__name__ for cls in type(module).__mro__}


@contextlib.contextmanager
def _checkpoints_without_reentry() -> Iterator[None]:
    """A reentrant checkpoint refuses `autograd.grad`. The other kind computes the same."""
    original = checkpoint.CheckpointFunction.apply
    thread = threading.get_ident()

    @functools.wraps(original)
    def apply(function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
        if threading.get_ident() != thread or torch.compiler.is_compiling():
            return original(function, preserves_random_state, *args)
        return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserves_random_state)

    patches = Patches()
    patches.replace(checkpoint.CheckpointFunction, "apply", staticmethod(apply))
    try:
        yield
    finally:
        patches.undo()
