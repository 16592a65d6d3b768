"""The check that each microbatch counts alike in the gradient that is applied."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.checks.silent.warning import warning
from probe.storage.events import Accumulation
from probe.utils import formatting

# Relative to the applied gradient. bfloat16 rounds to 0.4%.
MAX_RESIDUAL = 0.02
MIN_RESIDUAL_OF_SUM = 0.08
MIN_UPDATES = 3
MAX_UPDATES = 4096
_DIVISORS = range(2, 9)


class AccumulationEvidence(TypedDict):
    """Of the kinds `microbatches_dropped` and `microbatches_rescaled`."""

    parameters: list[str]
    num_microbatches: int
    # What the sum so far is multiplied by at each microbatch.
    factor: float


class _Update(NamedTuple):
    """Of the ranks that apply one gradient."""

    first: Accumulation
    ranks: list[int]
    # A row for each backward pass, summed over the ranks.
    added: NDArray[np.float64]


class Accumulations(Check):
    """It fits the applied gradient to a sum in which each microbatch counts a fixed factor of the next one.

    Any reduction and any scaling at the end leave that factor 1. Where no factor fits, the loop does something of its
    own, such as weighing microbatches or projecting gradients, and nothing is said.
    """

    def __init__(self) -> None:
        self._updates: dict[tuple[int, tuple[float, ...]], _Update] = {}

    def update(self, step: GlobalStep) -> None:
        for number, own in step.by_rank.items():
            for event in own.events_of(Accumulation):
                self._add(number, event)

    def provisional(self) -> Iterator[Finding]:
        by_cause: dict[tuple[str, float], list[_Update]] = defaultdict(list)
        for update in self._updates.values():
            factor = _factor(update, self.world.size)
            if factor is not None:
                by_cause[update.first.model, factor].append(update)
        for (_, factor), updates in by_cause.items():
            if len({update.first.number for update in updates}) >= MIN_UPDATES:
                yield _describe(factor, updates)

    def _add(self, rank: int, event: Accumulation) -> None:
        added = np.array(event.added)
        key = (event.number, event.applied)
        known = self._updates.get(key)
        if known is None and len(self._updates) < MAX_UPDATES:
            self._updates[key] = _Update(event, [rank], added)
        elif known is not None and known.added.shape == added.shape:
            known.ranks.append(rank)
            known.added[:] += added


def _factor(update: _Update, world_size: int) -> float | None:
    """None if it is 1, or if none fits."""
    applied = np.array(update.first.applied)
    added = update.added
    if not applied.any() or not added.any(axis=1).all() or _residual(added, applied, 1) < MIN_RESIDUAL_OF_SUM:
        return None
    divisors = {*_DIVISORS, len(added), len(update.ranks), world_size} - {0, 1}
    factors = [*map(float, sorted(divisors)), *(1 / divisor for divisor in sorted(divisors))]
    # Passes from different lines may well be for something else, such as an adversarial example.
    if update.first.has_one_call_site:
        factors.insert(0, 0.0)
    elif len(added) < 3:
        return None
    best = min(factors, key=lambda factor: _residual(added, applied, factor))
    return best if _residual(added, applied, best) < MAX_RESIDUAL else None


def _residual(added: NDArray[np.float64], applied: NDArray[np.float64], factor: float) -> float:
    """What is left of the applied gradient beside its part along that sum."""
    ages = np.arange(len(added))[::-1]
    weights = factor**ages if factor <= 1 else (1 / factor) ** ages[::-1]
    total = weights @ added
    size = np.linalg.norm(total) * np.linalg.norm(applied)
    if not size:
        return 1.0
    return float(np.sqrt(max(0.0, 1 - (total @ applied / size) ** 2)))


def _describe(factor: float, updates: list[_Update]) -> Finding:
    first = min((update.first for update in updates), key=lambda event: event.first_step)
    count = len(first.added)
    names = formatting.some(first.names)
    shared = {
        "step": first.first_step,
        "ranks": {rank for update in updates for rank in update.ranks},
        "where": first.model,
        "source": first.source,
        "evidence": AccumulationEvidence(parameters=list(first.names), num_microbatches=count, factor=factor),
    }
    if not factor:
        return warning(
            "microbatches_dropped",
            f"the gradients of {first.model} are cleared between microbatches",
            seen=f"of {count} backward passes before each update, only the last reaches the gradient of {names}",
            why=f"the others are discarded, so the batch is {count} times smaller than was meant",
            fix="call zero_grad() once for each update, and not for each microbatch",
            **shared,  # type: ignore[arg-type]
        )
    change = f"divided by {1 / factor:.3g}" if factor < 1 else f"multiplied by {factor:.3g}"
    return warning(
        "microbatches_rescaled",
        f"the accumulated gradient of {first.model} is {'averaged' if factor < 1 else 'summed'} again and again",
        seen=f"in the gradient of {names}, the sum so far is {change} at each of {count} microbatches",
        why="so the microbatches of one update count at different scales",
        fix="reduce and divide each microbatch's gradient once, or only the total",
        **shared,  # type: ignore[arg-type]
    )
