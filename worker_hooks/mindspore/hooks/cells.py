"""Sees every cell's call by wrapping `nn.Cell.__call__`, and hands it to the part that knows its kind."""

import functools
from collections.abc import Callable
from typing import Any

from mindspore import nn

from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.module_registry import Named
from probe.worker_hooks.capture.modules import Modules
from probe.worker_hooks.capture.rng_and_flags import RngAndFlags
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.collectives import Collectives
from probe.worker_hooks.mindspore.hooks.gradients import Gradients
from probe.worker_hooks.mindspore.hooks.graphs import Graphs
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.module_registry import OPTIMIZERS, MindSporeModuleRegistry, is_training_loop
from probe.worker_hooks.mindspore.self_check import Checks
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Cells(Modules):
    gradients: Gradients

    def __init__(
        self,
        recorder: Recorder,
        names: MindSporeModuleRegistry,
        training: Training,
        collectives: Collectives,
        graphs: Graphs,
        checks: Checks | None,
    ) -> None:
        super().__init__(recorder, names, Gradients(recorder), RngAndFlags(recorder, dict), training.before_forward)
        self._training, self._collectives, self._graphs = training, collectives, graphs
        self._checks = checks
        self.is_in_backward = lambda: training.is_in_backward
        self.is_grad_enabled, self.is_traced, self.next_node = compat.is_grad_enabled, compat.is_traced, int

    def install(self, patches: Patches) -> None:
        self.watch(nn.Cell, patches)

    def watch(self, module_type: Any, patches: Patches) -> None:
        patches.replace(module_type, "__call__", self._watching(module_type.__call__))

    def _watching(self, original: Callable[..., Any]) -> Callable[..., Any]:
        policy = self._policy
        context = self._context

        @functools.wraps(original)
        def __call__(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, cell, *args, **kwargs)
            if not policy.is_on or self._graphs.is_inside or compat.is_traced():
                return run()
            if isinstance(cell, OPTIMIZERS):
                gradients = next(iter((*args, *kwargs.values())), ())
                with self._graphs.of_framework(), self._training.updating(cell, gradients):
                    return run()
            if isinstance(cell, nn.DistributedGradReducer):
                with self._graphs.of_framework():
                    return self._collectives.reduce_gradients(cell, (*args, *kwargs.values()), run)
            if compat.is_graph_mode() and isinstance(cell, nn.Cell):
                return self._graphs.run(cell, type(cell).__name__, args, kwargs, run)
            if id(cell) not in self._names.known and is_training_loop(cell):
                self._training.note_scaler(getattr(cell, "scale_sense", None))
                return run()
            if context.module and not policy.follows_inner_modules:
                if policy.is_paused and policy.records_inner_modules:
                    self.note_skipped()
                return run()
            self._training.catch_up()
            if (entered := self.enter(cell, args, kwargs)) is None:
                return run()
            try:
                output = self._checks.run_cell(cell, args, run) if self._checks and not kwargs else run()
                self._training.catch_up()
            except BaseException as error:
                self.leave(entered, None, error)
                raise
            self.leave(entered, output, None)
            return output

        self.wrapper_code = __call__.__code__  # type: ignore[attr-defined]
        return __call__

    def _meet(self, module: Any, outer: Call | None) -> Named | None:
        return self._names.meet(module, outer.site if outer else None)
