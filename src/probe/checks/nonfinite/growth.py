"""Tells whether a parameter of the module that overflowed has grown since the run began."""

from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record

MIN_FACTOR = 3.0
# Weights that start small grow by such factors in any healthy run.
MIN_MAGNITUDE = 1.0
MAX_PARAMETERS = 200_000


class ParameterGrowth:
    """Knows a parameter by its name, and as the first rank that showed it had it."""

    def __init__(self) -> None:
        # The step at which each was first seen, and its largest magnitude then.
        self._first: dict[str, tuple[int, float]] = {}

    def learn(self, step: RankStep) -> None:
        names, _, _ = step.summary.parameters
        if self._first.keys() >= set(names) or len(self._first) >= MAX_PARAMETERS:
            return
        for record in step.having("role", "initial", "parameter"):
            self._first.setdefault(record.name, (step.number, _magnitude(record)))
        for name in names:
            self._first.setdefault(name, (step.number, 0.0))

    def describe(self, module: str | None, step: RankStep | None) -> str | None:
        """Of the one that has grown most, if any has."""
        if module is None or step is None:
            return None
        grown = []
        for record in step.having("role", "parameter", "weight"):
            first_step, first = self._first.get(record.name, (0, 0.0))
            now = _magnitude(record)
            if record.name.startswith(f"{module}.") and first and now >= max(MIN_MAGNITUDE, MIN_FACTOR * first):
                grown.append((now / first, record.name, first, first_step, now))
        if not grown:
            return None
        _, name, first, first_step, now = max(grown)
        return f"{name} has grown: its largest value was {first:.3g} at step {first_step}, and is {now:.3g} now"


def _magnitude(record: Record) -> float:
    return max(abs(record.min or 0.0), abs(record.max or 0.0))
