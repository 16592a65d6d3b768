"""The check for trainable parameters that do not learn while others do: in no optimizer, with no gradient, or stuck."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.ingest.magnitudes import Magnitudes
from probe.analysis.ingest.parameter_hashes import PARAMETER, UPDATED
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.checks.training import metrics
from probe.storage.events import Trainable
from probe.utils import formatting

# Some optimizers take turns, and some experts are rarely chosen.
MIN_STEPS_IDLE = 20
MIN_STEPS_AT_END = 3
# Of the size that its gradient has had, with both taken relative to the whole model's.
VANISHED_BELOW = 1e-6
MAX_PARAMETERS_LISTED = 200

Cause = Literal["no optimizer", "no gradient", "zero gradient", "vanished gradient", "no change"]
# What is seen, and what to try.
_WORDING: dict[Cause, tuple[str, str]] = {
    "no optimizer": ("is trainable and in no optimizer", "give it to the optimizer, or set requires_grad=False"),
    "no gradient": ("gets no gradient", "look for a detach, a no_grad or a branch that leaves it out of the loss"),
    "zero gradient": ("gets a gradient of zero", "look for dead activations, a zero gate or underflow behind it"),
    "vanished gradient": ("has lost nearly all of its gradient", "look for saturated activations behind it"),
    "no change": (
        "has a gradient, and its update changes no bit",
        "check its learning rate, and keep float32 master weights: low precision rounds small updates away",
    ),
}


class LearningEvidence(TypedDict):
    """Of the kinds `stalled` and `untrained`."""

    cause: Cause
    parameters: list[str]


@dataclass(slots=True)
class _Progress:
    """Of one parameter on one rank."""

    hash: int
    has_learnt: bool = False
    # Of its gradient, relative to the model's largest.
    largest_share: float = 0.0
    num_idle: int = 0
    idle_since: int = 0
    cause: Cause = "no optimizer"

    def add(self, step: int, cause: Cause | None) -> None:
        if cause is None:
            self.has_learnt = True
            self.num_idle = 0
            return
        if not self.num_idle:
            self.idle_since = step
        self.num_idle += 1
        self.cause = cause

    def is_idle(self, has_returned: bool) -> bool:
        is_certain = has_returned and not self.has_learnt and self.cause in ("no optimizer", "no gradient")
        return self.num_idle >= (MIN_STEPS_AT_END if is_certain else MIN_STEPS_IDLE)


# By parameter and rank.
_ProgressTable = dict[str, dict[int, _Progress]]


class Learning(Check):
    """Finds the kinds `stalled` and `untrained`."""

    # A parameter without a record must be one that no optimizer has, and not one that went unread.
    signals = ("weights",)

    def __init__(self) -> None:
        self._by_rank: dict[int, dict[str, _Progress]] = defaultdict(dict)

    def update(self, step: GlobalStep) -> None:
        for number, magnitudes in metrics.magnitudes_by_rank(step).items():
            own = step.by_rank[number]
            if own.ended_by == "update" and not own.nonfinite_as("loss", "grad"):
                self._follow(own, magnitudes)

    def provisional(self) -> Iterator[Finding]:
        has_returned = self.world.has_returned
        everything: _ProgressTable = defaultdict(dict)
        for number, by_name in self._by_rank.items():
            for name, progress in by_name.items():
                everything[name][number] = progress
        idle: dict[tuple[Cause, bool], _ProgressTable] = defaultdict(dict)
        for name, by_rank in everything.items():
            if all(progress.is_idle(has_returned) for progress in by_rank.values()):
                first = next(iter(by_rank.values()))
                idle[first.cause, first.has_learnt][name] = by_rank
        for (cause, has_learnt), parameters in idle.items():
            yield _describe(cause, has_learnt, parameters, list(everything))

    def _follow(self, step: RankStep, magnitudes: Magnitudes) -> None:
        names, hashes, seqs = step.summary.parameters
        by_name = self._by_rank[step.rank.number]
        trainable = step.rank.latest(Trainable) or Trainable(frozenset())
        gradients = magnitudes.applied_gradients()
        largest = max(gradients.values(), default=0.0)
        is_updated = (seqs[:, UPDATED] >= 0) & (seqs[:, PARAMETER] >= 0)
        has_changed = hashes[:, PARAMETER] != hashes[:, UPDATED]
        if not largest or not has_changed[is_updated].any():
            return  # all stand still, as when the learning rate is zero
        for row, (name, before) in enumerate(zip(names, hashes[:, PARAMETER].tolist(), strict=True)):
            if name not in trainable.names or f"{name}.main_param" in gradients:
                by_name.pop(name, None)
                continue
            progress = by_name.setdefault(name, _Progress(before))
            share = gradients.get(name, 0.0) / largest
            cause: Cause | None = None
            if not is_updated[row]:
                # An optimizer may hold a flat copy of it, and then it changes all the same.
                if before == progress.hash and not progress.has_learnt:
                    cause = "no optimizer"
            elif not share:
                cause = "zero gradient" if name in gradients else "no gradient"
            elif share < VANISHED_BELOW * progress.largest_share:
                cause = "vanished gradient"
            elif not has_changed[row]:
                cause = "no change"
            progress.hash = before
            progress.largest_share = max(share, progress.largest_share)
            progress.add(step.number, cause)


def _describe(cause: Cause, has_learnt: bool, idle: _ProgressTable, all_names: list[str]) -> Finding:
    names = list(idle)
    module = formatting.common_module(*names)
    is_whole_module = all(name in idle for name in all_names if f"{name}.".startswith(f"{module}."))
    where = module if module and is_whole_module else formatting.some(names)
    step = min(progress.idle_since for by_rank in idle.values() for progress in by_rank.values())
    ranks = sorted(set().union(*idle.values()))
    symptom, advice = _WORDING[cause]
    detail = f"{names[0]} {symptom}"
    if len(names) > 1:
        detail += f", and so it is with {formatting.count(len(names) - 1, 'other')}"
    kind, verdict = "untrained", "never learns"
    if has_learnt:
        kind, verdict = "stalled", f"stopped learning at step {step}"
    return Finding.create(
        kind,
        "warning",
        f"{where} {verdict}, on {formatting.ranks(ranks)}",
        details=[detail],
        advice=advice,
        step=step,
        ranks=ranks,
        where=where,
        evidence=LearningEvidence(cause=cause, parameters=names[:MAX_PARAMETERS_LISTED]),
    )
