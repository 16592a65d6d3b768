"""Records what can be seen of a compiled graph: its inputs and outputs, and the updates that it has made."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import communication, nn

from probe.storage import events
from probe.storage.signals import SIGNALS
from probe.worker_hooks.calls import FORWARD, Call
from probe.worker_hooks.capture.module_registry import ModuleRegistry
from probe.worker_hooks.capture.parameters import Parameters
from probe.worker_hooks.coverage import FORWARD_SIGNALS, UPDATE_SIGNALS
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.hooks.updates import Updates
from probe.worker_hooks.mindspore.kernel_dump import KernelDump
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Graphs(threading.local):
    """Records the calls of `ms.jit` functions, and of cells in graph mode. Each thread has its own attributes."""

    def __init__(
        self,
        recorder: Recorder,
        registry: ModuleRegistry,
        parameters: Parameters,
        updates: Updates,
        training: Training,
        dump: KernelDump | None,
        note_layouts: Callable[[Any], None],
    ) -> None:
        self._recorder = recorder
        self._registry = registry
        self._parameters = parameters
        self._updates = updates
        self._training = training
        self._dump = dump
        self._note_layouts = note_layouts
        # The cells and functions whose graphs have run before.
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        # Cells that are called while a graph is compiled or run are no calls of the job's.
        self.hides_cells = False

    def install(self, patches: Patches) -> None:
        """Wrap the call of every `ms.jit` function. Those that MindSpore itself defines are not recorded."""
        original = compat.JitExecutor.__call__

        @functools.wraps(original)
        def __call__(executor: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, executor, *args, **kwargs)
            function = executor.fn
            is_from_mindspore = str(getattr(function, "__module__", "")).startswith("mindspore.")
            is_visible = self._recorder.policy.is_on and not self.hides_cells and not compat.is_traced()
            if is_visible and not (is_from_mindspore and executor.obj is None):
                inputs = args
                if executor.obj is not None:  # a method, whose first argument is `self`
                    inputs = args[1:]
                return self.run(function, f"jit.{function.__name__}", inputs, kwargs, run)

            if is_from_mindspore and function.__name__ == compat.SCALE_LOSS:
                self._training.note_scaler(args[0])
            if function.__name__ == compat.ALL_FINITE:
                self._recorder.end_pass()
            with self.hide_cells():
                return run()

        patches.replace(compat.JitExecutor, "__call__", __call__)

    @contextlib.contextmanager
    def hide_cells(self) -> Iterator[None]:
        """The cells and graphs that this thread calls meanwhile are the framework's, and are not recorded."""
        was_hiding = self.hides_cells
        self.hides_cells = True
        try:
            yield
        finally:
            self.hides_cells = was_hiding

    @calls_the_job
    def run(self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Run and record the graph of `owner`, a cell or a function."""
        recorder = self._recorder
        compat.synchronize()
        try:
            fingerprints = self._prepare_for_updates(owner)
            call = self._record_inputs(name, args, kwargs)
        except Exception as error:
            recorder.diagnostics.fail("the inputs of graphs", error, SIGNALS)
            fingerprints = {}
            call = None
        recorder.end_pass()  # a graph may look at the overflow flag, and its compiler at wrapped functions
        try:
            with self.hide_cells():
                output = run()
            compat.synchronize()
        except Exception as error:
            if call is not None:
                recorder.exceptions.note(error, call)
                self._read_back_after_error()
            raise
        try:
            self._note_layouts(getattr(owner, "parameter_layout_dict", None))
            self._record_results(call, name, fingerprints, output)
        except Exception as error:
            recorder.diagnostics.fail("the results of graphs", error, SIGNALS)
        return output

    def _read_back_after_error(self) -> None:
        try:
            if self._dump is not None:
                self._dump.read_back(is_wanted=True)
        except Exception as error:
            self._recorder.diagnostics.fail("the kernels of a graph that failed", error)

    def _prepare_for_updates(self, owner: Any) -> dict[Any, int]:
        """Returns the fingerprint of each optimizer that the graph may run."""
        recorder = self._recorder
        if recorder.context.module is not None or compat.is_grad_enabled():
            return {}  # it is part of a forward pass
        recorder.threads.note_call(None)
        recorder.threads.inherit(model.ownership for model in self._registry.models)
        if owner not in self._seen:
            self._seen.add(owner)
            self._discover_models(owner)
            self._declare_replicas(owner)
        recorder.clock.forward(owner, with_gradients=False)
        for model in self._registry.models:
            self._parameters.before_forward(model)
        return {optimizer: self._fingerprint(optimizer) for optimizer in self._registry.optimizers}

    def _record_inputs(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        recorder = self._recorder
        policy = recorder.policy
        if not policy.is_active:
            recorder.coverage.miss(FORWARD_SIGNALS)
            return None
        if self._dump is None and policy.records_inner_modules:
            message = 'what runs inside a compiled graph is not recorded, only what is around it. task="kernel" sees it'
            recorder.diagnostics.warn("compiled", message)
        cell = recorder.context.module
        if cell is not None:  # inside a cell, a graph counts as one operator
            site = policy.sites.get("op", name, cell.site.name)
        else:
            site = policy.sites.get("module", name, name)
        found, arguments = recorder.pytree.arguments(args, kwargs)
        stack = recorder.stacks.number(sys._getframe())
        call = recorder.writer.begin(site, FORWARD, recorder.clock.microbatch, stack, arguments)
        if site.is_selected and policy.wants_inputs:
            recorder.writer.record_all(call, "input", found)
        return call

    def _discover_models(self, owner: Any) -> None:
        """No hook sees the cells and optimizers inside a graph, so they are searched for."""
        self._registry.look_for_optimizers(again=True)
        if isinstance(owner, nn.Cell):
            owned = set(map(id, owner.get_parameters()))
            known = {id(parameter) for _, parameter in self._registry.parameters()}
            self._registry.register_owners(owned - known)

    def _declare_replicas(self, owner: Any) -> None:
        """The weights whose gradients a training cell reduces must stay equal across its group."""
        reducer = getattr(owner, "grad_reducer", None)
        if not isinstance(reducer, nn.DistributedGradReducer):
            return
        parameters = self._updates.with_sites(list(owner.weights), owner)
        pairs = zip(parameters, reducer.allreduce_filter, strict=True)
        replicated = tuple(site.name for (site, _), is_reduced in pairs if is_reduced)
        members = tuple(communication.get_process_group_ranks(reducer.allgather.group))
        self._recorder.journal.event(events.ReplicaDeclaration(members, replicated, by=type(reducer).__name__))

    def _record_results(self, call: Call | None, name: str, fingerprints: dict[Any, int], output: Any) -> None:
        """Updates begin before the kernels that make them are recorded, and end after the graph's outputs."""
        recorder = self._recorder
        updates = self._begin_updates(call, name, fingerprints)
        if self._dump is not None:
            self._dump.read_back(is_wanted=call is not None)
        if call is not None and call.site.is_selected and recorder.policy.wants_outputs:
            found, _ = recorder.pytree.value(output)
            recorder.writer.record_all(call, "output", found)
            if updates:  # the graph is a training step, so its first scalar is the loss
                scalars = [(slot, tensor) for slot, tensor in found if compat.numel(tensor) == 1]
                recorder.writer.record_all(call, "loss", scalars[:1])
        for optimizer, update in updates.items():
            recorder.clock.before_update(id(optimizer))
            if update is not None:
                self._updates.record_results(update, optimizer)
            else:
                recorder.coverage.miss(("loss", *UPDATE_SIGNALS))
            recorder.clock.after_update(id(optimizer), skipped=False)

    def _begin_updates(self, call: Call | None, name: str, fingerprints: dict[Any, int]) -> dict[Any, Call | None]:
        """For each optimizer that the graph has run, its update's call. That is None if the graph is not recorded."""
        changed = [optimizer for optimizer, before in fingerprints.items() if self._fingerprint(optimizer) != before]
        updates: dict[Any, Call | None] = dict.fromkeys(changed)
        for optimizer in changed:
            self._updates.parameters_of(optimizer)  # finds the cells that own them
            self._parameters.note_training([])
            self._registry.note_update(optimizer)
            if call is not None:
                title = f"the backward pass or {type(optimizer).__name__} in {name}"
                updates[optimizer] = self._updates.begin(optimizer, "update", title)
        return updates

    def _fingerprint(self, optimizer: Any) -> int:
        """A hash that changes with each update: of the step counters, or else of the first and the last weight."""
        weights = list(self._registry.trained_by(optimizer))
        counters = [tensor for key, tensor in vars(optimizer).get("_params", {}).items() if key.endswith("_step")]
        tensors = counters or weights[:1] + weights[-1:]
        fingerprint = 0
        for tensor in tensors:
            _, packed = self._recorder.reader.read_now(tensor)
            fingerprint += Statistics.unpack(packed).hash
        return fingerprint
