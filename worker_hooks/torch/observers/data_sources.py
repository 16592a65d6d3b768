"""Journals where batches come from, which tells a fixed order that is meant from one that is not."""

import functools
import weakref
from typing import Any

import torch
from torch.utils import data

from probe.storage import events
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer

MAX_SOURCES = 16
MAX_WRAPPERS = 8
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_KEPT_TENSORS = events.DataSource("tensors that the job keeps", shuffles=False)


class DataSourceObserver(Observer):
    """Writes the event `data_source` for each kind of loader, and once if the job cycles through kept tensors."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._sources: set[events.DataSource] = set()
        # The first input that was trained on: the tensor that it is a part of, and where in that it starts.
        self._first: tuple[weakref.ref[torch.Tensor], int] | None = None
        self._last_seen_at = 0

    def install(self, patches: Patches) -> None:
        original = data.DataLoader.__iter__

        @functools.wraps(original)
        @compat.transparent
        def __iter__(loader: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._note_loader(loader)
            return original(loader)

        patches.replace(data.DataLoader, "__iter__", __iter__)

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        if not inputs or not torch.is_grad_enabled() or _KEPT_TENSORS in self._sources:
            return
        _, tensor = inputs[0]
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.layout != torch.strided:
            return
        if tensor.is_nested or compat.is_functorch_wrapper(tensor):
            return
        whole = tensor if tensor._base is None else tensor._base
        step = self._clock.step
        if self._first is None or self._first[0]() is None:
            self._first = (weakref.ref(whole), int(tensor.storage_offset()))
            self._last_seen_at = step
        elif self._first[0]() is whole and self._first[1] == tensor.storage_offset():
            # One that comes in every step is a buffer that batches are copied into.
            if step > self._last_seen_at + 1:
                self._journal(_KEPT_TENSORS)
            self._last_seen_at = step

    @compat.never_compiled
    def _note_loader(self, loader: Any) -> None:
        if not self._recorder.policy.is_on:
            return
        try:
            sampler = _innermost_sampler(loader)
            num_workers = int(vars(loader).get("num_workers", 0))
            self._journal(events.DataSource(type(sampler).__name__, _shuffles(sampler), num_workers))
        except Exception as error:
            self._recorder.diagnostics.fail("data loaders", error)

    def _journal(self, source: events.DataSource) -> None:
        if source not in self._sources and len(self._sources) < MAX_SOURCES:
            self._sources.add(source)
            self._recorder.journal.event(source)


def _innermost_sampler(loader: Any) -> Any:
    """Or an iterable dataset, which is its own."""
    dataset = vars(loader).get("dataset")
    if isinstance(dataset, data.IterableDataset):
        return dataset
    sampler = loader
    for _ in range(MAX_WRAPPERS):
        attributes = getattr(sampler, "__dict__", {})
        inner = [attributes.get(name) for name in ("batch_sampler", "sampler")]
        inner = [candidate for candidate in inner if candidate is not None]
        if not inner or _shuffles(sampler) is not None:
            break
        sampler = inner[0]
    return sampler


def _shuffles(sampler: Any) -> bool | None:
    """None if that is not known."""
    if isinstance(sampler, _SHUFFLING):
        return True
    if isinstance(sampler, data.SequentialSampler):
        return False
    flag = getattr(sampler, "__dict__", {}).get("shuffle")
    return flag if isinstance(flag, bool) else None
