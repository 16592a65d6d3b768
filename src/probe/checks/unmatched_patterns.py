"""The check for a pattern in the options that matches no name, as after a typo."""

from collections.abc import Iterator

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.rank import Rank
from probe.storage import events
from probe.utils.ranges import Ranges


class UnmatchedPatterns(Check):
    """Finds the kind `unmatched_pattern`. A pattern may fit only one pipeline stage, so it must fit no rank."""

    def provisional(self) -> Iterator[Finding]:
        ranks = self.world.ranks
        by_rank = [_unmatched(rank) for rank in ranks.values() if _has_reported(rank)]
        if not by_rank:
            return
        for option, pattern in sorted(set.intersection(*by_rank)):
            headline = f"the pattern {pattern!r} in {option} matched nothing."
            if modules := next((rank.modules for rank in ranks.values() if rank.modules), None):
                headline += f" Names look like {list(modules)[-1]!r}."
            yield Finding.create("unmatched_pattern", "warning", headline, ranks=sorted(ranks), where=option)


def _has_reported(rank: Rank) -> bool:
    """A rank lists its unmatched patterns when it ends, if it has read any values."""
    return rank.state not in ("running", "died") and rank.number in Ranges.parse(rank.config.get("ranks"))


def _unmatched(rank: Rank) -> set[tuple[str, str]]:
    """Each with its option."""
    found: set[tuple[str, str]] = set()
    for _, event in rank.notices:
        if isinstance(event, events.UnmatchedPatterns):
            for option, patterns in event.patterns.items():
                found.update((option, pattern) for pattern in patterns)
    return found
