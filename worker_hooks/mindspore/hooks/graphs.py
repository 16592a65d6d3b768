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
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Graphs(threading.local):
    """Each thread has its own, for `is_inside`."""

    def __init__(
        self,
        recorder: Recorder,
        names: ModuleRegistry,
        parameters: Parameters,
        updates: Updates,
        training: Training,
        dump: KernelDump | None,
        note_layouts: Callable[[Any], None],
    ) -> None:
        self._recorder, self._names, self._parameters, self._updates = recorder, names, parameters, updates
        self._training, self._dump, self._note_layouts = training, dump, note_layouts
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()
        # Cells that are called while a graph is compiled or run are no calls of the job's.
        self.is_inside = False

    def install(self, patches: Patches) -> None:
        original = compat.JitExecutor.__call__

        @functools.wraps(original)
        def __call__(executor: Any, *args: Any, **kwargs: Any) -> Any:
            run, function = functools.partial(original, executor, *args, **kwargs), executor.fn
            is_own = str(getattr(function, "__module__", "")).startswith("mindspore.")
            if (
                not self._recorder.policy.is_on
                or self.is_inside
                or compat.is_traced()
                or (is_own and executor.obj is None)
            ):
                if is_own and function.__name__ == compat.SCALE_LOSS:
                    self._training.note_scaler(args[0])
                if function.__name__ == compat.ALL_FINITE:
                    self._recorder.end_pass()
                with self.of_framework():
                    return run()
            return self.run(function, f"jit.{function.__name__}", args[executor.obj is not None :], kwargs, run)

        patches.replace(compat.JitExecutor, "__call__", __call__)

    @contextlib.contextmanager
    def of_framework(self) -> Iterator[None]:
        was_inside, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = was_inside

    def run(self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        recorder = self._recorder
        compat.catch_up()
        try:
            call, marks = self._before(owner, name, args, kwargs)
        except Exception as error:
            recorder.diagnostics.fail("the inputs of graphs", error, SIGNALS)
            call, marks = None, {}
        recorder.end_pass()  # a graph may look at the overflow flag, and its compiler at wrapped functions
        try:
            with self.of_framework():
                output = run()
            compat.catch_up()
        except Exception as error:
            if call is not None:
                recorder.diagnostics.note_raised(error, call)
                self._read_back_after_error()
            raise
        try:
            self._note_layouts(getattr(owner, "parameter_layout_dict", None))
            self._after(call, name, marks, output)
        except Exception as error:
            recorder.diagnostics.fail("the results of graphs", error, SIGNALS)
        return output

    def _read_back_after_error(self) -> None:
        try:
            if self._dump is not None:
                self._dump.read_back(is_wanted=True)
        except Exception as error:
            self._recorder.diagnostics.fail("the kernels of a graph that failed", error)

    def _before(
        self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call | None, dict[Any, int]]:
        recorder, inside = self._recorder, self._recorder.context.module
        may_update = inside is None and not compat.is_grad_enabled()
        if may_update:
            if owner not in self._met:
                self._met.add(owner)
                self._meet(owner)
            recorder.clock.forward(owner, with_gradients=False)
            for model in self._names.models:
                self._parameters.before_forward(model)
        marks = {each: self._mark(each) for each in self._names.optimizers} if may_update else {}
        if not recorder.policy.is_active:
            recorder.coverage.miss(FORWARD_SIGNALS)
            return None, marks
        if self._dump is None and recorder.policy.records_inner_modules:
            message = 'what runs inside a compiled graph is not recorded, only what is around it. task="kernel" sees it'
            recorder.diagnostics.warn("compiled", message)
        site = (
            recorder.policy.sites.get("op", name, inside.site.name)
            if inside
            else recorder.policy.sites.get("module", name, name)
        )
        found, arguments = recorder.pytree.arguments(args, kwargs)
        call = recorder.writer.begin(
            site, FORWARD, recorder.clock.microbatch, recorder.stacks.number(sys._getframe()), arguments
        )
        if site.is_selected and recorder.policy.wants_inputs:
            recorder.writer.record_all(call, "input", found)
        return call, marks

    def _meet(self, owner: Any) -> None:
        self._names.look_for_optimizers(again=True)
        if isinstance(owner, nn.Cell):
            self._names.meet_owners(set(map(id, owner.get_parameters())) - {id(p) for _, p in self._names.parameters()})
        reducer = getattr(owner, "grad_reducer", None)
        if isinstance(reducer, nn.DistributedGradReducer):
            named = zip(self._updates.named(list(owner.weights), owner), reducer.allreduce_filter, strict=True)
            equal = [site.name for (site, _), is_reduced in named if is_reduced]
            members = list(communication.get_process_group_ranks(reducer.allgather.group))
            self._recorder.journal.event(
                events.ReplicaDeclaration(tuple(members), tuple(equal), by=type(reducer).__name__)
            )

    def _after(self, call: Call | None, name: str, marks: dict[Any, int], output: Any) -> None:
        """Updates begin before the kernels that make them are recorded, and end after the graph's outputs."""
        recorder, updates = self._recorder, {}
        for optimizer in [each for each, mark in marks.items() if self._mark(each) != mark]:
            self._updates.named(list(self._names.trained_by(optimizer)), optimizer)
            self._names.note_update(optimizer)
            title = f"the backward pass or {type(optimizer).__name__} in {name}"
            updates[optimizer] = call and self._updates.begin(optimizer, "update", title)
        if self._dump is not None:
            self._dump.read_back(is_wanted=call is not None)
        if call is not None and call.site.is_selected and recorder.policy.wants_outputs:
            found = recorder.pytree.value(output)[0]
            recorder.writer.record_all(call, "output", found)
            losses = [(slot, each) for slot, each in found if compat.numel(each) == 1] if updates else []
            recorder.writer.record_all(call, "loss", losses[:1])
        for optimizer, update in updates.items():
            recorder.clock.before_update(id(optimizer))
            if update is not None:
                self._updates.record_results(update, optimizer)
            else:
                recorder.coverage.miss(("loss", *UPDATE_SIGNALS))
            recorder.clock.after_update(id(optimizer), skipped=False)

    def _mark(self, optimizer: Any) -> int:
        """It changes with each update."""
        weights = list(self._names.trained_by(optimizer))
        counters = [each for key, each in vars(optimizer).get("_params", {}).items() if key.endswith("_step")]
        readings = (self._recorder.reader.read_now(each)[1] for each in counters or weights[:1] + weights[-1:])
        return sum(Statistics.unpack(packed).hash for packed in readings)
