"""One call of an operator, kept so that it can be run again on copies of its inputs, in any precision."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from probe.worker_hooks.calls import SideEffectError
from probe.worker_hooks.self_check.judge import Array, CannotRunError, is_float
from probe.worker_hooks.torch import compat, settings
from probe.worker_hooks.torch.arguments import tensors_in, written_by
from probe.worker_hooks.torch.device.device_reader import WITHOUT_FLOAT64
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.replay.shadow_precision import ShadowPrecision

_CPU = torch.device("cpu")
# The operators that torch's settings may allow to multiply in low precision, and the roundoff of each such precision.
_MATMUL_LIKE = ("mm", "conv", "attention", "linear", "rnn")
_MATMUL_ROUNDOFFS = {"tf32": 2.0**-11, "bfloat16": 2.0**-8}


@dataclass
class _Placeholder:
    """Stands for one of the call's tensors among its arguments."""

    index: int


class _InputSpec(NamedTuple):
    """What a host copy does not keep of a tensor."""

    device: torch.device
    strides: tuple[int, ...]
    requires_grad: bool


class Replayable:
    """One call, with host copies of its tensors from before it ran. It is the judge's `Subject`."""

    def __init__(
        self, name: str, function: Callable[..., Any], arguments: Any, reader: TorchReader, oracle: str = "precision"
    ) -> None:
        self._function = function
        self._reader = reader
        leaves, self._tree = tree_flatten(arguments)
        self.tensors, self._leaves = _extract_tensors(leaves)
        self._specs = [_InputSpec(tensor.device, tensor.stride(), tensor.requires_grad) for tensor in self.tensors]
        self.inputs = self._to_arrays(self.tensors)
        self.device = next((tensor.device for tensor in self.tensors if not tensor.is_cpu), _CPU)
        self._is_oracle_on_cpu = oracle == "cpu" or self.device.type in WITHOUT_FLOAT64
        self._is_built_in = name.startswith("aten.")
        self._autocast_dtype: torch.dtype | None = None
        if torch.is_autocast_enabled(self.device.type):
            self._autocast_dtype = torch.get_autocast_dtype(self.device.type)
        self._roundoff_by_settings = self._roundoff_allowed_by_settings(name)
        self._generators = [leaf for leaf in leaves if isinstance(leaf, compat.Generator)]
        self._random_state: list[torch.Tensor] | None = None
        # Which of the call's results count, from what it returns and its arguments afterwards.
        self.results_of: Callable[[Any, Any], list[torch.Tensor]] = lambda output, arguments: tensors_in(output)

    @functools.cached_property
    def inner_roundoff(self) -> float:
        """The roundoff of the lowest precision that the operator uses inside on purpose."""
        if self._is_built_in:
            return self._roundoff_by_settings
        with self._as_in_the_job(), ShadowPrecision(torch.float32, self._function) as shadow_precision:
            results = self._call(self._to_tensors(self.inputs, None), None)
        return max(self._roundoff_by_settings, shadow_precision.intended_roundoff(results))

    def save_random_state(self) -> None:
        """Call this before the job's own call, so that each replay draws the same numbers."""
        self._random_state = self._get_random_state()

    def has_used_randomness(self) -> bool:
        """Whether a random number was drawn since `save_random_state`."""
        before = self._random_state
        return before is not None and not all(map(torch.equal, before, self._get_random_state()))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The results with the dtypes, device and autocast of the job's own call."""
        with self._as_in_the_job():
            return self._to_arrays(self._call(self._to_tensors(inputs, None), None))

    def oracle(self, inputs: Sequence[Array]) -> list[Array]:
        """The results of `run_in_high_precision`, on the host."""
        with torch.no_grad():
            return self._to_arrays(self.run_in_high_precision(inputs))

    def run_in_high_precision(self, inputs: Sequence[Array]) -> list[torch.Tensor]:
        """The results in float64, or else in float32 if that is more precise or on another device."""
        try:
            return self._call_in_precision(inputs, torch.float64)
        except CannotRunError:
            is_low_precision = any(is_float(array) and array.itemsize < 4 for array in self.inputs)
            is_on_another_device = self._is_oracle_on_cpu and self.device.type != "cpu"
            if not is_low_precision and not is_on_another_device:
                raise
            return self._call_in_precision(inputs, torch.float32)

    def vjp(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array | None]:
        """The gradient of each input in float64, or None for one without. Empty if the call is not differentiable."""
        tensors = self._to_tensors(inputs, torch.float64)
        leaves = []
        for tensor, spec in zip(tensors, self._specs, strict=True):
            if spec.requires_grad and tensor.is_floating_point():
                leaves.append(tensor.requires_grad_())
        outputs = self._call([tensor.clone() for tensor in tensors], torch.float64)

        roots = []
        root_gradients = []
        for output, cotangent in zip(outputs, cotangents, strict=True):
            if output.requires_grad:
                roots.append(output)
                root_gradients.append(to_tensor(cotangent, output.device).to(output.dtype))
        num_float_outputs = sum(output.is_floating_point() for output in outputs)
        if not leaves or len(roots) < num_float_outputs:
            return []

        with self._without_side_effects(tensors):
            gradients = torch.autograd.grad(roots, leaves, root_gradients, allow_unused=True)
        arrays_by_id = {}
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                arrays_by_id[id(leaf)] = self._reader.to_array(gradient)
        return [arrays_by_id.get(id(tensor)) for tensor in tensors]

    def _roundoff_allowed_by_settings(self, name: str) -> float:
        roundoff = 0.0
        if not self._is_built_in and self._autocast_dtype is not None:
            roundoff = torch.finfo(self._autocast_dtype).eps / 2
        if not self._is_built_in or any(word in name for word in _MATMUL_LIKE):
            for precision in settings.precisions(self.device.type).values():
                roundoff = max(roundoff, _MATMUL_ROUNDOFFS.get(precision, 0.0))
        return roundoff

    def _to_arrays(self, tensors: list[torch.Tensor]) -> list[Array]:
        return [self._reader.to_array(tensor) for tensor in tensors]

    def _to_tensors(self, inputs: Sequence[Array], precision: torch.dtype | None) -> list[torch.Tensor]:
        """New tensors for a call. With a `precision` they are the oracle's, and its floats have that dtype."""
        tensors = []
        for array, spec in zip(inputs, self._specs, strict=True):
            values = to_tensor(array, _CPU)
            dtype = values.dtype
            if precision and values.is_floating_point():
                dtype = precision
            device = spec.device
            if precision and self._is_oracle_on_cpu:
                device = _CPU
            # The layout chooses the kernel. Gaps and overlaps are closed, and the order of the dims is kept.
            order = _dim_order(spec.strides, values.dim())
            tensors.append(torch.empty_permuted(values.shape, order, dtype=dtype, device=device).copy_(values))
        return tensors

    def _call_in_precision(self, inputs: Sequence[Array], precision: torch.dtype) -> list[torch.Tensor]:
        tensors = self._to_tensors(inputs, precision)
        if self._is_built_in:
            return self._call(tensors, precision)
        # A custom operator may cast to low precision inside, whatever its inputs are.
        with ShadowPrecision(precision, self._function) as shadow_precision:
            results = self._call(tensors, precision)
        return list(map(shadow_precision.result, results))

    def _call(self, tensors: list[torch.Tensor], precision: torch.dtype | None) -> list[torch.Tensor]:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Placeholder):
                return tensors[leaf.index]
            if isinstance(leaf, torch.device) and precision and self._is_oracle_on_cpu:
                return _CPU
            if isinstance(leaf, torch.dtype) and precision and leaf.is_floating_point:
                return precision
            return leaf

        arguments = tree_unflatten(list(map(fill, self._leaves)), self._tree)
        args, kwargs = arguments
        with self._without_side_effects(tensors):
            return self.results_of(self._function(*args, **kwargs), arguments)

    @contextlib.contextmanager
    def _as_in_the_job(self) -> Iterator[None]:
        autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self._autocast_dtype:
            autocast = torch.autocast(self.device.type, self._autocast_dtype)
        with torch.no_grad(), autocast:
            yield

    @contextlib.contextmanager
    def _without_side_effects(self, writable: list[torch.Tensor]) -> Iterator[None]:
        """Put the random state back afterwards, refuse writes to other tensors, and raise only `CannotRunError`."""
        job_state = None
        if self._random_state:
            job_state = self._get_random_state()
        try:
            self._set_random_state(self._random_state)
            guard = contextlib.nullcontext() if self._is_built_in else _WriteGuard(writable)
            with guard:
                yield
        except Exception as error:
            raise CannotRunError(str(error) or type(error).__name__) from None
        finally:
            self._set_random_state(job_state)

    def _get_random_state(self) -> list[torch.Tensor]:
        """The CPU's state, then the device's if there is one, then that of each generator among the arguments."""
        with compat.unobserved():
            states = [torch.get_rng_state()]
            if self.device.type != "cpu":
                states.append(torch.get_device_module(self.device).get_rng_state(self.device))
            for generator in self._generators:
                states.append(generator.get_state())
            return states

    def _set_random_state(self, states: list[torch.Tensor] | None) -> None:
        if not states:
            return
        torch.set_rng_state(states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(states[1], self.device)
        for generator, state in zip(reversed(self._generators), reversed(states), strict=False):
            generator.set_state(state)


class _WriteGuard(compat.TorchDispatchMode):
    """Python code may reach tensors that are none of its arguments, and must not write to those."""

    def __init__(self, writable: list[torch.Tensor]) -> None:
        super().__init__()
        # By address. Holding each storage keeps its address from being used again.
        self._writable: dict[int, torch.UntypedStorage] = {}
        self._allow(writable)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_by(func, (args, kwargs))
        for tensor in written:
            if tensor.untyped_storage()._cdata not in self._writable:
                raise SideEffectError("it writes to a tensor that is none of its arguments")
        output = func(*args, **kwargs)
        if not func.is_view and not written:
            self._allow(tensors_in(output))
        return output

    def _allow(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            self._writable[storage._cdata] = storage


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """Copy an array into a tensor. It goes by way of bytes, since `torch.from_numpy` takes no bfloat16 or float8."""
    dtype = getattr(torch, array.dtype.name)
    flat = np.array(array, order="C").reshape(-1)
    values = torch.from_numpy(flat.view(np.uint8)).view(dtype) if flat.size else torch.empty(0, dtype=dtype)
    return values.reshape(array.shape).to(device)


def _extract_tensors(leaves: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """The distinct tensors among some leaves, and the leaves with a placeholder for each tensor."""
    tensors: list[torch.Tensor] = []
    placeholders: dict[int, _Placeholder] = {}
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and id(leaf) not in placeholders:
            placeholders[id(leaf)] = _Placeholder(len(tensors))
            tensors.append(leaf)
    return tensors, [placeholders.get(id(leaf), leaf) for leaf in leaves]


def _dim_order(strides: tuple[int, ...], num_dims: int) -> list[int]:
    """The dims from the outermost in memory to the innermost. A broadcast tensor counts as row-major."""
    if not all(strides):
        return list(range(num_dims))
    return sorted(range(num_dims), key=lambda dim: -strides[dim])
