"""The check for a call that nobody waited for, and whose peers returned without making theirs."""

from collections.abc import Iterator

from probe.analysis.alignment.matching import absent_from
from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import first_step
from probe.checks.collectives import waiting
from probe.utils import formatting


class UnmatchedCalls(Check):
    """Finds a warning of the kind `collective_mismatch`, for the first such call."""

    def finish(self) -> Iterator[Finding]:
        for match in sorted(self.world.unfinished_matches, key=first_step):
            call = waiting.earliest(match.values())
            absent = absent_from(call)
            if not all(map(self._has_returned, (*absent, *match))) or any(own.completion for own in match.values()):
                continue
            yield Finding.create(
                "collective_mismatch",
                "warning",
                f"unmatched call at step {call.step}: {formatting.ranks(absent)} never joined {call.place}",
                details=["nobody waited for it, so the job ended, but it delivered nothing"],
                advice="make the call on every rank that it names, and wait for it",
                step=call.step,
                ranks=waiting.blame_for_return(call, absent),
                where=call.place,
                source=call.source,
            )
            return

    def _has_returned(self, number: int) -> bool:
        """With all its calls on record."""
        rank = self.world.ranks.get(number)
        return rank is not None and rank.state == "returned" and not rank.has_lost_collectives
