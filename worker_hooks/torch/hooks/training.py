"""Follows the training loop: backward passes, gradients that are discarded, and updates made by hand."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.module_registry import Location, ModuleEntry
from probe.worker_hooks.capture.training_loop import TrainingLoop
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.compiled_autograd import CompiledAutograd
from probe.worker_hooks.torch.hooks.moved_gradients import MovedGradients
from probe.worker_hooks.torch.hooks.open_calls import OpenCalls
from probe.worker_hooks.torch.hooks.optimizers import Optimizers
from probe.worker_hooks.torch.hooks.parameters import TorchParameters, gradient_of
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Backward
from probe.worker_hooks.torch.step_replay.replayer import Replayer

# Gradient accumulation is rarely longer. Past this, the updates are probably made where we don't see them.
MAX_BACKWARDS_WITHOUT_UPDATE = 512


class Training(TrainingLoop):
    """Records backward passes, and ends the steps that no optimizer ends."""

    _registry: TorchModuleRegistry
    _parameters: TorchParameters

    def __init__(
        self,
        recorder: Recorder,
        registry: TorchModuleRegistry,
        parameters: TorchParameters,
        optimizers: Optimizers,
        open_calls: OpenCalls,
        compiled_autograd: CompiledAutograd,
        replayer: Replayer,
    ) -> None:
        super().__init__(recorder, registry, parameters, torch.is_grad_enabled)
        self._optimizers = optimizers
        self._open_calls = open_calls
        self._compiled_autograd = compiled_autograd
        self._replayer = replayer
        # One parameter that the last backward pass gave a gradient, and whose fate tells what became of them all.
        self._sentinel: Location | None = None
        self._gradient_version = 0
        self._weight_hash: int | None = None
        self._moved = MovedGradients(recorder)
        optimizers.on_update(self._before_update)
        self._num_earlier_graphs = compat.num_compiled_graphs()

    def install(self, patches: Patches) -> None:
        """Wrap the function behind both `backward` and `autograd.grad`."""
        patches.replace(*compat.RUN_BACKWARD, self.following(getattr(*compat.RUN_BACKWARD)))
        patches.on_undo(self._reset)

    def following(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that is called as autograd's engine is."""
        recorder = self._recorder

        @functools.wraps(original)
        @compat.transparent
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if not recorder.policy.is_on or torch.compiler.is_compiling() or recorder.context.is_isolated:
                return original(roots, *args, **kwargs)
            is_training = bool(kwargs.get("accumulate_grad"))
            root_gradients = args[0] if args else ()
            creates_graph = any(args[2:3])
            call, models = self._before_backward(roots, root_gradients, is_training, creates_graph)
            without_hooks = self._compiled_autograd.around_backward(roots)
            if call is None:
                with without_hooks:
                    return original(roots, *args, **kwargs)
            context = recorder.context
            outer = context.call
            context.call = call
            has_returned = False
            try:
                with without_hooks:
                    result = original(roots, *args, **kwargs)
                has_returned = True
                return result
            except BaseException as error:
                recorder.exceptions.note_failed_pass(error, call)
                raise
            finally:
                context.call = outer
                self._after_backward(is_training, models, has_returned)

        return calls_the_job(run_backward)

    def before_forward(self, entry: ModuleEntry) -> None:
        self._registry.announce_new_instances()
        self._optimizers.forget_failed_update()
        super().before_forward(entry)

    def finish(self) -> None:
        super().finish()
        if self._threads.is_stepping:
            self._recorder.loop.poll()
        self._check_for_compiled_regions()

    def _record_manual_update(self) -> None:
        self._parameters.record_manual_update()

    def _check_for_compiled_regions(self) -> None:
        num_graphs = compat.num_compiled_graphs()
        # Graphs from before `attach` may be another job's, unless a model is compiled or is never seen to run.
        is_in_use = num_graphs > self._num_earlier_graphs or (num_graphs and self._registry.has_hidden_calls)
        if is_in_use and self._recorder.capture.level in ("module", "op"):
            message = "modules and operators inside torch.compile regions are not recorded, only what is around them"
            self._recorder.diagnostics.warn("compiled", message)

    @compat.hidden_from_modes
    def _before_backward(
        self, roots: Any, gradients: Any, is_training: bool, creates_graph: bool
    ) -> tuple[Call | None, list[ModuleEntry]]:
        """Returns the call, unless this pass is not to be followed, and the models that it trains."""
        recorder = self._recorder
        models: list[ModuleEntry] = []
        try:
            if compat.is_in_backward() or compat.is_being_traced() or compat.functorch_level() is not None:
                return None, models
            has_plain_graph = not creates_graph and not compat.compiles_backward()
            if is_training:
                self._optimizers.note_backward()
                models = self._claim_forwarded_models()
                if self._threads.is_stepping:
                    self._end_step_if_over()
                self._clock.backward()
                self._parameters.before_backward()
                self._replayer.before_backward(roots, keeps_nodes=has_plain_graph)
            call = self._begin_backward(is_training)
            if recorder.policy.is_active and call.site.is_selected:
                self._record_roots(call, roots, gradients, is_training)
            if not is_training:
                recorder.loop.tell("on_autograd_grad")
                return call, models
            if self._moved.is_undecided and self._threads.is_stepping:
                self._moved.before_backward(call.stack)
            own_models = list(filter(self._registry.is_trained_only_here, models))
            recorder.loop.tell("before_backward", Backward(roots, own_models, call.stack, has_plain_graph))
            return call, models
        except Exception as error:
            recorder.diagnostics.fail("losses", error, ("loss", "gradients"))
            return None, models

    def _record_roots(self, call: Call, roots: Any, gradients: Any, is_training: bool) -> None:
        """A scalar root is a loss. Of any other, the gradient that it is given is recorded."""
        for index, (root, gradient) in enumerate(zip(roots, gradients, strict=False)):
            # Megatron cuts a pipeline stage's output down to one number, and its gradient keeps its size.
            if _is_scalar(root) and (gradient is None or _is_scalar(gradient)):
                self._record_backward_root(call, is_training, index, root)
            elif gradient is not None:
                self._recorder.writer.record(call, "input", str(index), gradient)

    @compat.hidden_from_modes
    def _after_backward(self, is_training: bool, models: list[ModuleEntry], has_returned: bool) -> None:
        self._recorder.end_pass()
        try:
            self._open_calls.after_backward(has_returned=has_returned)
            self._check_for_compiled_regions()
            if is_training:
                # A hook may have made an update meanwhile, on one of autograd's own threads.
                self._registry.note_training(models)
                self._replayer.after_backward()
                self._recorder.loop.tell("after_backward")
                if has_returned and (self._optimizers.is_updating or not self._clock.has_optimizer):
                    self._replayer.before_unseen_update(unless=self._is_update_ahead)
            if is_training and self._threads.is_stepping and self._clock.has_gradients:
                self._pick_sentinel()
                self._recorder.timer.begin_gap()
                self._num_backwards += 1
                if self._num_backwards == MAX_BACKWARDS_WITHOUT_UPDATE and not self._clock.is_manual:
                    self._warn_of_unseen_updates()
        except Exception as error:
            self._recorder.diagnostics.fail("the ends of steps", error)

    def _is_update_ahead(self) -> bool:
        """Whether an optimizer's hook will run before the weights change. Inside a closure it has run already."""
        return not self._optimizers.is_updating and self._has_optimizer()

    def _pick_sentinel(self) -> None:
        self._sentinel = None
        models = filter(self._registry.is_trained_only_here, self._registry.models)
        with compat.without_torch_function():
            for location, parameter in self._registry.locate_parameters(models):
                if parameter.is_leaf and parameter.grad is not None:
                    self._sentinel = location
                    self._gradient_version = parameter.grad._version
                    if self._moved.is_undecided:
                        self._moved.after_backward(parameter.grad)
                    break
            self._weight_hash = None
            if self._sentinel is not None and not self._clock.has_optimizer:
                self._weight_hash = self._weights_hash()

    def _end_step_if_over(self) -> None:
        """End the step if its gradients have been applied by hand, or thrown away."""
        location = self._sentinel
        if location is None or not self._clock.has_gradients or self._clock.is_manual or self._optimizers.is_updating:
            return
        sentinel = self._registry.parameter_at(location)
        if sentinel is None or not self._registry.is_trained_only_here(location.entry):  # the answer is out of reach
            return
        with compat.without_torch_function():
            gradient = sentinel.grad if sentinel.is_leaf else None
            is_untouched = gradient is not None and gradient._version == self._gradient_version
        if self._were_weights_updated_by_hand():
            self._parameters.record_manual_update()
            self._clock.manual_update()
        elif not is_untouched and not self._clock.moves_gradients and self._are_gradients_cleared():
            if self._moved.is_undecided and self._has_optimizer():
                self._moved.on_cleared()
            else:
                self._clock.discard()

    def _before_update(self) -> None:
        if not self._moved.is_undecided or not self._threads.is_stepping:
            return
        location = self._sentinel
        gradient = None
        if location is not None and self._registry.is_trained_only_here(location.entry):
            parameter = self._registry.parameter_at(location)
            gradient = None if parameter is None else gradient_of(parameter)
        self._moved.before_first_update(gradient)

    def _were_weights_updated_by_hand(self) -> bool:
        if self._weight_hash is None or self._clock.has_optimizer:
            return False
        if self._weights_hash() == self._weight_hash:
            return False
        # FSDP2 swaps a shard for the whole weight, which is no update.
        return not self._has_optimizer()

    def _has_optimizer(self) -> bool:
        """The first update may still be to come, so this looks for one."""
        if not self._clock.has_optimizer:
            self._registry.look_for_optimizers()
        return self._clock.has_optimizer

    def _weights_hash(self) -> int:
        """Of the first and the last parameter with a gradient, since the update of one may round to nothing."""
        trained = [parameter for _, parameter in self._registry.parameters() if parameter.requires_grad]
        if not trained and self._sentinel is not None:
            trained = [self._registry.parameter_at(self._sentinel)]
        first = trained[0]
        last = trained[-1]
        if not self._recorder.policy.reads_values:
            return first._version + last._version
        return self._read_now(first).hash + self._read_now(last).hash

    def _read_now(self, tensor: Any) -> Statistics:
        _, packed = self._recorder.reader.read_now(tensor)
        return Statistics.unpack(packed)

    def _are_gradients_cleared(self) -> bool:
        return all(self._is_cleared(gradient_of(parameter)) for _, parameter in self._parameters.trained_only_here())

    def _is_cleared(self, gradient: Any) -> bool:
        if gradient is None:
            return True
        if not self._recorder.policy.reads_values:
            return False
        statistics = self._read_now(gradient)
        return not (statistics.norm > 0 or statistics.num_nan or statistics.num_pos_inf or statistics.num_neg_inf)

    def _reset(self) -> None:
        super()._reset()
        self._sentinel = None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested and value.numel() == 1
