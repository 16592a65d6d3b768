"""Runs an operator again on copies of its inputs, for the self-check, without a trace in the job."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.primitives import tensors_in
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.self_check.judge import Array, CannotRunError, is_float


class Replayable:
    """One call, with host copies of its tensors from before it ran. It is the judge's `Subject`."""

    inner_roundoff = 0.0

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], recorder: Recorder, bprop: Any = None
    ) -> None:
        self._function = function
        self._args = args
        self._recorder = recorder
        self._bprop = bprop
        self.inputs = [recorder.reader.to_array(tensor) for tensor in tensors_in(args)]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Run in the dtypes that the job used."""
        return self._run_in(None, inputs)

    def oracle(self, inputs: Sequence[Array]) -> list[Array]:
        """Run in float64, or else in float32 if that is more precise than an input."""
        try:
            return self._run_in(ms.float64, inputs)
        except CannotRunError:
            has_low_precision = any(is_float(array) and array.itemsize < 4 for array in self.inputs)
            if not has_low_precision:
                raise
        return self._run_in(ms.float32, inputs)

    def vjp(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array | None]:
        """Each input's gradient by the cell's `bprop`, in float64. Empty if they can't be paired with the inputs."""
        with self._isolated():
            args = self._args_with(inputs, ms.float64)
            output = self._function(*args)
            pairs = zip(tensors_in(output), cotangents, strict=True)
            grad_outputs = tuple(_to_tensor(cotangent).astype(result.dtype) for result, cotangent in pairs)
            grad_output = grad_outputs if isinstance(output, tuple) else grad_outputs[0]
            gradients = self._to_host(self._bprop(*args, output, grad_output))
        if len(gradients) != len(inputs):
            return []
        usable: list[Array | None] = []
        for array, gradient in zip(inputs, gradients, strict=True):
            if is_float(array) and gradient.shape == array.shape:
                usable.append(gradient)
            else:
                usable.append(None)
        return usable

    def _run_in(self, float_dtype: Any, inputs: Sequence[Array]) -> list[Array]:
        with self._isolated():
            return self._to_host(self._function(*self._args_with(inputs, float_dtype)))

    def _args_with(self, inputs: Sequence[Array], float_dtype: Any) -> Any:
        """The call's arguments with `inputs` for its tensors. Floats are cast to `float_dtype`, unless it is None."""
        arrays = iter(inputs)

        def replace(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(replace, value))
            if not isinstance(value, compat.BaseTensor):
                return value
            array = next(arrays)
            if float_dtype and is_float(array):
                return ms.Tensor(array.astype(np.float64), float_dtype)
            return _to_tensor(array)

        return replace(tuple(self._args))

    def _to_host(self, output: Any) -> list[Array]:
        compat.synchronize()
        return [self._recorder.reader.to_array(tensor) for tensor in tensors_in(output)]

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Hide what runs from autograd and the hooks. Any error becomes a `CannotRunError`."""
        context = self._recorder.context
        context.is_isolated = True
        try:
            with compat.unobserved():
                yield
        except Exception as error:
            with contextlib.suppress(Exception):  # a queued error must not reach the job later
                compat.synchronize()
            raise CannotRunError(str(error) or type(error).__name__) from None
        finally:
            context.is_isolated = False


def _to_tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":  # MindSpore has a numpy bfloat16 of its own
        return ms.Tensor(array.astype(np.float32), ms.bfloat16)
    return ms.Tensor(array)
