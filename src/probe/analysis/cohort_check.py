"""What a built-in check can do about the cohorts and reduced steps of a large world."""

from collections.abc import Mapping

from probe.analysis.check import Check
from probe.analysis.state.reduced_step import ReducedStep


class CohortCheck(Check):
    """A check that keeps state for representatives only, or that compares all ranks in a healthy step."""

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        """Called before the step in which these ranks become representatives. Each takes on its source's state."""

    def needs_all_ranks(self, step: ReducedStep) -> bool:
        """Whether it can't judge this step from the representatives."""
        return False
