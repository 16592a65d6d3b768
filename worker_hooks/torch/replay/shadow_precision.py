"""What a custom operator's tensors would hold, had it not narrowed them to 16 bits inside."""

import functools
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_map

from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.arguments import tensors_in, written_by
from probe.worker_hooks.torch.reader import PLAIN_TYPES

# So many narrow sums and casts in a row are meant. More are an accumulator.
MAX_MEANT_ROUNDINGS = 12
# A result that shrinks to this share of itself is a rounding error that the operator keeps on purpose.
_RESIDUE = 1e-6
_ACCUMULATING = ("add", "sub", "sum", "lerp", "copy", "::to")
_NARROW = (torch.float16, torch.bfloat16)
_FLOATS = (*_NARROW, torch.float32, torch.float64)


@dataclass
class _Shadow:
    """Of a whole storage: its values when last written, and what they would have been."""

    dtype: torch.dtype
    seen: torch.Tensor
    wide: torch.Tensor
    num_roundings: int = 0


class ShadowPrecision(compat.TorchDispatchMode):
    """The code runs on the dtypes that it asks for, since it may give their addresses to a kernel of its own."""

    supports_higher_order_operators = True

    def __init__(self, wide: torch.dtype, operator: Any = None) -> None:
        super().__init__()
        self._wide, self._operator = wide, operator
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, _Shadow] = WeakKeyDictionary()
        self._roundoff = 0.0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @compat.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs = args, kwargs or {}
        if self._operator in (func, getattr(func, "overloadpacket", func)):
            with self:
                return compat.call_kernel(func, tensors_in(arguments), args, kwargs)
        run = functools.partial(compat.call_operator, func, args, kwargs)
        if not _is_repeatable(func) or not (inputs := _floats_in(arguments)) or set(types) - set(PLAIN_TYPES):
            return run()
        num_roundings, written = max(map(self._num_roundings, inputs)), written_by(func, arguments)
        is_shadowed = num_roundings or any(each.dtype in _NARROW for each in inputs)
        wide = self._run_widely(func, arguments) if written and is_shadowed else []
        output = run()
        results = written or tensors_in(output)
        # A view shares its base's shadow.
        is_new = not written and not _storages(_floats_in(results)) & _storages(inputs)
        if is_new and (is_shadowed or any(each.dtype in _NARROW for each in results)):
            wide = self._run_widely(func, arguments)
        does_count = not num_roundings or any(word in func.name() for word in _ACCUMULATING)
        for own, right in zip(results, wide, strict=False):
            if _is_plain_float(own) and own.shape == right.shape:
                self._keep(own, right, max(1, num_roundings + (does_count and own.dtype in _NARROW)))
        return output

    def _run_widely(self, func: Any, arguments: Any) -> list[torch.Tensor]:
        with compat.unobserved():
            try:
                args, kwargs = arguments = tree_map(self._widened, arguments)
                output = func(*args, **kwargs)
            except (RuntimeError, TypeError):  # without a wide kernel, the results stand for themselves
                return []
        return written_by(func, arguments) or tensors_in(output)

    def result(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._num_roundings(tensor):
            return tensor
        with compat.unobserved():
            wide, size = self._widened(tensor), tensor.to(self._wide).norm()
            return tensor if size.isfinite() and wide.norm() < _RESIDUE * size else wide

    def meant_roundoff(self, results: list[torch.Tensor]) -> float:
        is_meant = 0 < max(map(self._num_roundings, results), default=0) <= MAX_MEANT_ROUNDINGS
        return self._roundoff if is_meant else 0.0

    def _num_roundings(self, tensor: torch.Tensor) -> int:
        shadow = self._shadow(tensor)
        return shadow.num_roundings if shadow else 0

    def _shadow(self, tensor: torch.Tensor) -> _Shadow | None:
        if not _is_plain_float(tensor) or (shadow := self._shadows.get(tensor.untyped_storage())) is None:
            return None
        is_same = shadow.dtype == tensor.dtype and len(shadow.seen) == _storage_length(tensor)
        return shadow if is_same else None

    def _widened(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype):
            return self._wide if leaf in _FLOATS else leaf
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not _is_plain_float(leaf):
            return leaf.clone()
        own = leaf.to(self._wide, copy=True)
        if (shadow := self._shadow(leaf)) is None:
            return own
        # Where a kernel has written behind the dispatcher's back, its value is the best that is known.
        seen = _part(shadow.seen, leaf)
        return torch.where((seen == own) | (seen.isnan() & own.isnan()), _part(shadow.wide, leaf), own)

    def _keep(self, tensor: torch.Tensor, wide: torch.Tensor, num_roundings: int) -> None:
        with compat.unobserved():
            if (shadow := self._shadow(tensor)) is None:
                seen = tensor.as_strided([_storage_length(tensor)], [1], 0).to(self._wide, copy=True)
                shadow = self._shadows[tensor.untyped_storage()] = _Shadow(tensor.dtype, seen, seen.clone())
            _part(shadow.wide, tensor).copy_(wide)
            _part(shadow.seen, tensor).copy_(tensor)
        shadow.num_roundings = max(shadow.num_roundings, num_roundings)
        if tensor.dtype in _NARROW:
            self._roundoff = max(self._roundoff, torch.finfo(tensor.dtype).eps / 2)


def _is_repeatable(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten" or "empty" in func.name():
        return False
    return not {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(func.tags)


def _is_plain_float(tensor: torch.Tensor) -> bool:
    if type(tensor) not in PLAIN_TYPES or tensor.dtype not in _FLOATS:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not compat.is_functorch_wrapper(tensor)


def _floats_in(value: Any) -> list[torch.Tensor]:
    return list(filter(_is_plain_float, tensors_in(value)))


def _storage_length(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _storages(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tensors}


def _part(whole: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
