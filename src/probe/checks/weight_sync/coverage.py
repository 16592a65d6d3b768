"""Says how far the weight syncs were checked: which copies, how often, and which tensors could not be compared."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import TypedDict

from probe.analysis.finding import Finding
from probe.checks.weight_sync import workers
from probe.checks.weight_sync.comparison import Comparison
from probe.checks.weight_sync.copies import Copy
from probe.checks.weight_sync.findings import MAX_FINDINGS, MAX_LISTED, certain_misfits, is_beside_trainer
from probe.checks.weight_sync.state import WeightState
from probe.utils import formatting


class CoverageEvidence(TypedDict):
    """Of the kind `weight_sync`."""

    workers: list[workers.Worker]
    model: str
    # None if the copy matches no trained model.
    trained_model: str | None
    # The most of any of the workers.
    num_syncs: int
    largest_lag: int
    num_unknown: int
    # By tensor, the reason.
    not_compared: dict[str, str]


def findings(state: WeightState, copies: list[Copy]) -> list[Finding]:
    alike: dict[Hashable, list[Copy]] = defaultdict(list)
    for copy in filter(lambda copy: _is_worth_telling(state, copy), copies):
        best = copy.best
        alike[copy.model, best and best.trained, bool(best and best.lag.num_syncs)].append(copy)
    return [_finding(state, own) for own in list(alike.values())[:MAX_FINDINGS]]


def _is_worth_telling(state: WeightState, copy: Copy) -> bool:
    """A teacher, a reward model, a target network and a moving average are no part of a sync."""
    best = copy.best
    if best is None:
        return copy.has_changed and not state.holders[next(iter(copy.logs.values()))].is_trainer
    if is_beside_trainer(copy, best, state):
        return best.lag.num_syncs > 1 and 2 * best.lag.num_fresh_rounds > len(best.rounds)
    return True


def _finding(state: WeightState, copies: list[Copy]) -> Finding:
    holders = [state.holders[log] for copy in copies for log in copy.logs.values()]
    comparisons = [copy.best for copy in copies if copy.best is not None]
    model = copies[0].model
    evidence = CoverageEvidence(
        workers=list(map(workers.evidence_of, holders[:MAX_LISTED])),
        model=model,
        trained_model=comparisons[0].trained.name if comparisons else None,
        num_syncs=max((own.lag.num_syncs for own in comparisons), default=0),
        largest_lag=max((own.lag.largest for own in comparisons), default=0),
        num_unknown=max((own.num_unknown for own in comparisons), default=0),
        not_compared={},
    )
    for comparison in comparisons:
        evidence["not_compared"] |= {f"{model}.{name}": reason for name, reason in _not_compared(comparison)}
    subject = f"{model} on {workers.names_of(holders)}"
    details = _details(evidence)
    if not comparisons:
        headline = f"weight sync is not checked for {subject}: its weights change, and match no trained model"
        details = [_why_unmatched(state, copies[0])]
    elif evidence["num_syncs"]:
        syncs = formatting.count(evidence["num_syncs"], "sync")
        lag = f"at most {formatting.count(evidence['largest_lag'], 'update')} behind"
        lag = lag if evidence["largest_lag"] else "never behind"
        headline = f"weight sync: {subject} followed {evidence['trained_model']} through {syncs}, {lag}"
    elif (evidence["not_compared"] and copies[0].has_changed) or comparisons[0].rounds[-1].version is None:
        headline = f"weight sync is not checked for {subject}: what changes in it matches no logged version"
    else:
        version = formatting.count(comparisons[0].rounds[0].version or 0, "update")
        headline = f"weight sync: {subject} kept the weights of {evidence['trained_model']} after {version}"
        details.insert(0, "that is right for a reference model. If it is a rollout worker, no sync has reached it")
    evidence["not_compared"] = dict(list(evidence["not_compared"].items())[:MAX_LISTED])
    return Finding.create("weight_sync", "info", headline, details=details, where=model, evidence=evidence)


def _details(evidence: CoverageEvidence) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in evidence["not_compared"].items():
        by_reason[reason].append(name)
    details = [f"not compared, {reason}: {formatting.some(names)}" for reason, names in by_reason.items()]
    if evidence["num_unknown"]:
        checks = formatting.count(evidence["num_unknown"], "check")
        details.append(f"at {checks} it may have held a version that the trainer had not logged")
    return details


def _not_compared(comparison: Comparison) -> Iterator[tuple[str, str]]:
    blamed = {own.link for fault in comparison.faults for own in certain_misfits(fault, comparison, False)}
    links = {index: link for link in comparison.links for index in link.parts}
    for index, (_, tensor) in enumerate(comparison.parts):
        link = links.get(index)
        if not tensor.numel:
            if tensor.whole_numel and not tensor.shard:
                yield tensor.name, "since it is quantised or can't be read"
        elif link is None:
            if not tensor.shard or all(own.name != tensor.name for own in comparison.links):
                yield tensor.name, "since no tensor of the trainer's has its values or its name and size"
        elif link.is_excused:
            yield tensor.name, "since an adapter seems to be merged into it"
        elif not link.is_confirmed and link not in blamed:
            yield tensor.name, "since it has never had the values of the trainer's tensor of that name"


def _why_unmatched(state: WeightState, copy: Copy) -> str:
    if not state.trained:
        return "no trainer has logged a version. It must be recorded into the same run, and use a torch optimizer"
    dtypes = sorted({part.tensor.dtype for part in copy.parts} - {"float32", "bfloat16"})
    if dtypes:
        return f"it holds {' and '.join(dtypes)}. Only a copy in the trainer's dtype, bfloat16 or float32 is compared"
    return "they may be averaged or converted. If the trainer splits plain tensors, declare that with the option shards"
