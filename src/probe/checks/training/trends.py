"""All the checks that `monitors` turns on. They look at every recorded step, and attention at the monitored ones."""

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Suspect
from probe.checks.training.attention_collapse import Collapses
from probe.checks.training.learning import Learning
from probe.checks.training.outliers import Outliers
from probe.checks.training.spikes import Spikes
from probe.storage.schema import DUMPED


class Trends:
    def __init__(self) -> None:
        self._spikes, self._outliers = Spikes(), Outliers()
        self._collapses, self._learning = Collapses(), Learning()

    def check(self, steps: Round) -> None:
        monitored = {number: step for number, step in steps.items() if step.rank.is_monitored}
        # A skipped step's gradients say more of the loss scale than of the model.
        trained = {number: step for number, step in monitored.items() if step.ended_by in ("update", DUMPED)}
        sizes = {number: step.digest.sizes for number, step in trained.items() if step.digest.sizes}
        for check in (self._spikes, self._outliers, self._learning):
            check.check(monitored, sizes)
        self._collapses.check(monitored)

    def suspects(self, *, has_ended: bool) -> list[Suspect]:
        return [
            *self._spikes.suspects,
            *self._outliers.suspects.values(),
            *self._collapses.suspects(),
            *self._learning.suspects(has_ended=has_ended),
        ]
