"""Words what is wrong with the copies' weights. Workers with the same fault share a finding."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from typing_extensions import NotRequired, TypedDict

from probe.analysis.finding import Finding
from probe.checks.weight_sync import workers
from probe.checks.weight_sync.comparison import Comparison, Fault
from probe.checks.weight_sync.copies import Copy
from probe.checks.weight_sync.matching import Misfit
from probe.checks.weight_sync.rounds import Lapse, Round
from probe.checks.weight_sync.state import WeightState
from probe.storage.rules import Rule
from probe.storage.weights.entries import Holder
from probe.utils import formatting

MAX_FINDINGS = 16
MAX_LISTED = 200
# Fewer syncs than this, and a copy that then matches nothing may be an average of versions.
MIN_SYNCS_BEFORE_LOSS = 2


class TensorEvidence(TypedDict):
    """A tensor of the copy that does not fit."""

    name: str
    stale_by: int | None
    # The trainer's tensor whose values it has.
    holds: str | None


class SyncEvidence(TypedDict):
    """Of the kinds `stale_weights` and `wrong_weights`, where a copy is compared with its trainer."""

    cause: str
    workers: list[workers.Worker]
    model: str
    trained_model: str
    trainer_world: str | None
    # Numbers of updates. `version` is None if the copy matches none.
    version: int | None
    trainer_version: int
    names: list[str]
    tensors: list[TensorEvidence]
    world: NotRequired[str]


class _Case(NamedTuple):
    """What is wrong with one copy. `subject` is followed by the workers' names, and then by `predicate`."""

    rule: Rule
    cause: str
    subject: str
    predicate: str
    details: list[str]
    advice: str
    round: Round
    misfits: list[Misfit]


def findings(state: WeightState, copies: list[Copy]) -> list[Finding]:
    """The earliest first."""
    cases: dict[Hashable, list[tuple[_Case, Copy, list[Holder]]]] = defaultdict(list)
    fresh_rounds = _fresh_rounds_by_role(state, copies)
    for copy in copies:
        for case, ranks in _cases(state, copy, fresh_rounds[_role(state, copy)]):
            key = (case.round.trainer_step, case.cause, case.subject, case.predicate)
            cases[key].append((case, copy, [state.holders[copy.logs[rank]] for rank in ranks]))
    ordered = sorted(cases.values(), key=lambda alike: alike[0][0].round.time_ns)
    return [_finding(state, alike) for alike in ordered[:MAX_FINDINGS]]


def is_beside_trainer(copy: Copy, comparison: Comparison, state: WeightState) -> bool:
    """Whether the trainer's own processes hold it."""
    holder = state.holders[next(iter(copy.logs.values()))]
    trainers = [state.holders[log] for log in comparison.trained.logs]
    if any((trainer.host, trainer.pid) == (holder.host, holder.pid) for trainer in trainers):
        return True
    # Replicas log no version, and may have evaluated before they began to train.
    is_peer = bool(holder.group) and holder.group == trainers[0].group
    return is_peer and (holder.is_trainer or not copy.has_changed)


def _role(state: WeightState, copy: Copy) -> Hashable:
    holder = state.holders[next(iter(copy.logs.values()))]
    return re.sub(r"[-_.0-9]+$", "", holder.world or ""), holder.actor, copy.model, copy.caller


def _fresh_rounds_by_role(state: WeightState, copies: list[Copy]) -> dict[Hashable, list[int]]:
    by_role = defaultdict(list)
    for copy in copies:
        if copy.best is not None and copy.best.lag.is_always_fresh:
            by_role[_role(state, copy)].append(copy.best.lag.num_fresh_rounds)
    return by_role


def _cases(state: WeightState, copy: Copy, fresh_peers: list[int]) -> Iterator[tuple[_Case, list[int]]]:
    """Each with the ranks at fault."""
    comparison = copy.best
    if comparison is None:
        return
    is_beside = is_beside_trainer(copy, comparison, state)
    for fault in comparison.faults:
        if misfits := certain_misfits(fault, comparison, is_beside):
            yield _of_fault(copy.model, comparison, fault, misfits), fault.ranks
    for lapse in comparison.lag.lapses(is_beside_trainer=is_beside, num_fresh_peer_rounds=fresh_peers):
        yield _of_lapse(copy.model, comparison, lapse), list(copy.logs)


def certain_misfits(fault: Fault, comparison: Comparison, is_beside: bool) -> list[Misfit]:
    """A copy that no sync has reached may be another model, and a tensor that never matches may be converted."""
    num_syncs = comparison.lag.num_syncs
    if not num_syncs:
        return []
    misfits = [misfit for misfit in fault.misfits if not misfit.link.is_excused]
    if fault.flaw != "unmatched":
        return misfits
    is_damaged = any(misfit.state for misfit in misfits if misfit.link.is_confirmed)
    may_be_average = is_beside or num_syncs < MIN_SYNCS_BEFORE_LOSS
    if fault.is_of_most_tensors and may_be_average and not fault.is_over and not is_damaged:
        return []
    return [misfit for misfit in misfits if misfit.link.is_confirmed or misfit.link in fault.left_out]


