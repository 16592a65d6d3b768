"""Follows a NaN from a worker into the trainer, and from the trainer's weights into the workers."""

from typing import NamedTuple, TypedDict

from probe.analysis import ranking
from probe.analysis.finding import Finding, is_fault, revised
from probe.checks.weight_sync import timeline, workers
from probe.checks.weight_sync.state import WeightState
from probe.storage.reader.stored_run import StoredRun
from probe.storage.weights.entries import Holder, NonFinite
from probe.utils import formatting

# A batch may wait in a queue for so many of the trainer's steps.
MAX_STEPS_OF_DELAY = 64
MAX_RANKS_TIMED = 8


class OriginEvidence(TypedDict):
    """Of the kind `nonfinite_output`, and under `origin` of an overflow that came from a worker."""

    worker: workers.Worker
    where: str
    num_nan: int
    numel: int
    were_inputs_finite: bool | None


class _Nan(NamedTuple):
    holder: Holder
    entry: NonFinite


def across_worlds(findings: list[Finding], state: WeightState, run: StoredRun) -> tuple[list[Finding], list[Finding]]:
    """One NaN is one finding, however many worlds it has reached. Returns the worlds' findings, and new ones."""
    findings = [_with_version(finding, state, run) for finding in findings]
    nans = [_Nan(state.holders[log], entry) for log, entry in state.nans if not _is_warm_up(state, log, entry)]
    if not nans:
        return findings, []
    overflows = [finding for finding in findings if finding.kind == "overflow"]
    of_workers = [finding for finding in overflows if any(_is_own(finding, nan) for nan in nans)]
    of_trainer = next((finding for finding in overflows if finding not in of_workers), None)
    if of_trainer is None or of_trainer.step is None:
        return findings, _harmless(nans)
    earliest_ns, start_ns, end_ns = _times_of(of_trainer, run)
    before = [nan for nan in nans if earliest_ns < nan.entry.time_ns <= end_ns]
    merged = of_trainer
    new = []
    if before and _came_from_outside(of_trainer):
        origin = _origin([nan for nan in before if nan.entry.time_ns > start_ns] or before[-1:])
        own = next((finding for finding in of_workers if _is_own(finding, origin)), None)
        merged = _from_worker(of_trainer, origin) if own is None else _from_world(of_trainer, own)
        of_workers = [finding for finding in of_workers if finding is not own]
        findings = [finding for finding in findings if finding is not own]
    elif before:
        new = _harmless(before)
    # An update that is dropped spoils no weight.
    after = [nan for nan in nans if nan.entry.time_ns > end_ns and nan.entry.model and is_fault(of_trainer)]
    if after:
        line = f"then it showed in the outputs of {workers.names_of([nan.holder for nan in after])}"
        merged = revised(merged, details=[*merged.details, line])
        spared = [nan for nan in nans if nan.entry.time_ns <= end_ns]
        later = [own for own in of_workers if not any(_is_own(own, nan) for nan in spared)]
        findings = [finding for finding in findings if finding not in later]
    return [merged, *(finding for finding in findings if finding is not of_trainer)], new


def _with_version(finding: Finding, state: WeightState, run: StoredRun) -> Finding:
    """A rollout worker's step is a call of its model, which says nothing about the trainer's."""
    if finding.step is None or not finding.ranks:
        return finding
    round_ = timeline.round_of_rank(state, _world_of(finding, run), finding.ranks[0], finding.step)
    if round_ is None:
        return finding
    line = f"that step is a call of the model, in the rollout for the trainer's step {round_.trainer_step}"
    evidence = finding.evidence | {"trainer_step": round_.trainer_step, "weight_version": round_.version}
    return revised(finding, details=[*finding.details, line], evidence=evidence)


def _is_warm_up(state: WeightState, log: str, entry: NonFinite) -> bool:
    """An engine may run on random weights before its first sync."""
    for copy in state.copies:
        if copy.model == entry.model and log in copy.logs.values() and (best := copy.best):
            return entry.time_ns < (best.since_ns or 0)
    return False


def _is_own(finding: Finding, nan: _Nan) -> bool:
    """Whether the finding is of the rank on which the NaN was logged."""
    is_of_world = nan.holder.world is not None and finding.evidence.get("world", nan.holder.world) == nan.holder.world
    return is_of_world and nan.holder.rank in finding.ranks


