"""Shadow precision: what a custom operator's tensors would hold, had it not cast them to 16 bits inside.

Each operation on such a tensor runs a second time, on copies in high precision. Those are the tensors' shadows.
"""

import functools
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_map

from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.arguments import tensors_in, written_by
from probe.worker_hooks.torch.reader import PLAIN_TYPES
from probe.worker_hooks.torch.redispatch import call_operator

# Up to this many low-precision sums and casts in a row are intended. More are an accumulator.
MAX_INTENDED_ROUNDINGS = 12
# A result that shrinks to this share of itself is a rounding error that the operator keeps on purpose.
_RESIDUE = 1e-6
_ACCUMULATING = ("add", "sub", "sum", "lerp", "copy", "::to")
_LOW_PRECISION = (torch.float16, torch.bfloat16)
_FLOATS = (*_LOW_PRECISION, torch.float32, torch.float64)


@dataclass
class _Shadow:
    """A whole storage's values when it was last written, and what they would have been in high precision."""

    dtype: torch.dtype
    actual: torch.Tensor
    precise: torch.Tensor
    num_roundings: int = 0


class ShadowPrecision(compat.TorchDispatchMode):
    """A dispatch mode that keeps a shadow of tensor tensor that has been through low precision.

    The code still gets the dtypes that it asks for, since it may give their addresses to a kernel of its own.
    `operator` is the custom operator to look inside of.
    """

    supports_higher_order_operators = True

    def __init__(self, precision: torch.dtype, operator: Any = None) -> None:
        super().__init__()
        self._precision = precision
        self._operator = operator
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, _Shadow] = WeakKeyDictionary()
        self._roundoff = 0.0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @compat.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = (args, kwargs)
        if self._operator in (func, getattr(func, "overloadpacket", func)):
            with self:
                return compat.call_kernel(func, tensors_in(arguments), args, kwargs)
        run = functools.partial(call_operator, func, args, kwargs)
        if not _is_repeatable(func):
            return run()
        inputs = _floats_in(arguments)
        has_subclasses = bool(set(types) - set(PLAIN_TYPES))
        if not inputs or has_subclasses:
            return run()

        num_roundings = max(map(self._num_roundings, inputs))
        written = written_by(func, arguments)
        needs_shadow = num_roundings > 0 or _has_low_precision(inputs)
        precise_results = []
        if written and needs_shadow:  # before its inputs are overwritten
            precise_results = self._run_on_shadows(func, arguments)
        output = run()
        results = written or tensors_in(output)
        # A view shares its base's shadow.
        is_new = not written and not _storages(_floats_in(results)) & _storages(inputs)
        if is_new and (needs_shadow or _has_low_precision(results)):
            precise_results = self._run_on_shadows(func, arguments)

        counts_as_rounding = not num_roundings or any(word in func.name() for word in _ACCUMULATING)
        for result, precise in zip(results, precise_results, strict=False):
            if _is_plain_float(result) and result.shape == precise.shape:
                is_rounded = counts_as_rounding and result.dtype in _LOW_PRECISION
                self._update_shadow(result, precise, max(1, num_roundings + int(is_rounded)))
        return output

    def result(self, tensor: torch.Tensor) -> torch.Tensor:
        """The high-precision values of a result, or the tensor itself if it has none or is a rounding residue."""
        if not self._num_roundings(tensor):
            return tensor
        with compat.unobserved():
            precise = self._in_high_precision(tensor)
            norm = tensor.to(self._precision).norm()
            if norm.isfinite() and precise.norm() < _RESIDUE * norm:
                return tensor
            return precise

    def intended_roundoff(self, results: list[torch.Tensor]) -> float:
        """The roundoff of the low precision behind these results. It is 0 if there was none, or an accumulator."""
        num_roundings = max(map(self._num_roundings, results), default=0)
        if 0 < num_roundings <= MAX_INTENDED_ROUNDINGS:
            return self._roundoff
        return 0.0

    def _run_on_shadows(self, func: Any, arguments: Any) -> list[torch.Tensor]:
        with compat.unobserved():
            try:
                args, kwargs = tree_map(self._in_high_precision, arguments)
                output = func(*args, **kwargs)
            except (RuntimeError, TypeError):  # without a high-precision kernel, the results stand for themselves
                return []
        return written_by(func, (args, kwargs)) or tensors_in(output)

    def _num_roundings(self, tensor: torch.Tensor) -> int:
        shadow = self._shadow(tensor)
        return shadow.num_roundings if shadow else 0

    def _shadow(self, tensor: torch.Tensor) -> _Shadow | None:
        if not _is_plain_float(tensor):
            return None
        shadow = self._shadows.get(tensor.untyped_storage())
        # The storage may since have been resized, or viewed as another dtype.
        if shadow is None or shadow.dtype != tensor.dtype or len(shadow.actual) != _storage_length(tensor):
            return None
        return shadow

    def _in_high_precision(self, leaf: Any) -> Any:
        """An argument for the second run. A tensor is always copied."""
        if isinstance(leaf, torch.dtype) and leaf in _FLOATS:
            return self._precision
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not _is_plain_float(leaf):
            return leaf.clone()
        current = leaf.to(self._precision, copy=True)
        shadow = self._shadow(leaf)
        if shadow is None:
            return current
        # Where a kernel has written behind the dispatcher's back, its value is the best that is known.
        actual = _view_like(shadow.actual, leaf)
        is_unchanged = (actual == current) | (actual.isnan() & current.isnan())
        return torch.where(is_unchanged, _view_like(shadow.precise, leaf), current)

    def _update_shadow(self, tensor: torch.Tensor, precise: torch.Tensor, num_roundings: int) -> None:
        with compat.unobserved():
            shadow = self._shadow(tensor)
            if shadow is None:
                actual = tensor.as_strided([_storage_length(tensor)], [1], 0).to(self._precision, copy=True)
                shadow = _Shadow(tensor.dtype, actual, actual.clone())
                self._shadows[tensor.untyped_storage()] = shadow
            _view_like(shadow.precise, tensor).copy_(precise)
            _view_like(shadow.actual, tensor).copy_(tensor)
        shadow.num_roundings = max(shadow.num_roundings, num_roundings)
        if tensor.dtype in _LOW_PRECISION:
            self._roundoff = max(self._roundoff, torch.finfo(tensor.dtype).eps / 2)


def _is_repeatable(func: Any) -> bool:
    """Whether running an operator a second time, on copies, gives the same values and has no other effect."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten" or "empty" in func.name():
        return False
    return not {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(func.tags)


def _is_plain_float(tensor: torch.Tensor) -> bool:
    if type(tensor) not in PLAIN_TYPES or tensor.dtype not in _FLOATS:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not compat.is_functorch_wrapper(tensor)


def _has_low_precision(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.dtype in _LOW_PRECISION for tensor in tensors)


def _floats_in(value: Any) -> list[torch.Tensor]:
    return list(filter(_is_plain_float, tensors_in(value)))


def _storage_length(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _storages(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors}


def _view_like(buffer: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The view of a shadow's flat buffer that corresponds to `tensor`."""
    return buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
