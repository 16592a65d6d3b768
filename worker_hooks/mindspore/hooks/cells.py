"""Sees every cell's call by wrapping `nn.Cell.__call__`, and passes it to the hooks for its kind of cell."""

import functools
from collections.abc import Callable
from typing import Any

from mindspore import nn

from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.modules import Modules
from probe.worker_hooks.capture.rng_and_flags import RngAndFlags
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.collectives import Collectives
from probe.worker_hooks.mindspore.hooks.gradients import Gradients
from probe.worker_hooks.mindspore.hooks.graphs import Graphs
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.module_registry import OPTIMIZERS, MindSporeModuleRegistry, is_training_loop
from probe.worker_hooks.mindspore.self_check import SelfCheckHooks
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Cells(Modules):
    """Records the cells of a model. Optimizers, gradient reducers and compiled cells go to hooks of their own."""

    gradients: Gradients

    def __init__(
        self,
        recorder: Recorder,
        registry: MindSporeModuleRegistry,
        training: Training,
        collectives: Collectives,
        graphs: Graphs,
        self_check: SelfCheckHooks | None,
    ) -> None:
        super().__init__(recorder, registry, Gradients(recorder), RngAndFlags(recorder, dict), training.before_forward)
        self._training = training
        self._collectives = collectives
        self._graphs = graphs
        self._self_check = self_check
        self.is_in_backward = lambda: training.is_in_backward
        self.is_grad_enabled = compat.is_grad_enabled
        self.is_traced = compat.is_traced
        self.next_node = int  # always 0, since `Gradients` needs no node numbers

    def install(self, patches: Patches) -> None:
        self.watch(nn.Cell, patches)

    def watch(self, module_type: Any, patches: Patches) -> None:
        """Record the calls of this class and of its subclasses."""
        patches.replace(module_type, "__call__", self._wrap_call(module_type.__call__))

    def _wrap_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        policy = self._policy
        context = self._context

        @functools.wraps(original)
        def __call__(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, cell, *args, **kwargs)
            if not policy.is_on or self._graphs.hides_cells or compat.is_traced():
                return run()
            if isinstance(cell, OPTIMIZERS):
                gradients = next(iter((*args, *kwargs.values())), ())
                with self._graphs.hide_cells(), self._training.updating(cell, gradients):
                    return run()
            if isinstance(cell, nn.DistributedGradReducer):
                with self._graphs.hide_cells():
                    return self._collectives.reduce_gradients(cell, (*args, *kwargs.values()), run)
            if compat.is_graph_mode() and isinstance(cell, nn.Cell):
                return self._graphs.run(cell, type(cell).__name__, args, kwargs, run)
            if id(cell) not in self._registry.known and is_training_loop(cell):
                self._training.note_scaler(getattr(cell, "scale_sense", None))
                return run()
            is_hidden = context.module and not policy.follows_inner_modules
            if is_hidden and not (policy.follows_blocks and id(cell) in self._registry.block_ids):
                if policy.is_paused and policy.records_inner_modules:
                    self.note_skipped()
                return run()
            self._training.synchronize()
            entered = self.enter(cell, args, kwargs)  # called from this frame, since it counts frames
            if entered is None:
                return run()
            try:
                if self._self_check is not None and not kwargs:
                    output = self._self_check.run_cell(cell, args, run)
                else:
                    output = run()
                self._training.synchronize()
            except BaseException as error:
                self.leave(entered, None, error)
                raise
            self.leave(entered, output, None)
            return output

        self.wrapper_code = __call__.__code__  # type: ignore[attr-defined]
        return __call__

    def _register(self, module: Any, outer: Call | None) -> ModuleEntry | None:
        caller = outer.site if outer else None
        return self._registry.register(module, caller)
