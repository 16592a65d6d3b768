"""Runs an operator again where the job can't notice: on a thread of its own, and on copies."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from probe.worker_hooks.calls import CallContext, SideEffectError
from probe.worker_hooks.self_check.judge import Array, CannotRunError
from probe.worker_hooks.torch import compat, settings
from probe.worker_hooks.torch.arguments import tensors_in, written_by
from probe.worker_hooks.torch.device.device_reader import WITHOUT_FLOAT64
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.replay.shadow_precision import ShadowPrecision

T = TypeVar("T")
_NARROW_PRODUCTS = {"tf32": 2.0**-11, "bfloat16": 2.0**-8}
_PRODUCTS = ("mm", "conv", "attention", "linear", "rnn")


class IsolatedRunner:
    """A new thread has none of the job's modes, hooks on saved tensors, autocast or autograd state."""

    def __init__(self, context: CallContext) -> None:
        self._pool = ThreadPoolExecutor(1, "probe-isolated", initializer=lambda: setattr(context, "is_isolated", True))

    def run(self, work: Callable[[], T], device: torch.device) -> T:
        module = torch.get_device_module(device)
        stream = None if device.type == "cpu" else module.current_stream(device)

        def on_stream() -> T:
            with contextlib.nullcontext() if stream is None else module.stream(stream):
                return work()

        return self._pool.submit(on_stream).result()

    def close(self) -> None:
        self._pool.shutdown()


