"""Trainable parameters that do not learn while others do: in no optimizer, with no gradient, or stuck."""

from dataclasses import dataclass
from typing import Literal

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Suspect
from probe.analysis.ingest.magnitudes import Magnitudes
from probe.analysis.state.rank_step import Step
from probe.utils import formatting

# Some optimizers take turns, and some experts are rarely chosen.
MIN_STEPS_IDLE = 20
MIN_STEPS_AT_END = 3
# Of the size that its gradient has had, with both taken relative to the whole model's.
VANISHED_BELOW = 1e-6

Cause = Literal["no optimizer", "no gradient", "zero gradient", "vanished gradient", "no change"]
_TEXTS: dict[Cause, tuple[str, str]] = {
    "no optimizer": ("is trainable and in no optimizer", "give it to the optimizer, or set requires_grad=False"),
    "no gradient": ("gets no gradient", "look for a detach, a no_grad or a branch that leaves it out of the loss"),
    "zero gradient": ("gets a gradient of zero", "look for dead activations, a zero gate or underflow behind it"),
    "vanished gradient": ("has lost nearly all of its gradient", "look for saturated activations behind it"),
    "no change": (
        "has a gradient, and its update changes no bit",
        "check its learning rate, and keep float32 master weights: a narrow dtype rounds small updates away",
    ),
}


@dataclass(slots=True)
class Progress:
    hash: int
    has_learnt: bool = False
    largest_share: float = 0.0
    num_idle: int = 0
    since: int = 0
    cause: Cause = "no optimizer"


class Learning:
    def __init__(self) -> None:
        self._progress: dict[int, dict[str, Progress]] = {}
        self._trainable: dict[int, frozenset[str]] = {}

    def check(self, steps: Round, sizes: dict[int, Magnitudes]) -> None:
        for number, step in steps.items():
            if step.trainable is not None:
                self._trainable[number] = step.trainable
            if step.ended_by == "update" and number in sizes and not step.bad_as("loss", "grad"):
                self._follow(step, sizes[number])

    def _follow(self, step: Step, sizes: Magnitudes) -> None:
        names, hashes, seqs = step.digest.parameters
        known, trainable = self._progress.setdefault(step.rank.number, {}), self._trainable.get(step.rank.number, ())
        gradients = {
            key[5:]: size for key, size in zip(sizes.keys, sizes.values.tolist(), strict=True) if key[:5] == "grad "
        }
        largest = max(gradients.values(), default=0.0)
        is_updated = (seqs[:, 3] >= 0) & (seqs[:, 1] >= 0)
        if not largest or not (hashes[is_updated, 1] != hashes[is_updated, 3]).any():
            return  # all stand still, as when the learning rate is zero
        for name, (_, before, _, after), has_update in zip(names, hashes.tolist(), is_updated.tolist(), strict=True):
            if name not in trainable or f"{name}.main_param" in gradients:
                known.pop(name, None)
                continue
            progress = known.setdefault(name, Progress(before))
            share = gradients.get(name, 0.0) / largest
            cause: Cause | None
            if not has_update:  # an optimizer may hold a flat copy of it
                cause = "no optimizer" if before == progress.hash and not progress.has_learnt else None
            elif not share:
                cause = "zero gradient" if name in gradients else "no gradient"
            elif share < VANISHED_BELOW * progress.largest_share:
                cause = "vanished gradient"
            else:
                cause = "no change" if before == after else None
            progress.hash, progress.largest_share = before, max(share, progress.largest_share)
            if cause is None:
                progress.has_learnt, progress.num_idle = True, 0
            else:
                progress.since = progress.since if progress.num_idle else step.number
                progress.num_idle, progress.cause = progress.num_idle + 1, cause

    def suspects(self, *, has_ended: bool) -> list[Suspect]:
        by_name: dict[str, dict[int, Progress]] = {}
        for number, known in self._progress.items():
            for name, progress in known.items():
                by_name.setdefault(name, {})[number] = progress

        def is_idle(each: Progress) -> bool:
            is_sure = has_ended and not each.has_learnt and each.cause in ("no optimizer", "no gradient")
            return each.num_idle >= (MIN_STEPS_AT_END if is_sure else MIN_STEPS_IDLE)

        groups: dict[tuple[Cause, bool], dict[str, dict[int, Progress]]] = {}
        for name, by_rank in by_name.items():
            if all(map(is_idle, by_rank.values())):
                first = next(iter(by_rank.values()))
                groups.setdefault((first.cause, first.has_learnt), {})[name] = by_rank
        return [_describe(*key, idle, list(by_name)) for key, idle in groups.items()]


def _describe(cause: Cause, has_learnt: bool, idle: dict[str, dict[int, Progress]], everything: list[str]) -> Suspect:
    names, module = list(idle), formatting.common_module(*idle)
    is_whole = all(name in idle for name in everything if f"{name}.".startswith(f"{module}."))
    where = module if module and is_whole else formatting.some(names)
    step = min(each.since for by_rank in idle.values() for each in by_rank.values())
    ranks = sorted({number for by_rank in idle.values() for number in by_rank})
    what, advice = _TEXTS[cause]
    message = formatting.lines(
        f"{where} {f'stopped learning at step {step}' if has_learnt else 'never learns'}, on {formatting.ranks(ranks)}",
        f"{names[0]} {what}"
        + (f", and so it is with {formatting.count(len(names) - 1, 'other')}" if names[1:] else ""),
        f"try: {advice}",
    )
    evidence = {"cause": cause, "parameters": names[:200]}
    return Suspect(
        Finding("stalled" if has_learnt else "untrained", "warning", step, ranks, where, None, message, evidence)
    )
