"""All the checks that `monitors` turns on. They look at every recorded step, and attention at the monitored ones."""

from probe.storage.schema import DUMPED

from ..finding import Suspect
from ..rounds import Round
from .collapse import Collapses
from .learning import Learning
from .outliers import Outliers
from .spikes import Spikes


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
