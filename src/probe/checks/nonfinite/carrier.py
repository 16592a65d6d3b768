"""Finds the collective that carried a non-finite value to the other ranks."""

from collections.abc import Iterator

from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import RankStep
from probe.checks.nonfinite import unread_collectives
from probe.checks.nonfinite.origin import Origin
from probe.storage.schema import REDUCING_OPS


def find(origin: Origin, rank: Rank, reached: list[RankStep]) -> CollectiveCall | None:
    """The first that had the value. If the losses of the `reached` ranks stayed finite, not one that only logs."""
    calls = sorted({*_with_value(origin, rank), *unread_collectives.reductions_after(origin, rank)}, key=_seq)
    calls = [call for call in calls if len(call.group.members) != 1]
    if all(map(_has_finite_loss, _one_per_pattern(reached))):
        calls = [call for call in calls if _may_reach_gradients(call, rank)] or calls
    return calls[0] if calls else None


def _one_per_pattern(steps: list[RankStep]) -> list[RankStep]:
    by_pattern = {(step.summary.nonfinite_digest or step, step.summary.loss_seq is None): step for step in steps[::-1]}
    return list(by_pattern.values())


def _has_finite_loss(step: RankStep) -> bool:
    return step.summary.loss_seq is not None and not step.nonfinite_as("loss")


def _seq(call: CollectiveCall) -> int:
    return call.seq


def _with_value(origin: Origin, rank: Rank) -> Iterator[CollectiveCall]:
    first = origin.record
    for step in rank.steps():
        for record in step.nonfinite:
            # A weight is read at the update, when it has already spoilt that step's gradients.
            is_after = record.step >= first.step if origin.kind == "stored" else record.seq >= first.seq
            is_carried = record.kind == "collective" and not record.is_only_negative_infinity
            if is_after and is_carried and (call := step.collectives.get(record.call) or rank.collective(record.call)):
                yield call


def _may_reach_gradients(call: CollectiveCall, rank: Rank) -> bool:
    """Past a finite loss. Of the loop's own calls, only a reduction of more than a number after the backward pass."""
    if call.row["phase"] not in ("user", "forward") or call.is_p2p:
        return True
    step = rank.step(call.step)
    is_after_backward = step is not None and step.backward_seq is not None and call.seq > step.backward_seq
    return is_after_backward and call.op in REDUCING_OPS and sum(call.row["input_numels"] or ()) > 1
