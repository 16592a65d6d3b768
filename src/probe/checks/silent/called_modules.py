"""Which modules have taken part in a step's training."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator

from probe.analysis.state.rank_step import RankStep

MAX_RECORDS = 100_000


def called_modules(step: RankStep) -> set[str]:
    """Those that gave an output with any element. A model's evaluation does not count beside its training."""
    passes = step.summary.passes
    if not passes.calls:
        return set()
    starts = [call.seq for call in passes.calls]
    trained_models = {call.name for call in passes.calls if call.seq in passes.trained}
    counts = [call.seq in passes.trained or call.name not in trained_models for call in passes.calls]
    outputs = (record for record in step.having("role", "output", newest_first=True) if record.kind == "module")
    called = set()
    for record in itertools.islice(outputs, MAX_RECORDS):
        index = bisect.bisect_right(starts, record.seq) - 1
        if index >= 0 and counts[index] and record.phase == "forward" and record.numel:
            called.add(record.name)
    return called


def in_idle_modules(idle: Collection[str], trainable: Iterable[str], called: set[str]) -> set[str]:
    """The idle parameters that lie in a module which was called, and whose trainable parameters are all idle.

    A parameter beside others that learn may just be one that this job has no use for, such as a mask token.
    """
    busy = {module for name in trainable if name not in idle for module in _modules_around(name)}
    return {name for name in idle if any(module in called and module not in busy for module in _modules_around(name))}


def _modules_around(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name
