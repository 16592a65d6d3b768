"""Notices a loss whose labels are the very tokens that the model has embedded, with no shift between them."""

import functools
from typing import Any

import torch

from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.autograd_graph import kind_of, walk
from probe.worker_hooks.torch.observers.observer import Backward, Observer

NUM_FIRST_PASSES = 2
MAX_NODES = 20_000
MAX_TENSORS = 8


class UnshiftedLabelObserver(Observer):
    """Both are saved for the backward pass. Labels that a model is only handed, to make its loss, don't count."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._num_passes = 0

    def before_backward(self, backward: Backward) -> None:
        if self._num_passes >= NUM_FIRST_PASSES or not backward.models:
            return
        self._num_passes += 1
        nodes = walk(backward.roots, MAX_NODES)
        labels = _saved(nodes, ("NllLoss", "NllLoss2D"), "target")
        sizes = {tensor.numel() for tensor in labels}
        # One index for each sample is a class that a generator is conditioned on.
        sequences = [tensor for tensor in _saved(nodes, ("Embedding",), "indices") if tensor.shape[1:].numel() > 1]
        tokens = [self._observations.read(tensor) for tensor in sequences if tensor.numel() in sizes]
        if not tokens:
            return
        targets = [self._observations.read(tensor) for tensor in labels]
        where = f"the cross_entropy of {min(model.site.name for model in backward.models)}"
        judge = functools.partial(self._judge, where, self._clock.step, backward.stack, tokens, targets)
        self._observations.when_read([*tokens, *targets], judge)

    def _judge(self, where: str, step: int, stack: int, tokens: list[Reading], targets: list[Reading]) -> None:
        if not _hashes(tokens).isdisjoint(_hashes(targets)):
            self._observations.report("labels are inputs", where, step, source=self._source(stack))


def _saved(nodes: list[Any], kinds: tuple[str, ...], name: str) -> list[torch.Tensor]:
    tensors = [compat.saved_tensor(node, name) for node in nodes if kind_of(node) in kinds]
    return [tensor for tensor in tensors if tensor is not None and not tensor.is_nested][:MAX_TENSORS]


def _hashes(readings: list[Reading]) -> set[int]:
    """Of those that hold more than one value."""
    known = filter(None, (reading.statistics for reading in readings))
    return {statistics.hash for statistics in known if statistics.min != statistics.max}
