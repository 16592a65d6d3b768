"""Notices a forward pass that runs on casts of the weights that autocast has kept from before their update."""

import torch

from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers import autograd_graph
from probe.worker_hooks.torch.observers.observer import Backward, Observer, Update

# Of the updates that are made under autocast, the first ones are followed up, and then one in so many.
NUM_FIRST_UPDATES = 4
UPDATES_PER_LOOK = 256
MAX_NODES = 2000


class AutocastCacheObserver(Observer):
    """A cached cast keeps its autograd node, whose number tells that it is older than the update."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._num_updates = 0
        # The names of the parameters by their ids, and the number of the first node after their update.
        self._updated: dict[int, str] = {}
        self._first_node = 0
        self._stack = 0

    def after_update(self, update: Update) -> None:
        if update.is_skipped or not compat.is_any_autocast_enabled() or not torch.is_autocast_cache_enabled():
            return
        self._num_updates += 1
        if self._num_updates <= NUM_FIRST_UPDATES or self._num_updates % UPDATES_PER_LOOK == 0:
            self._updated = {id(parameter): site.name for site, parameter in update.parameters}
            self._first_node = compat.sequence_number()
            self._stack = update.stack

    def before_backward(self, backward: Backward) -> None:
        updated = self._updated
        if not updated:
            return
        self._updated = {}
        names = []
        for node in autograd_graph.walk(backward.roots, MAX_NODES):
            if autograd_graph.kind_of(node) == "ToCopy" and node._sequence_nr() < self._first_node:
                leaves = [getattr(earlier, "variable", None) for earlier in autograd_graph.earlier_nodes(node)]
                names += [updated[id(leaf)] for leaf in leaves if id(leaf) in updated]
        if names:
            source = self._source(self._stack)
            self._observations.report("stale cast", "autocast", self._clock.step, names=sorted(names), source=source)