class Replayable:
    """One call, with host copies of its tensors from before it ran. It is the judge's `Subject`."""

    def __init__(
        self, name: str, function: Callable[..., Any], arguments: Any, reader: TorchReader, oracle: str = "precision"
    ) -> None:
        self._function, self._reader = function, reader
        leaves, self._tree = tree_flatten(arguments)
        tensors = {id(each): each for each in leaves if isinstance(each, torch.Tensor)}
        self.tensors = list(tensors.values())
        self._leaves = [_Slot(list(tensors).index(id(each))) if id(each) in tensors else each for each in leaves]
        self._forms = [(each.device, each.stride(), each.requires_grad) for each in self.tensors]
        self.inputs = [reader.to_array(each) for each in self.tensors]
        self.device = next((each.device for each in self.tensors if not each.is_cpu), torch.device("cpu"))
        self._is_oracle_on_cpu = oracle == "cpu" or self.device.type in WITHOUT_FLOAT64
        self._is_built_in = name.startswith("aten.")
        kind = self.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        roundoffs = [0.0] if self._is_built_in or self._autocast is None else [torch.finfo(self._autocast).eps / 2]
        if not self._is_built_in or any(word in name for word in _PRODUCTS):
            roundoffs += [_NARROW_PRODUCTS.get(each, 0.0) for each in settings.precisions(kind).values()]
        self._roundoff_by_settings = max(roundoffs)
        self._generators = [each for each in leaves if isinstance(each, torch.Generator)]
        self._random_state: list[torch.Tensor] | None = None
        # Which of the call's results count, from what it returns and its arguments afterwards.
        self.results_of: Callable[[Any, Any], list[torch.Tensor]] = lambda output, arguments: tensors_in(output)

    @functools.cached_property
    def inner_roundoff(self) -> float:
        if self._is_built_in:
            return self._roundoff_by_settings
        with self._as_in_the_job(), ShadowPrecision(torch.float32, self._function) as shadows:
            results = self._call(self._tensors(self.inputs, None), None)
        return max(self._roundoff_by_settings, shadows.meant_roundoff(results))

    def keep_random_state(self) -> None:
        """Before the job's own call."""
        self._random_state = self._get_random_state()

    def has_drawn(self) -> bool:
        before = self._random_state
        return before is not None and not all(map(torch.equal, before, self._get_random_state()))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with self._as_in_the_job():
            return [self._reader.to_array(each) for each in self._call(self._tensors(inputs, None), None)]

    def oracle(self, inputs: Sequence[Array]) -> list[Array]:
        with torch.no_grad():
            return [self._reader.to_array(each) for each in self.widely(inputs)]

    def widely(self, inputs: Sequence[Array]) -> list[torch.Tensor]:
        """In float64, or else in float32 if that is wider or on another device."""
        try:
            return self._call_widely(inputs, torch.float64)
        except CannotRunError:
            is_narrow = any(each.itemsize < 4 and "float" in each.dtype.name for each in self.inputs)
            if not is_narrow and not (self._is_oracle_on_cpu and self.device.type != "cpu"):
                raise
            return self._call_widely(inputs, torch.float32)

    def pull_back(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array | None]:
        tensors = self._tensors(inputs, torch.float64)
        wanted = [
            each.requires_grad_()
            for each, form in zip(tensors, self._forms, strict=True)
            if form[2] and each.is_floating_point()
        ]
        outputs = self._call([each.clone() for each in tensors], torch.float64)
        pairs = [
            (y, to_tensor(g, y.device).to(y.dtype)) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad
        ]
        if not wanted or len(pairs) < sum(each.is_floating_point() for each in outputs):
            return []
        with self._confined(tensors):
            found = torch.autograd.grad([y for y, _ in pairs], wanted, [g for _, g in pairs], allow_unused=True)
        by_id = {id(each): gradient for each, gradient in zip(wanted, found, strict=True) if gradient is not None}
        return [self._reader.to_array(by_id[id(each)]) if id(each) in by_id else None for each in tensors]

    def _tensors(self, inputs: Sequence[Array], wide: torch.dtype | None) -> list[torch.Tensor]:
        tensors = []
        for array, (device, strides, _) in zip(inputs, self._forms, strict=True):
            values = to_tensor(array, torch.device("cpu"))
            dtype = wide if wide and values.is_floating_point() else values.dtype
            device = torch.device("cpu") if wide and self._is_oracle_on_cpu else device
            # The layout chooses the kernel. Gaps and overlaps are closed, and the order of the dims is kept.
            order = sorted(range(values.dim()), key=lambda dim: -strides[dim] if all(strides) else dim)
            tensors.append(torch.empty_permuted(values.shape, order, dtype=dtype, device=device).copy_(values))
        return tensors

    def _call_widely(self, inputs: Sequence[Array], wide: torch.dtype) -> list[torch.Tensor]:
        tensors = self._tensors(inputs, wide)
        if self._is_built_in:
            return self._call(tensors, wide)
        with ShadowPrecision(wide, self._function) as shadows:
            results = self._call(tensors, wide)
        return list(map(shadows.result, results))

    def _call(self, tensors: list[torch.Tensor], wide: torch.dtype | None) -> list[torch.Tensor]:
        def filled(leaf: Any) -> Any:
            if isinstance(leaf, torch.device) and wide and self._is_oracle_on_cpu:
                return torch.device("cpu")
            if isinstance(leaf, torch.dtype) and wide and leaf.is_floating_point:
                return wide
            return tensors[leaf.index] if isinstance(leaf, _Slot) else leaf

        args, kwargs = arguments = tree_unflatten(list(map(filled, self._leaves)), self._tree)
        with self._confined(tensors):
            return self.results_of(self._function(*args, **kwargs), arguments)

    @contextlib.contextmanager
    def _as_in_the_job(self) -> Iterator[None]:
        autocast = torch.autocast(self.device.type, self._autocast) if self._autocast else contextlib.nullcontext()
        with torch.no_grad(), autocast:
            yield

    @contextlib.contextmanager
    def _confined(self, own: list[torch.Tensor]) -> Iterator[None]:
        now = self._random_state and self._get_random_state()
        try:
            self._set_random_state(self._random_state)
            with contextlib.nullcontext() if self._is_built_in else _OnlyOwnTensors(own):
                yield
        except Exception as error:
            raise CannotRunError(str(error) or type(error).__name__) from None
        finally:
            self._set_random_state(now)

    def _get_random_state(self) -> list[torch.Tensor]:
        with compat.unobserved():
            on_device = (
                [] if self.device.type == "cpu" else [torch.get_device_module(self.device).get_rng_state(self.device)]
            )
            return [torch.get_rng_state(), *on_device, *(each.get_state() for each in self._generators)]

    def _set_random_state(self, state: list[torch.Tensor] | None) -> None:
        if state:
            torch.set_rng_state(state[0])
            if self.device.type != "cpu":
                torch.get_device_module(self.device).set_rng_state(state[1], self.device)
            for generator, each in zip(reversed(self._generators), reversed(state), strict=False):
                generator.set_state(each)


class _Slot:
    def __init__(self, index: int) -> None:
        self.index = index


class _OnlyOwnTensors(compat.TorchDispatchMode):
    """Python code may reach tensors that are none of its arguments, and must not write to those."""

    def __init__(self, own: list[torch.Tensor]) -> None:
        super().__init__()
        self._own = {each.untyped_storage()._cdata: each.untyped_storage() for each in own}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = written_by(func, (args, kwargs or {}))
        if any(each.untyped_storage()._cdata not in self._own for each in written):
            raise SideEffectError("it writes to a tensor that is none of its arguments")
        output = func(*args, **kwargs or {})
        if not func.is_view and not written:
            self._own |= {each.untyped_storage()._cdata: each.untyped_storage() for each in tensors_in(output)}
        return output


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    dtype, flat = getattr(torch, array.dtype.name), np.array(array, order="C").reshape(-1)
    values = torch.from_numpy(flat.view(np.uint8)).view(dtype) if flat.size else torch.empty(0, dtype=dtype)
    return values.reshape(array.shape).to(device)
