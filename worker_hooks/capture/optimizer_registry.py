"""Knows the optimizers of a process, and tells the step clock which ones to wait for. It keeps none of them alive."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from probe.worker_hooks.capture.step_clock import StepClock

Optimizer: TypeAlias = Any
# An optimizer may have an `__eq__` of its own, and no hash.
_ById: TypeAlias = weakref.WeakValueDictionary[int, Optimizer]


class OptimizerRegistry:
    """Iterating gives all that a search has found, whether or not their models run."""

    def __init__(self, clock: StepClock, trained_by: Callable[[Optimizer], Iterable[Any]]) -> None:
        self._clock = clock
        self._trained_by = trained_by
        self._found: _ById = weakref.WeakValueDictionary()
        # Those that the clock has been told of, the rest of those found, and those that have made an update.
        self._watched: _ById = weakref.WeakValueDictionary()
        self._unwatched: _ById = weakref.WeakValueDictionary()
        self._stepped: _ById = weakref.WeakValueDictionary()
        # The ids of the expected ones that have made no update yet, by the id of one of their parameters.
        self._unstepped: dict[int, list[int]] = defaultdict(list)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(list(self._found.values()))

    def __len__(self) -> int:
        return len(self._found)

    @property
    def has_unexpected(self) -> bool:
        return bool(self._unwatched)

    def add(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            self._found[id(optimizer)] = optimizer
            if id(optimizer) not in self._watched:
                self._unwatched[id(optimizer)] = optimizer

    def expect_those_of(self, parameter_ids: set[int]) -> None:
        """Only those of the models that run: a notebook still holds the optimizers of earlier attempts."""
        for optimizer in list(self._unwatched.values()):
            own_ids = self.parameter_ids(optimizer)
            if not own_ids.isdisjoint(parameter_ids):
                self._watch(optimizer)
                self._unstepped[min(own_ids)].append(id(optimizer))
                self._clock.expect(id(optimizer))

    def expect(self, optimizer: Optimizer) -> None:
        """One that is known to train a model that runs."""
        self._found[id(optimizer)] = optimizer
        self._watch(optimizer)
        self._clock.expect(id(optimizer))

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self._stepped

    def note_first_update(self, optimizer: Optimizer) -> None:
        self._stepped[id(optimizer)] = optimizer
        self._watch(optimizer)

    def forget_replaced_by(self, optimizer: Optimizer) -> None:
        """Another optimizer of the same parameters that has not stepped yet has probably been replaced by this one."""
        own_ids = self.parameter_ids(optimizer)
        for parameter_id in own_ids:
            for other_id in self._unstepped.pop(parameter_id, ()):
                other = self._watched.get(other_id)
                if other is None or self.has_stepped(other):
                    continue
                if self.parameter_ids(other) <= own_ids:
                    self._clock.forget(other_id)
                else:
                    self._unstepped[parameter_id].append(other_id)

    def parameter_ids(self, optimizer: Optimizer) -> set[int]:
        return set(map(id, self._trained_by(optimizer)))

    def _watch(self, optimizer: Optimizer) -> None:
        """Have the step clock forget the optimizer once it is garbage collected."""
        if id(optimizer) not in self._watched:
            self._watched[id(optimizer)] = optimizer
            self._unwatched.pop(id(optimizer), None)
            finalizer = weakref.finalize(optimizer, _forget, weakref.ref(self._clock), id(optimizer))
            finalizer.atexit = False


def _forget(clock_reference: "weakref.ref[StepClock]", optimizer_id: int) -> None:
    clock = clock_reference()
    if clock is not None:
        clock.forget(optimizer_id)
