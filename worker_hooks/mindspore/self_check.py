"""The self-check of MindSpore's operators and of cells with a `bprop` of their own, and fix mode."""

import sys
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from probe.worker_hooks.calls import Call
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.primitives import tensors_in
from probe.worker_hooks.mindspore.reader import MindSporeReader, dtype_name
from probe.worker_hooks.mindspore.replayable import Replayable
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.self_check.checker import Checker, Traits
from probe.worker_hooks.self_check.judge import CannotRunError, is_float

# Words in the names of random operators. Their state can't be restored.
_RANDOM = (
    "rand",
    "dropout",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "poisson",
    "gamma",
    "generator",
    "shuffle",
)
# Words in the names of operators that write to their arguments, or only move values.
_NOT_REPLAYABLE = (
    "inplace",
    "assign",
    "apply",
    "adam",
    "sgd",
    "batchnorm",
    "empty",
    "view",
    "print",
    "dump",
    "status",
    "hook",
)
# How the names begin of operators whose result in higher precision is no reference.
_WITHOUT_ORACLE = ("svd", "eig", "qr", "lu", "cast", "unique")


class SelfCheckHooks:
    """Runs each operator for the job, and then has the checker run it again and judge the result."""

    def __init__(self, recorder: Recorder, reader: MindSporeReader) -> None:
        self._recorder = recorder
        self._reader = reader
        self._checker = Checker(recorder)
        # Whether the cell that is being checked has run something that can't be run again.
        self._has_side_effects = False

    def run_operator(self, call: Call | None, func: Any, args: tuple[Any, ...]) -> Any:
        """Run an operator. `call` is None if it is not recorded, and then only fix mode applies."""
        name = f"ops.{func.name}"
        lower_name = name.lower()
        is_classic = bool(args) and isinstance(args[0], ops.Primitive)
        attributes = " ".join(args[0].attrs) if is_classic else ""
        is_random = any(word in lower_name for word in _RANDOM) or "seed" in attributes
        if is_random or "side_effect" in attributes or any(word in lower_name for word in _NOT_REPLAYABLE):
            if "view" not in lower_name and "empty" not in lower_name:
                self._has_side_effects = True
            if is_random and call:
                self._checker.skip(name, "its random state can't be put back")
            return func(*args)
        if not is_classic:
            return self._run(name, call, func, args, None)

        # A classic primitive comes as itself, its name and its arguments.
        def run_primitive(*inputs: Any) -> Any:
            return func(*args[:2], type(args[2])(inputs))

        return self._run(name, call, run_primitive, tuple(args[2]), None)

    def run_cell(self, cell: Any, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Run a cell. One that has a `bprop` and no parameters is checked as an operator of the user's."""
        if not hasattr(cell, "bprop"):
            return run()
        recorder = self._recorder
        site = recorder.policy.sites.get("op", f"function.{type(cell).__name__}", self._module_name())
        if not (recorder.policy.is_active and site.is_selected):
            return run()
        if next(cell.get_parameters(), None) is not None:
            return run()
        stack = recorder.stacks.number(sys._getframe())
        _, arguments = recorder.pytree.arguments(args, {})
        phase = recorder.context.current_phase(False)
        call = recorder.writer.begin(site, phase, recorder.clock.microbatch, stack, arguments)
        return self._run(site.name, call, cell.construct, args, cell.bprop, run)

    def _module_name(self) -> str | None:
        module = self._recorder.context.module
        return module.site.name if module else None

    def _run(
        self, name: str, call: Call | None, function: Any, args: tuple[Any, ...], bprop: Any, run: Any = None
    ) -> Any:
        """`function` is what is replayed. The job's own call goes through `run`, if that is given."""
        communication = self._recorder.communication
        is_fixed = bprop is None and self._checker.is_fixed(name, self._module_name())
        subject = None
        if (call or is_fixed) and tensors_in(args):
            compat.synchronize()
            try:
                subject = Replayable(function, args, self._recorder, bprop)
            except Exception as error:
                self._checker.skip(name, error)
        if bprop is not None:
            self._has_side_effects = False
        num_collectives = communication.num_events

        output = run() if run else function(*args)

        if subject is None:
            return output
        compat.synchronize()
        if bprop and (self._has_side_effects or num_collectives != communication.num_events):
            self._checker.skip(name, "it has side effects")
            return output
        checked_call = None if is_fixed else call
        self._check_or_fix(name, checked_call, subject, args, tensors_in(output), has_bprop=bprop is not None)
        return output

    def _check_or_fix(
        self,
        name: str,
        call: Call | None,
        subject: Replayable,
        args: tuple[Any, ...],
        results: list[Any],
        *,
        has_bprop: bool,
    ) -> None:
        recorder = self._recorder
        has_oracle = not name.lower().removeprefix("ops.").startswith(_WITHOUT_ORACLE)
        try:
            if call is not None and results:
                found, _ = recorder.pytree.arguments(args, {})
                slots = [slot for slot, tensor in found if isinstance(tensor, compat.BaseTensor)]
                outputs = list(map(self._reader.to_array, results))
                traits = Traits(has_oracle, has_bprop, self._reader.describe(results[0], "").device)
                self._checker.check(call, subject, slots, outputs, traits)
            elif has_oracle and any(map(is_float, subject.inputs)):
                self._fix(name, subject, args, results)
        except CannotRunError as reason:
            recorder.diagnostics.warn(f"fix {name}", f"fix mode leaves {name} as it is, for it has no oracle: {reason}")
        except Exception as error:
            recorder.diagnostics.fail("the self-check", error)

    def _fix(self, name: str, subject: Replayable, args: tuple[Any, ...], results: list[Any]) -> None:
        """Overwrite the job's results with those in higher precision."""
        for result, precise in zip(results, subject.oracle(subject.inputs), strict=True):
            if "float" in dtype_name(result.dtype) and result.is_contiguous() and not _shares_memory(result, args):
                result.assign_value(ms.Tensor(precise.astype(np.float64), result.dtype))
                self._checker.note_fixed(name)


def _shares_memory(result: Any, args: tuple[Any, ...]) -> bool:
    return any(compat.data_address(result) == compat.data_address(tensor) for tensor in tensors_in(args))
