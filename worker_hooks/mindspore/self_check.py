"""The self-check of MindSpore's operators and of cells with a `bprop` of their own, and fix mode."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from probe.worker_hooks.calls import Call
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.primitives import tensors_in
from probe.worker_hooks.mindspore.reader import MindSporeReader, dtype_name
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.self_check.checker import Checker, Traits
from probe.worker_hooks.self_check.judge import Array, CannotRunError, is_float

# MindSpore keeps the state of these where it can't be put back.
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
# They write to their arguments, or only move values.
_NEVER_AGAIN = (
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
_WITHOUT_ORACLE = ("svd", "eig", "qr", "lu", "cast", "unique")


class Replayable:
    """One call, with host copies of its tensors from before it ran. It is the judge's `Subject`."""

    inner_roundoff = 0.0

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], recorder: Recorder, bprop: Any = None
    ) -> None:
        self._function, self._args, self._recorder, self._bprop = function, args, recorder, bprop
        self.inputs = [recorder.reader.to_array(each) for each in tensors_in(args)]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with self._confined():
            return self._on_host(self._function(*self._filled(inputs, None)))

    def oracle(self, inputs: Sequence[Array]) -> list[Array]:
        """In float64, or else in float32 if that is wider."""
        try:
            with self._confined():
                return self._on_host(self._function(*self._filled(inputs, ms.float64)))
        except CannotRunError:
            if not any(is_float(each) and each.itemsize < 4 for each in self.inputs):
                raise
        with self._confined():
            return self._on_host(self._function(*self._filled(inputs, ms.float32)))

    def pull_back(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array | None]:
        with self._confined():
            args = self._filled(inputs, ms.float64)
            output = self._function(*args)
            given = tuple(_tensor(g).astype(y.dtype) for y, g in zip(tensors_in(output), cotangents, strict=True))
            found = self._on_host(self._bprop(*args, output, given if isinstance(output, tuple) else given[0]))
        is_paired = len(found) == len(inputs)
        return [
            g if is_float(x) and g.shape == x.shape else None for x, g in zip(inputs, found, strict=False) if is_paired
        ]

    def _filled(self, inputs: Sequence[Array], wide: Any) -> Any:
        arrays = iter(inputs)

        def fill(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(fill, value))
            if not isinstance(value, compat.BaseTensor):
                return value
            array = next(arrays)
            return ms.Tensor(array.astype(np.float64), wide) if wide and is_float(array) else _tensor(array)

        return fill(tuple(self._args))

    def _on_host(self, output: Any) -> list[Array]:
        compat.catch_up()
        return [self._recorder.reader.to_array(each) for each in tensors_in(output)]

    @contextlib.contextmanager
    def _confined(self) -> Iterator[None]:
        context = self._recorder.context
        context.is_isolated = True
        try:
            with compat.unobserved():
                yield
        except Exception as error:
            with contextlib.suppress(Exception):  # it must not reach the job later
                compat.catch_up()
            raise CannotRunError(str(error) or type(error).__name__) from None
        finally:
            context.is_isolated = False


class Checks:
    def __init__(self, recorder: Recorder, reader: MindSporeReader) -> None:
        self._recorder, self._reader, self._checker = recorder, reader, Checker(recorder)
        # Whether the cell that is being watched has run something that can't be run again.
        self._has_side_effects = False

    def run_operator(self, call: Call | None, func: Any, args: tuple[Any, ...]) -> Any:
        name, primitive = f"ops.{func.name}", args[0] if args and isinstance(args[0], ops.Primitive) else None
        attributes = " ".join(primitive.attrs) if primitive else ""
        is_random = any(word in name.lower() for word in _RANDOM) or "seed" in attributes
        if is_random or "side_effect" in attributes or any(word in name.lower() for word in _NEVER_AGAIN):
            self._has_side_effects |= "view" not in name.lower() and "empty" not in name.lower()
            if is_random and call:
                self._checker.skip(name, "its random state can't be put back")
            return func(*args)
        if primitive is None:
            return self._run(name, call, func, args, None)
        return self._run(name, call, lambda *given: func(*args[:2], type(args[2])(given)), tuple(args[2]), None)

    def run_cell(self, cell: Any, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """One with a `bprop` is an operator of the user's, if it holds no parameter."""
        if not hasattr(cell, "bprop"):
            return run()
        recorder, inside = self._recorder, self._recorder.context.module
        site = recorder.policy.sites.get("op", f"function.{type(cell).__name__}", inside.site.name if inside else None)
        if not (recorder.policy.is_active and site.is_selected) or next(cell.get_parameters(), None) is not None:
            return run()
        stack, text = recorder.stacks.number(sys._getframe()), recorder.pytree.arguments(args, {})[1]
        call = recorder.writer.begin(
            site, recorder.context.current_phase(False), recorder.clock.microbatch, stack, text
        )
        return self._run(site.name, call, cell.construct, args, cell.bprop, run)

    def _run(
        self, name: str, call: Call | None, function: Any, args: tuple[Any, ...], bprop: Any, run: Any = None
    ) -> Any:
        recorder, inside, subject = self._recorder, self._recorder.context.module, None
        is_fixed = bprop is None and self._checker.is_fixed(name, inside.site.name if inside else None)
        if (call or is_fixed) and tensors_in(args):
            compat.catch_up()
            try:
                subject = Replayable(function, args, recorder, bprop)
            except Exception as error:
                self._checker.skip(name, error)
        self._has_side_effects &= bprop is None
        num_collectives = recorder.communication.num_events
        output = run() if run else function(*args)
        if subject is not None:
            compat.catch_up()
            if bprop and (self._has_side_effects or num_collectives != recorder.communication.num_events):
                self._checker.skip(name, "it has side effects")
            else:
                self._after(name, None if is_fixed else call, subject, args, tensors_in(output), bprop is not None)
        return output

    def _after(
        self,
        name: str,
        call: Call | None,
        subject: Replayable,
        args: tuple[Any, ...],
        results: list[Any],
        has_bprop: bool,
    ) -> None:
        recorder, has_oracle = self._recorder, not name.lower().removeprefix("ops.").startswith(_WITHOUT_ORACLE)
        try:
            if call is not None and results:
                slots = [
                    slot for slot, each in recorder.pytree.arguments(args, {})[0] if isinstance(each, compat.BaseTensor)
                ]
                outputs = list(map(self._reader.to_array, results))
                self._checker.check(
                    call,
                    subject,
                    slots,
                    outputs,
                    Traits(has_oracle, has_bprop, self._reader.describe(results[0], "").device),
                )
            elif has_oracle and any(map(is_float, subject.inputs)):
                for own, right in zip(results, subject.oracle(subject.inputs), strict=True):
                    if "float" in dtype_name(own.dtype) and own.is_contiguous() and not _shares_memory(own, args):
                        own.assign_value(ms.Tensor(right.astype(np.float64), own.dtype))
                        self._checker.note_fixed(name)
        except CannotRunError as reason:
            recorder.diagnostics.warn(f"fix {name}", f"fix mode leaves {name} as it is, for it has no oracle: {reason}")
        except Exception as error:
            recorder.diagnostics.fail("the self-check", error)


def _shares_memory(tensor: Any, args: tuple[Any, ...]) -> bool:
    return any(compat.data_address(tensor) == compat.data_address(each) for each in tensors_in(args))


def _tensor(array: Array) -> Any:
    """MindSpore has a numpy bfloat16 of its own."""
    return ms.Tensor(array.astype(np.float32), ms.bfloat16) if array.dtype.name == "bfloat16" else ms.Tensor(array)
