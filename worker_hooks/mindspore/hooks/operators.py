"""Level `op`: a dispatch mode that records every operator, and passes it on unchanged."""

import sys
from typing import Any

import mindspore as ms
from mindspore import ops

from probe.worker_hooks.calls import BACKWARD, USER, Call
from probe.worker_hooks.capture.pytree import Found
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks import primitives
from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.self_check import Checks
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.writer import Written

_ALLOCATING = ("Empty", "EmptyLike", "NewEmpty")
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
    def __init__(self, recorder: Recorder, cells: Cells, training: Training, checks: Checks | None) -> None:
        super().__init__()
        self._recorder, self._cells, self._training, self._checks = recorder, cells, training, checks
        self._policy = recorder.policy
        self._writer = recorder.writer
        self._context = recorder.context

    def __ms_dispatch__(self, func: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        recorder = self._recorder
        if primitives.is_communication(func.name) or compat.is_traced() or not self._policy.is_on:
            return func(*args)
        if not self._policy.follows_operators:
            if self._policy.is_paused:
                self._note_skipped()
            return self._run(None, func, args)
        compat.catch_up()
        try:
            # A classic primitive comes as itself, its name and its arguments.
            begun = self._before(func.name, args[2] if args and isinstance(args[0], ops.Primitive) else args)
        except Exception as error:
            recorder.diagnostics.fail("operator inputs", error, ("operators",))
            begun = None
        if begun is None:
            return self._run(None, func, args)
        try:
            output = self._run(begun[0], func, args)
            compat.catch_up()
        except BaseException as error:
            recorder.diagnostics.note_raised(error, begun[0])
            raise
        try:
            self._after(*begun, output, is_allocating=func.name in _ALLOCATING)
        except Exception as error:
            recorder.diagnostics.fail("operator outputs", error, ("operators",))
        return output

    def _note_skipped(self) -> None:
        """Operators that are no part of a pass, a loss or an update, as in data loading, take no signal away."""
        if self._context.current_phase(self._training.is_in_backward) != USER or compat.is_grad_enabled():
            self._recorder.coverage.miss(("operators",))

    def _run(self, call: Call | None, func: Any, args: tuple[Any, ...]) -> Any:
        return self._checks.run_operator(call, func, args) if self._checks else func(*args)

    def _before(self, name: str, args: tuple[Any, ...]) -> tuple[Call, list[Written]] | None:
        recorder, inside = self._recorder, self._context.module
        phase = self._context.current_phase(self._training.is_in_backward)
        module = self._cells.gradients.innermost if phase == BACKWARD else inside.site.name if inside else None
        site = self._policy.sites.get("op", f"ops.{name}", module)
        is_wanted = self._policy.wants_backward if phase == BACKWARD else self._policy.wants_forward or phase > BACKWARD
        if self._policy.holds_calls and phase != BACKWARD:
            self._note_skipped()
        if not (site.is_selected and is_wanted and (self._policy.in_scope or phase == BACKWARD)):
            return None
        found, arguments = recorder.pytree.arguments(tuple(args), {})
        stack = self._cells.stack(sys._getframe(2))
        call = self._writer.begin(
            site, phase, inside.microbatch if inside else recorder.clock.microbatch, stack, arguments
        )
        inputs = []
        for slot, tensor in found if self._policy.wants_inputs else ():
            if slot == "0" and name.startswith(_OVERWRITING):
                self._writer.record(
                    call, "overwritten", slot, tensor, self._writer.unread(tensor, "about to be overwritten")
                )
            else:
                inputs.append(self._writer.record(call, "input", slot, tensor))
        return call, inputs

    def _after(self, call: Call, inputs: list[Written], output: Any, *, is_allocating: bool) -> None:
        recorder = self._recorder
        found: Found = recorder.pytree.value(output)[0] if self._policy.wants_outputs else []
        outputs = [
            self._writer.record(
                call, "output", slot, each, self._writer.unread(each, "uninitialised") if is_allocating else None
            )
            for slot, each in found
        ]
        if self._policy.saves_overflows:
            recorder.overflows.save_if_origin(call, inputs, outputs)
