"""Holds the arguments of a model's call, so that they can be made again, and keeps none of the job's objects alive."""

import copy
import dataclasses
import enum
import types
import weakref
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from probe.worker_hooks.torch.reader import TorchReader, is_dtensor, local_part, num_bytes_spanned

MAX_VALUES = 20_000
MAX_DEPTH = 12
# A larger tensor is not copied, and is of no use once the job has written to it.
MAX_COPIED_BYTES = 1 << 20

_CONSTANTS = (
    *(types.NoneType, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic, type),
    *(torch.dtype, torch.device, torch.Size, torch.distributed.ProcessGroup),
)


class CannotReplayError(Exception):
    """Its message goes into the verdict, after "it was not replayed, for"."""


class _KeptTensor:
    """A tensor's values, without its graph."""

    def __init__(self, tensor: torch.Tensor, reader: TorchReader) -> None:
        self.requires_grad = tensor.requires_grad
        self.spec = tensor._spec if is_dtensor(tensor) else None  # type: ignore[attr-defined]
        local = local_part(tensor)
        if not reader.is_plain(local):
            raise CannotReplayError("an input is no plain tensor")
        self.num_bytes = num_bytes_spanned(local)
        self.values = local.detach()
        if local.nbytes <= MAX_COPIED_BYTES or local.is_inference():
            with torch.inference_mode(False):
                self.values = self.values.clone()
        self.version = self.values._version

    def rebuild(self, device: torch.device | None) -> torch.Tensor:
        tensor = self.values.to(device or self.values.device, copy=True)
        if self.spec is not None:
            from torch.distributed.tensor import DTensor

            spec = self.spec
            tensor = DTensor.from_local(tensor, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
        return tensor.requires_grad_(self.requires_grad)


class _KeptObject:
    """Of any other type. It may have changed since the call, and the replay may change it, so that gets a copy."""

    def __init__(self, value: Any) -> None:
        self.name = type(value).__name__
        try:
            self.get: Callable[[], Any] = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def rebuild(self) -> Any:
        value = self.get()
        if value is None:
            raise CannotReplayError(f"an argument of type {self.name} is gone")
        if callable(value):
            return value
        try:
            return copy.deepcopy(value)
        except (TypeError, RuntimeError, copy.Error):
            raise CannotReplayError(f"an argument of type {self.name} can't be copied") from None


class KeptArguments:
    """Build it under `compat.unobserved`. Raises CannotReplayError."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], reader: TorchReader) -> None:
        self._reader = reader
        self.tensors: list[_KeptTensor] = []
        # Some argument is of a type whose state at the call is unknown.
        self.has_objects = False
        self._by_id: dict[int, _KeptTensor] = {}
        self._tree = _Mapper(self._keep).map((args, kwargs))
        self._by_id.clear()

    @property
    def batch_size(self) -> int | None:
        return next((len(kept.values) for kept in self.tensors if kept.values.dim()), None)

    @property
    def is_intact(self) -> bool:
        return all(kept.values._version == kept.version for kept in self.tensors)

    def values(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """To be read, and not to be run on."""
        return _Mapper(lambda leaf: leaf.values if isinstance(leaf, _KeptTensor) else leaf).map(self._tree)

    def rebuild(self, device: torch.device | None) -> tuple[tuple[Any, ...], dict[str, Any], list[torch.Tensor]]:
        """New args and kwargs, and the tensors among them. A tensor that was passed twice is again."""
        if not self.is_intact:
            raise CannotReplayError("an input has been overwritten")
        tensors = {id(kept): kept.rebuild(device) for kept in self.tensors}
        # A model may write to an input, which a leaf does not allow.
        passed = {key: tensor.clone() if tensor.requires_grad else tensor for key, tensor in tensors.items()}

        def rebuild_leaf(leaf: Any) -> Any:
            if isinstance(leaf, _KeptTensor):
                return passed[id(leaf)]
            if isinstance(leaf, _KeptObject):
                return leaf.rebuild()
            return leaf.copy()

        args, kwargs = _Mapper(rebuild_leaf).map(self._tree)
        return args, kwargs, [*tensors.values(), *passed.values()]

    def _keep(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._by_id:
                self._by_id[id(value)] = _KeptTensor(value, self._reader)
                self.tensors.append(self._by_id[id(value)])
            return self._by_id[id(value)]
        if type(value) is np.ndarray and value.nbytes <= MAX_COPIED_BYTES:
            return value.copy()
        self.has_objects = True
        return _KeptObject(value)


class _Mapper:
    """Makes a nest of containers again, with `convert` applied to all that is no container and no constant."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        self._num_values = 0

    def map(self, value: Any, depth: int = 0) -> Any:
        self._num_values += 1
        if self._num_values > MAX_VALUES or depth > MAX_DEPTH:
            raise CannotReplayError("the model has too many arguments")
        kind: Any = type(value)
        if issubclass(kind, _CONSTANTS):
            return value
        if kind is tuple or kind is list:
            return kind([self.map(item, depth + 1) for item in value])
        if kind is dict:
            return {key: self.map(item, depth + 1) for key, item in value.items()}
        if issubclass(kind, tuple) and hasattr(kind, "_make"):
            return tuple.__new__(kind, [self.map(item, depth + 1) for item in value])
        is_record = issubclass(kind, UserDict) or (not issubclass(kind, dict) and dataclasses.is_dataclass(value))
        if is_record and hasattr(value, "__dict__") and kind.__new__ is object.__new__ and not hasattr(kind, "__del__"):
            # Neither `__init__` nor `__copy__` runs, since they are the job's code.
            record = object.__new__(kind)
            vars(record).update(self.map(vars(value), depth + 1))
            return record
        return self._convert(value)
