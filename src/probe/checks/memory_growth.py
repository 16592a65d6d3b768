"""Says how a rank's memory grew before it ran out, or before the rank was killed."""

import itertools
from collections import Counter
from typing import NamedTuple

from probe.analysis.state.memory_history import MemoryHistory, Sample
from probe.analysis.state.rank import Rank
from probe.utils import formatting

# Growth is a leak if it came in this many steps.
MIN_STEPS_OF_LEAK = 3
LEAK_ADVICE = "look for what is kept from step to step: tensors in a list or a cache, or a loss that is not detached"


class Growth(NamedTuple):
    """In words, with what to try, and the line that was running if it came at once."""

    lines: list[str]
    advice: str | None = None
    source: str | None = None


def exhausted_place(error: str | None) -> str | None:
    """Which memory an exception's `Type: text` complains of."""
    text = (error or "").lower()
    if text.startswith("memoryerror") or "defaultcpuallocator" in text or "low on memory" in text:
        return "host"
    return "device" if "outofmemoryerror" in text or "out of memory" in text else None


def describe(rank: Rank, place: str) -> Growth:
    history = rank.memory.get(place)
    if history is None or history.warm is None:
        return Growth([])
    earlier = [sample for sample in history.recent if sample.step < rank.last_step]
    latest = [sample for sample in history.recent if sample.step >= rank.last_step]
    leak = _leak_line(history.warm, earlier, place)
    burst = [*earlier[-1:], *latest]
    lines = [leak] if leak else []
    advice = LEAK_ADVICE if leak else None
    source = None
    if len(burst) > 1 and _rise(burst[0], burst[-1]) > (_rise(history.warm, earlier[-1]) if leak else 0):
        source = _main_source(burst)
        running = f", mostly while it ran {formatting.line(source)}" if source else ""
        lines.append(f"in this step its {place} memory rose from {_size(burst[0])} to {_size(burst[-1])}{running}")
        advice = "hold less at once there: work piece by piece, or with a smaller batch"
    if not lines:
        lines.append(f"its {place} memory had not grown from step to step, and stood at {_size(history.recent[-1])}")
    return Growth([*lines, _room_line(history, place)], advice, source)


def _leak_line(warm: Sample, earlier: list[Sample], place: str) -> str | None:
    steps = {after.step for before, after in itertools.pairwise(earlier) if _rise(before, after) > 0}
    if sum(step > warm.step for step in steps) < MIN_STEPS_OF_LEAK:
        return None
    last = earlier[-1]
    each = formatting.size(_rise(warm, last) / (last.step - warm.step))
    return (
        f"its {place} memory grew from {_size(warm)} at step {warm.step} to {_size(last)} at step {last.step}, "
        f"about {each} a step"
    )


def _room_line(history: MemoryHistory, place: str) -> str:
    last = history.recent[-1].memory
    total = formatting.size(last.total)
    if history.is_low:
        return f"only {formatting.size(last.available)} of the {place}'s {total} were left"
    return f"at the last look, over a tenth of the {place}'s {total} was free"


def _main_source(samples: list[Sample]) -> str | None:
    rises: Counter[str | None] = Counter()
    for before, after in itertools.pairwise(samples):
        rises[after.memory.source] += _rise(before, after)
    return rises.most_common(1)[0][0]


def _rise(before: Sample, after: Sample) -> int:
    return after.memory.used - before.memory.used


def _size(sample: Sample) -> str:
    return formatting.size(sample.memory.used)