def _of_fault(model: str, comparison: Comparison, fault: Fault, misfits: list[Misfit]) -> _Case:
    names = list(dict.fromkeys(f"{model}.{misfit.link.name}" for misfit in misfits))
    trained = comparison.trained.name
    first = misfits[0]
    is_one = len(names) == 1
    rule: Rule = "wrong_weights"
    details = []
    if fault.flaw == "stale":
        rule = "stale_weights"
        stale_by = max(misfit.stale_by or 0 for misfit in misfits)
        predicate = f"{'is' if is_one else 'are'} stale by {formatting.count(stale_by, 'update')}"
        details = [f"in {own.link.name}, that is the part {own.stale_part}" for own in misfits[:3] if own.stale_part]
        advice = "check that the sync sends this tensor, and that the worker knows its name"
    elif fault.flaw == "swapped":
        predicate = f"{'holds' if is_one else 'hold'} the values of another tensor"
        details = [f"{model}.{own.link.name} has those of {trained}.{own.holds}" for own in misfits[:3]]
        advice = "check how the sync pairs names with tensors, and the order in which both sides list them"
    elif fault.flaw == "reordered":
        predicate = f"{'has' if is_one else 'have'} the right values in another order"
        advice = "check the order in which shards are gathered, and any transpose or view on the way"
    else:
        predicate = f"{'matches' if is_one else 'match'} no version of {trained}"
        details = [_unmatched_line(first, fault)]
        advice = "check what writes to it besides the sync, such as a wake-up, and that the sync has ended before use"
    if fault.round.version is not None:
        details.append(f"the other tensors are those of {trained} after {_updates(fault.round.version)}")
    ending = "and is over" if fault.is_over else "up to the last"
    details.append(f"it was so at {formatting.count(fault.num_uses, 'check')}, {ending}")
    subject = " and ".join(names) if len(names) <= 2 else formatting.some(names, limit=2)
    return _Case(rule, fault.flaw, subject, predicate, list(dict.fromkeys(details)), advice, fault.round, misfits)


def _unmatched_line(misfit: Misfit, fault: Fault) -> str:
    if misfit.state is not None:
        return f"{misfit.link.name} is {'all zeros' if misfit.state == 'zero' else misfit.state}"
    if misfit.link in fault.left_out:
        return f"{misfit.link.name} stays as it is when the other tensors are synced"
    return ""


def _of_lapse(model: str, comparison: Comparison, lapse: Lapse) -> _Case:
    first = lapse.first
    trained = comparison.trained.name
    held = f"{trained} after {_updates(first.version or 0)}"
    details = [f"it ran on {held}, and the trainer had made {first.trainer_version}"]
    advice = "check that every sync reaches this worker, and is awaited before the next rollout"
    if lapse.cause == "restored":
        details.append(f"it had already had the weights after {_updates(lapse.former_version or 0)}, and went back")
        advice = "check what puts old weights back, such as a wake-up, a restart or a reload, and sync after that"
    elif lapse.cause == "behind peers":
        details.append("workers that run the same code were up to date")
    elif lapse.cause == "loads without effect":
        details.append("it loads weights again and again, and always runs on the same ones")
    elif lapse.cause == "stalled":
        details.append("it had never been that far behind, and no sync came")
    else:
        times = formatting.count(comparison.lag.episodes.count, "time")
        details.append(f"it fell behind {times}, and was up to date at its other rollouts")
        advice += ". If the trainer never waits for this worker, a lag is no fault"
    if lapse.num_rounds > 1:
        ending = "before it caught up" if lapse.is_over else "at the last check"
        details.append(f"it was {_updates(lapse.last.lag)} behind {ending}, at step {lapse.last.trainer_step}")
    predicate = f"is stale by {_updates(first.lag)}"
    return _Case("stale_weights", lapse.cause, f"all of {model}", predicate, details, advice, first, [])


def _updates(number: int) -> str:
    return formatting.count(number, "update")


def _finding(state: WeightState, alike: list[tuple[_Case, Copy, list[Holder]]]) -> Finding:
    case, copy, _ = alike[0]
    assert copy.best is not None
    holders = [holder for _, _, own in alike for holder in own]
    by_name = {f"{copy.model}.{misfit.link.name}": misfit for misfit in case.misfits[:MAX_LISTED]}
    evidence = SyncEvidence(
        cause=case.cause,
        workers=list(map(workers.evidence_of, holders[:MAX_LISTED])),
        model=copy.model,
        trained_model=copy.best.trained.name,
        trainer_world=state.holders[copy.best.trained.first_log].world,
        version=case.round.version,
        trainer_version=case.round.trainer_version,
        names=list(by_name),
        tensors=[TensorEvidence(name=name, stale_by=own.stale_by, holds=own.holds) for name, own in by_name.items()],
    )
    if holders[0].world is not None:
        evidence["world"] = holders[0].world
    step = case.round.trainer_step
    return Finding.create(
        case.rule,
        "warning",
        f"weight sync before step {step}: {case.subject} {case.predicate} on {workers.names_of(holders)}",
        details=case.details,
        advice=f'{case.advice}. If it is meant: silence="{case.rule}", or --silence {case.rule}',
        step=step,
        ranks=workers.ranks_of(holders),
        where=next(iter(by_name), copy.model),
        evidence=evidence,
    )
