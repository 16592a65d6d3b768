"""Level `op`: a dispatch mode that records every operator, and passes it on unchanged."""

import sys
from typing import Any

import mindspore as ms
from mindspore import ops

from probe.worker_hooks.calls import BACKWARD, USER, Call
from probe.worker_hooks.capture.operator_dumps import OperatorDumps
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks import primitives
from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.self_check import SelfCheckHooks
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.writer import Written

# Their outputs are uninitialised memory.
_ALLOCATING = ("Empty", "EmptyLike", "NewEmpty")
# Their first argument is written and never read.
_OVERWRITING = (
    "InplaceCopy",
    "InplaceZero",
    "InplaceFill",
    "InplaceNormal",
    "InplaceUniform",
    "InplaceRandom",
    "Assign",
)


class Operators(ms.MsDispatchMode):
    """Records the inputs and outputs of each operator that runs outside a compiled graph."""

    def __init__(
        self,
        recorder: Recorder,
        cells: Cells,
        training: Training,
        self_check: SelfCheckHooks | None,
        dumps: OperatorDumps | None,
    ) -> None:
        super().__init__()
        self._dumps = dumps
        self._recorder = recorder
        self._cells = cells
        self._training = training
        self._self_check = self_check
        self._policy = recorder.policy
        self._writer = recorder.writer
        self._context = recorder.context

    @calls_the_job
    def __ms_dispatch__(self, func: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        recorder = self._recorder
        if primitives.is_communication(func.name) or compat.is_traced() or not self._policy.is_on:
            return func(*args)
        if not self._policy.follows_operators:
            if self._policy.is_paused:
                self._note_skipped()
            return self._run(None, func, args)
        compat.synchronize()
        try:
            # A classic primitive comes as itself, its name and its arguments.
            is_classic = args and isinstance(args[0], ops.Primitive)
            operands = args[2] if is_classic else args
            begun = self._record_inputs(func.name, operands)
        except Exception as error:
            recorder.diagnostics.fail("operator inputs", error, ("operators",))
            begun = None
        if begun is None:
            return self._run(None, func, args)
        call, inputs = begun
        try:
            output = self._run(call, func, args)
            compat.synchronize()
        except BaseException as error:
            recorder.exceptions.note(error, call)
            raise
        try:
            self._record_outputs(call, inputs, output, is_allocating=func.name in _ALLOCATING)
        except Exception as error:
            recorder.diagnostics.fail("operator outputs", error, ("operators",))
        return output

    def _note_skipped(self) -> None:
        """Operators that are no part of a pass, a loss or an update, as in data loading, take no signal away."""
        if self._context.current_phase(self._training.is_in_backward) != USER or compat.is_grad_enabled():
            self._recorder.coverage.miss(("operators",))

    @calls_the_job
    def _run(self, call: Call | None, func: Any, args: tuple[Any, ...]) -> Any:
        if self._self_check:
            return self._self_check.run_operator(call, func, args)
        if self._dumps and call is not None:
            with self._dumps.dumping(call):
                return func(*args)
        return func(*args)

    def _record_inputs(self, name: str, args: tuple[Any, ...]) -> tuple[Call, list[Written]] | None:
        """None if the operator is not to be recorded. It counts frames, so only `__ms_dispatch__` may call it."""
        policy = self._policy
        writer = self._writer
        cell = self._context.module
        phase = self._context.current_phase(self._training.is_in_backward)
        if phase == BACKWARD:
            module_name = self._cells.gradients.innermost
            is_wanted = policy.wants_backward
        else:
            module_name = cell.site.name if cell else None
            is_wanted = policy.admits_operator(f"ops.{name}") and (policy.wants_forward or phase > BACKWARD)
            if policy.holds_calls:
                self._note_skipped()
        site = policy.sites.get("op", f"ops.{name}", module_name)
        if not (site.is_selected and is_wanted):
            return None

        found, arguments = self._recorder.pytree.arguments(tuple(args), {})
        stack = self._cells.stack(sys._getframe(2))
        microbatch = cell.microbatch if cell else self._recorder.clock.microbatch
        call = writer.begin(site, phase, microbatch, stack, arguments)
        inputs = []
        if policy.wants_inputs:
            for slot, tensor in found:
                if slot == "0" and name.startswith(_OVERWRITING):
                    writer.record(call, "overwritten", slot, tensor, writer.unread(tensor, "about to be overwritten"))
                else:
                    inputs.append(writer.record(call, "input", slot, tensor))
        return call, inputs

    def _record_outputs(self, call: Call, inputs: list[Written], output: Any, *, is_allocating: bool) -> None:
        writer = self._writer
        outputs = []
        if self._policy.wants_outputs:
            found, _ = self._recorder.pytree.value(output)
            for slot, tensor in found:
                stats = None
                if is_allocating:
                    stats = writer.unread(tensor, "uninitialised")
                outputs.append(writer.record(call, "output", slot, tensor, stats))
        if self._policy.saves_overflows:
            self._recorder.overflows.save_if_origin(call, inputs, outputs)
