"""Carries out an operator that a dispatch mode has caught, as it would have run without one.

Inside a mode, torch excludes every dispatch key above the mode's. The operators that a kernel calls in turn then miss
what those keys do: they ignore a lazy conjugation, bump no version counter, and run outside autocast.
"""

import functools
import operator as operators
import sys
import traceback
from typing import Any

import torch
from torch.utils import _python_dispatch

from probe.worker_hooks.own_code import calls_the_job

_Key: Any = torch._C.DispatchKey
_KeySet = torch._C.DispatchKeySet
_with_keys = torch._C._ForceDispatchKeyGuard
_included_keys = torch._C._dispatch_tls_local_include_set
_excluded_keys = torch._C._dispatch_tls_local_exclude_set
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def _key_set(*keys: Any) -> Any:
    return functools.reduce(operators.or_, map(_KeySet, keys))


_LAZY_VALUES = _key_set(_Key.Conjugate, _Key.Negative, _Key.ZeroTensor)
_TRACER = _KeySet(torch._C._dispatch_key_parse("Tracer"))
_VERSIONS = _KeySet(_Key.ADInplaceOrView)
# A custom kernel may use `torch.func`, or a tensor subclass.
_TRANSFORMS = _key_set(
    _Key.FuncTorchDynamicLayerFrontMode,
    _Key.FuncTorchDynamicLayerBackMode,
    _Key.FuncTorchGradWrapper,
    _Key.FuncTorchBatched,
    _Key.FuncTorchVmapMode,
)
_AUTOCAST_KEYS = (_Key.AutocastCPU, _Key.AutocastCUDA, _Key.AutocastPrivateUse1)


class _Keys:
    """Which excluded keys one operator's kernel gets back."""

    def __init__(self, operator: Any) -> None:
        self.operator = operator
        self.restored = None
        # These only if the caller had them.
        self.autocast: list[Any] = []
        self.restored_in_inference = None
        if not isinstance(operator, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(operator.name()):
            return
        is_custom = operator.namespace != "aten"
        if is_custom or not (operator.is_view or torch.Tag.pointwise in operator.tags):
            self.restored = _LAZY_VALUES
        tracks_versions = operator.has_kernel_for_dispatch_key(_Key.ADInplaceOrView)
        if operator._schema.is_mutable and not tracks_versions:
            self.restored = _LAZY_VALUES | _VERSIONS
        if is_custom:
            self.restored |= _TRANSFORMS
            self.autocast = [key for key in _AUTOCAST_KEYS if not operator.has_kernel_for_dispatch_key(key)]
        self.restored_in_inference = self.restored
        if not tracks_versions:
            # A composite operator then reaches a mode whole, and picks other kernels without this key.
            self.restored_in_inference = (self.restored or _LAZY_VALUES) | _VERSIONS


# By id, since an operator's hash is a call into Python.
_keys_by_operator: dict[int, _Keys] = {}


@calls_the_job
def call_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call it from a mode's `__torch_dispatch__`."""
    keys = _keys_by_operator.get(id(operator)) or _keys_by_operator.setdefault(id(operator), _Keys(operator))
    restored = keys.restored_in_inference if torch.is_inference_mode_enabled() else keys.restored
    if _python_dispatch._is_in_non_infra_torch_dispatch_mode and _is_below_other_mode():
        restored = None
    elif keys.autocast:
        restored |= _callers_autocast(keys.autocast)
    try:
        if restored is None:
            return operator(*args, **kwargs)
        with _with_keys(_included_keys(), _excluded_keys() - restored):
            return operator(*args, **kwargs)
    except RuntimeError:
        with_tensors = _numbers_as_tensors(operator, args)
        if with_tensors is None:
            raise
    return call_operator(operator, with_tensors, kwargs)


@calls_the_job
def call_traced_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """TorchScript's tracer leaves out a few operators, such as `convolution`, and records those that they call."""
    with _with_keys(_included_keys(), _excluded_keys() - _TRACER):
        return operator(*args, **kwargs)


def _is_below_other_mode() -> bool:
    """Under a mode of the job's own, the keys are lost without probe too."""
    frames = traceback.walk_stack(sys._getframe())
    return len({frame.f_code for frame, _ in frames if frame.f_code.co_name == "__torch_dispatch__"}) > 1


def _callers_autocast(candidates: list[Any]) -> Any:
    """Of these keys, those that were on where the job called the operator."""
    try:
        with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
            excluded = _excluded_keys()
    except RuntimeError:  # the call came from another mode's handler, which has dropped the snapshot
        return _LAZY_VALUES
    return _key_set(_Key.Conjugate, *(key for key in candidates if not excluded.has(key)))


def _numbers_as_tensors(operator: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """TorchScript's constants are tensors that reach a mode as numbers, which few operators take back.

    None if that is not why the operator has failed.
    """
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return None
    other = next((value for value in args if isinstance(value, torch.Tensor)), None)
    converted = list(args)
    for index, (argument, value) in enumerate(zip(operator._schema.arguments, args, strict=False)):
        if type(value) in _NUMBERS and isinstance(argument.type, torch.TensorType):
            converted[index] = _as_tensor(value, other)
    if all(map(operators.is_, converted, args)):
        return None
    return tuple(converted)


def _as_tensor(number: Any, other: torch.Tensor | None) -> torch.Tensor:
    """One that gives the same dtype as the number, together with `other`."""
    tensor = torch.tensor(number, dtype=_NUMBERS[type(number)], device="cpu")
    if other is not None and torch.result_type(other, tensor) != torch.result_type(other, number):
        return tensor.to(torch.result_type(other, number))
    return tensor