def _world_of(finding: Finding, run: StoredRun) -> str:
    return finding.evidence.get("world") or next(iter(run.worlds))


def _came_from_outside(overflow: Finding) -> bool:
    """Whether the trainer has met the value in its batch or its loss code, and no operator of its own has made it."""
    outcome = overflow.evidence.get("replay", {}).get("outcome")
    if outcome in ("before", "input", "operator"):
        return outcome != "operator"
    first = overflow.evidence.get("birth", {})
    return overflow.evidence.get("born_in") == "code" and first.get("role") in ("input", "loss")


def _times_of(overflow: Finding, run: StoredRun) -> tuple[float, float, float]:
    """When the steps ended that lie `MAX_STEPS_OF_DELAY` and one before the overflow's, and when that one did."""
    assert overflow.step is not None
    ranks = run.worlds.get(_world_of(overflow, run), [])
    wanted = (overflow.step - MAX_STEPS_OF_DELAY, overflow.step - 1, overflow.step)
    ends_ns: dict[int, float] = {}
    for rank in [rank for rank in ranks if rank.keys.rank in overflow.ranks][:MAX_RANKS_TIMED]:
        for segment in rank.segments.select({"steps": ["step", "time_ns"]}):
            if "steps" in segment.batch:
                rows = segment.batch["steps"].select(["step", "time_ns"]).to_pylist()
                # The first rank to end a step may already send its weights.
                for row in filter(lambda row: row["step"] in wanted and row["time_ns"], rows):
                    ends_ns[row["step"]] = min(row["time_ns"], ends_ns.get(row["step"], float("inf")))
    return ends_ns.get(wanted[0], 0), ends_ns.get(wanted[1], 0), ends_ns.get(wanted[2], float("inf"))


def _origin(nans: list[_Nan]) -> _Nan:
    """The first one that was not passed on from its inputs."""
    return next((nan for nan in nans if nan.entry.were_inputs_finite is not False), nans[0])


def _place(nan: _Nan) -> str:
    what = "the output of" if nan.entry.model else "the result of"
    preposition = "in or before" if nan.entry.were_inputs_finite is False else "in"
    return f"{preposition} {what} {nan.entry.where} on {workers.name_of(nan.holder)}"


def _contents(nan: _Nan) -> str:
    inputs = {True: "its inputs were finite; ", False: "its inputs already held one; ", None: ""}
    return f"{inputs[nan.entry.were_inputs_finite]}it has {nan.entry.num_nan:,} NaN of {nan.entry.numel:,}"


def _evidence(nan: _Nan) -> OriginEvidence:
    entry = nan.entry
    return OriginEvidence(
        worker=workers.evidence_of(nan.holder),
        where=entry.where,
        num_nan=entry.num_nan,
        numel=entry.numel,
        were_inputs_finite=entry.were_inputs_finite,
    )


def _from_worker(overflow: Finding, origin: _Nan) -> Finding:
    reached = f"{formatting.ranks(overflow.ranks)} of the trainer met it in {overflow.where}"
    return revised(
        overflow,
        headline=f"overflow at step {overflow.step}: a NaN first appeared {_place(origin)}",
        details=[_contents(origin), f"{reached}. Only their order in time ties the two", *overflow.details],
        advice="check that worker's inputs and code, and drop such samples before the update",
        evidence=overflow.evidence | {"origin": _evidence(origin)},
    )


def _from_world(overflow: Finding, own: Finding) -> Finding:
    return revised(ranking.with_consequence(own, overflow), severity=min(own.severity, overflow.severity))


def _harmless(nans: list[_Nan]) -> list[Finding]:
    """What a task returns may hold NaNs on purpose, as for a metric without a value."""
    own = [nan for nan in nans if nan.entry.model and nan.holder.world is None]
    if not own:
        return []
    first = _origin(own)
    finding = Finding.create(
        "nonfinite_output",
        "warning",
        f"a NaN first appeared {_place(first)}",
        details=[_contents(first), "no trainer has been seen to take harm from it"],
        advice='check that worker\'s inputs and weights. If it is meant: silence="nonfinite_output"',
        where=first.entry.where,
        evidence=_evidence(first),
    )
    return [finding]
