"""The one interface of all checks, built in or the user's."""

from collections.abc import Collection, Iterable

from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.world import World


class Check:
    """A rule that looks at a job step by step, and yields findings. Override the methods that it needs.

        class RewardCollapse(probe.Check):
            def update(self, step):
                for row in step.scalars().to_pylist():
                    if row["name"] == "reward" and row["value"] < 0:
                        yield probe.Finding.create("reward", "error", "the reward is negative", step=step.number)

    A check keeps its own state on `self`. If it raises, it is not called again and the run is not `ok`. What it has
    yielded so far stands, and the other checks go on.
    """

    #: The signals that it needs, such as "weights". `update` gets only the ranks that took all of them in full.
    signals: Collection[str] = ()

    def start(self, world: World) -> None:
        """Called once, first. `world` has the ranks' latest state, and is internal."""
        self.world = world

    def update(self, step: GlobalStep) -> Iterable[Finding] | None:
        """Called for each step, in order. What it yields is final."""
        return None

    def provisional(self) -> Iterable[Finding] | None:
        """Called at any time while the job runs, for findings that later steps may change or clear.

        Each answer replaces the one before.
        """
        return None

    def finish(self) -> Iterable[Finding] | None:
        """Called once, after the last step that was recorded. Its answer replaces that of `provisional`."""
        return self.provisional()


def name_of(check: Check) -> str:
    return type(check).__name__
