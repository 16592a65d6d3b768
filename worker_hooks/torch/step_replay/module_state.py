"""Gives a model copies of its buffers for the time of a replay, and then puts all of its attributes back."""

import contextlib
import operator
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from probe.worker_hooks.torch.reader import PLAIN_TYPES

# The replay's mode undoes writes to larger ones.
MAX_COPIED_NUMEL = 1 << 22
_SCALARS = (bool, int, float, str)
# In training they are written, and change no result.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class ModuleState:
    """Covers the attributes of each module, and the lists, dicts, sets and deques among them."""

    def __init__(self, model: nn.Module) -> None:
        # By name, the tensors that stand in for the model's own.
        self.copies: list[tuple[str, torch.Tensor]] = []
        # The replay has changed something that the next pass would see, so the first run has too.
        self.has_changed = False
        self._model = model
        self._saved: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        try:
            copies: dict[int, torch.Tensor] = {}
            for module in self._model.modules():
                self._save(module)
                for tensors in (vars(module), vars(module).get("_buffers")):
                    if isinstance(tensors, dict):
                        self._replace_tensors(tensors, copies)
            yield
        finally:
            self.has_changed |= any(copy._version for name, copy in self.copies if name not in _STATISTICS)
            for container, contents in self._saved:
                self._restore(container, contents)

    def _save(self, module: nn.Module) -> None:
        attributes = vars(module)
        for container in (attributes, *attributes.values()):
            if isinstance(container, dict):
                self._saved.append((container, dict(container)))
            elif isinstance(container, list | set | deque):
                self._saved.append((container, list(container)))

    def _replace_tensors(self, tensors: dict[str, Any], copies: dict[int, torch.Tensor]) -> None:
        for name, tensor in list(tensors.items()):
            if type(tensor) not in PLAIN_TYPES or tensor.requires_grad or tensor.numel() > MAX_COPIED_NUMEL:
                continue
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.clone()
                self.copies.append((name, copies[id(tensor)]))
            tensors[name] = copies[id(tensor)]

    def _restore(self, container: Any, contents: Any) -> None:
        """It touches only what has changed, since another thread may be using the model."""
        if isinstance(container, dict):
            self._restore_dict(container, contents)
            return
        if len(container) == len(contents) and all(map(operator.is_, container, contents)):
            return
        self.has_changed = True
        container.clear()
        if isinstance(container, set):
            container.update(contents)
        else:
            container.extend(contents)

    def _restore_dict(self, container: dict[Any, Any], contents: dict[Any, Any]) -> None:
        for key in container.keys() - contents.keys():
            del container[key]
        has_lost_keys = len(container) < len(contents)
        for key, value in contents.items():
            present = container.get(key, self)
            if present is not value:
                self.has_changed |= type(value) in _SCALARS and type(present) in _SCALARS and present != value
                container[key] = value
        if has_lost_keys:
            # Hooks run in the order of their keys.
            for key in contents:
                container[key] = container.pop(key)
