"""Notices a generator whose state comes round again, as when the loop seeds it in every epoch."""

import weakref
from dataclasses import dataclass, field

from probe.utils.series import CycleFinder
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.observations import Observations


@dataclass
class _States:
    """Those before one model's training passes. Another model, as in a sweep, rightly starts from the same seed."""

    finder: CycleFinder = field(default_factory=lambda: CycleFinder(min_period=1))
    last: int | None = None


class ReseedingObserver:
    """It also sees what the loop draws outside the model, such as a diffusion model's noise."""

    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self._states: weakref.WeakKeyDictionary[ModuleEntry, _States] = weakref.WeakKeyDictionary()

    def on_training_pass(self, entry: ModuleEntry, step: int, state: int, has_drawn: bool) -> None:
        """`state` is a hash of the generators before the pass."""
        states = self._states.get(entry)
        if states is None:
            states = self._states[entry] = _States()
        if state == states.last and not has_drawn:
            return
        states.last = state
        had_cycle = states.finder.cycle is not None
        states.finder.add(state, step)
        if cycle := states.finder.cycle:
            self._observations.report("seeded again", entry.site.name, cycle.first_step, period=cycle.num_steps)
        elif had_cycle:
            self._observations.withdraw("seeded again", entry.site.name)
