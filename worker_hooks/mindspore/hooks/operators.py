"""Level `op`: a dispatch mode that records every operator, and passes it on unchanged."""

import sys
from typing import Any

import mindspore as ms
from mindspore import ops

from probe.worker_hooks.capture.pytree import Found
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks import primitives
from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.self_check import Checks
from probe.worker_hooks.recorder import BACKWARD, Call, Recorder, Written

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

    def __ms_dispatch__(self, func: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        recorder = self._recorder
        if primitives.is_communication(func.name) or compat.is_traced() or not recorder.is_on:
            return func(*args)
        if not recorder.is_active:
            return self._run(None, func, args)
        compat.catch_up()
        try:
            # A classic primitive comes as itself, its name and its arguments.
            begun = self._before(func.name, args[2] if args and isinstance(args[0], ops.Primitive) else args)
        except Exception as error:
            recorder.fail("operator inputs", error)
            begun = None
        if begun is None:
            return self._run(None, func, args)
        try:
            output = self._run(begun[0], func, args)
            compat.catch_up()
        except BaseException as error:
            recorder.note_raised(error, begun[0])
            raise
        try:
            self._after(*begun, output, is_allocating=func.name in _ALLOCATING)
        except Exception as error:
            recorder.fail("operator outputs", error)
        return output

    def _run(self, call: Call | None, func: Any, args: tuple[Any, ...]) -> Any:
        return self._checks.run_operator(call, func, args) if self._checks else func(*args)

    def _before(self, name: str, args: tuple[Any, ...]) -> tuple[Call, list[Written]] | None:
        recorder, inside = self._recorder, self._recorder.thread.module
        phase = recorder.phase(self._training.is_in_backward)
        module = self._cells.gradients.innermost if phase == BACKWARD else inside.site.name if inside else None
        site = recorder.site("op", f"ops.{name}", module)
        is_wanted = recorder.wants_backward if phase == BACKWARD else recorder.wants_forward or phase > BACKWARD
        if not (site.is_selected and is_wanted and (recorder.in_scope or phase == BACKWARD)):
            return None
        found, arguments = recorder.walker.arguments(tuple(args), {})
        stack = self._cells.stack(sys._getframe(2))
        call = recorder.begin(site, phase, inside.microbatch if inside else recorder.microbatch, stack, arguments)
        inputs = []
        for slot, tensor in found if recorder.wants_inputs else ():
            if slot == "0" and name.startswith(_OVERWRITING):
                recorder.record(call, "overwritten", slot, tensor, recorder.unread(tensor, "about to be overwritten"))
            else:
                inputs.append(recorder.record(call, "input", slot, tensor))
        return call, inputs

    def _after(self, call: Call, inputs: list[Written], output: Any, *, is_allocating: bool) -> None:
        recorder = self._recorder
        found: Found = recorder.walker.value(output)[0] if recorder.wants_outputs else []
        outputs = [
            recorder.record(
                call, "output", slot, each, recorder.unread(each, "uninitialised") if is_allocating else None
            )
            for slot, each in found
        ]
        if recorder.keeper.wants_births:
            recorder.keeper.save_if_born(call, inputs, outputs)
