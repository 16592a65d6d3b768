"""Makes the finding of an overflow: its headline, how the value spread, and its evidence."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from typing_extensions import NotRequired, TypedDict

from probe.analysis.finding import Finding
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record
from probe.checks.nonfinite import carrier, explanation, replays, stages, unread_collectives
from probe.checks.nonfinite.growth import ParameterGrowth
from probe.checks.nonfinite.origin import Origin, OriginKind
from probe.checks.nonfinite.stages import RecordSummary
from probe.utils import formatting

MAX_INPUTS_LISTED = 8


class Spread(TypedDict):
    """How far a non-finite value got."""

    # Those that it reached besides the culprits, and the collective that carried it there.
    ranks: list[int]
    through: str | None
    # What it ended in, as in "6 of 6 parameters".
    target: str | None


class OverflowEvidence(TypedDict):
    """Of the kind `overflow`."""

    born_in: OriginKind
    birth: RecordSummary
    inputs: list[RecordSummary]
    path: list[RecordSummary]
    # Of the whole path, which may have been shortened.
    path_length: int
    stages: list[stages.Stage]
    damaged_ranks: list[int]
    damage_step: int
    # Whether `where` is only the first place in which the value was seen.
    may_be_earlier: bool
    # None where the device saturated, and nothing could be followed.
    spread: Spread | None
    # Where a loss scaler skips every update.
    num_skipped: NotRequired[int]
    loss_scale: NotRequired[float | None]
    # Where the loop drops updates without one.
    num_dropped: NotRequired[int]
    dropped_steps: NotRequired[list[int]]
    replay: NotRequired[replays.ReplayEvidence]


def describe(
    origins: list[Origin], damage: list[Record], step: GlobalStep, ranks: dict[int, Rank], growth: ParameterGrowth
) -> Finding:
    culprits = sorted({number for origin in origins for number in origin.ranks})
    origin = Origin(origins[0].kind, culprits, origins[0].path)
    replayed = replays.choose(origin, ranks) if origin.record.num_bad else None
    if replayed is not None:
        own = next((own for own in origins if own.record.rank == replayed.rank), origin)
        origin = Origin(own.kind, replayed.ranks, own.path)
    record = origin.record
    rank = ranks[record.rank]
    spread = None
    through = None
    if record.num_bad:
        explained = explanation.explain(origin, rank)
        through = _carrier(origin, damage, step, rank)
        spread = _spread(origin, damage, step, through)
    else:
        explained = explanation.explain_saturation(origin, rank)
    if replayed is not None:
        explained = replays.refine(explained, replayed, origin, rank)
    evidence = OverflowEvidence(
        born_in=origin.kind,
        birth=stages.summary(record),
        inputs=list(map(stages.summary, explanation.inputs_of(record, rank)[:MAX_INPUTS_LISTED])),
        path=stages.shortened(origin.path),
        path_length=len(origin.path),
        stages=stages.of_origin(origin, rank, damage, through),
        damaged_ranks=sorted(damaged.rank for damaged in damage),
        damage_step=min(damaged.step for damaged in damage),
        may_be_earlier=explained.may_be_earlier,
        spread=spread,
    )
    module = record.module if record.phase == "forward" and record.role == "output" else None
    caveat = _limits_line(origin, rank)
    if replayed is not None:
        evidence["replay"] = replays.evidence_of(replayed)
    if replayed is not None and replayed.names_operator:
        module = replayed.event.module if replayed.event.part == "forward" else None
    elif unread_collectives.may_come_from_peers(origin, rank):
        caveat = "the gradients were read only after their reduction, so it may have begun on any one of these ranks"
    return Finding.create(
        "overflow",
        "error",
        headline(record.step, origin.ranks, explained.where, evidence),
        details=[
            *explained.details,
            growth.describe(module, rank.step(record.step)),
            None if replayed else replays.why_not(origin, rank),
            spread_line(spread),
            _poisoned_line(origin, rank, step),
            caveat,
        ],
        advice=explained.advice,
        step=record.step,
        ranks=origin.ranks,
        where=explained.where,
        source=explained.source,
        evidence=evidence,
        seqs={origin.record.rank: origin.record.seq for origin in reversed(origins)},
    )


def about_sample(step: GlobalStep) -> Finding | None:
    """If NaNs that seem harmless were too many to be judged one by one. Masks are not worth a word."""
    skipped = {}
    for number, own in step.by_rank.items():
        if own.nonfinite_sample is not None and own.nonfinite_sample.num_skipped_broken:
            skipped[number] = own.nonfinite_sample.num_skipped_broken
    if not skipped:
        return None
    return Finding.create(
        "not_followed",
        "info",
        f"{formatting.count(sum(skipped.values()), 'tensor')} with a NaN or +Inf at step {step.number} "
        f"on {formatting.ranks(skipped)} were not followed",
        details=["they repeat places whose first and last values in this step did no damage"],
        advice="to have each one judged, call probe.step() after every update and every batch of an evaluation",
        step=step.number,
        ranks=sorted(skipped),
        where="long step",
    )


def headline(step: int | None, ranks: list[int], where: str, evidence: Mapping[str, Any]) -> str:
    when = f"from step {step} that never clears" if "num_skipped" in evidence else f"at step {step}"
    first = evidence["birth"]
    if evidence.get("replay", {}).get("num_nan") or evidence.get("replay", {}).get("num_inf"):
        first = evidence["replay"]
    if first["num_nan"]:
        what = "a NaN first appeared"
    elif first["num_inf"]:
        what = "an infinity first appeared"
    else:
        what = "values first saturated"
    preposition = "in or before" if evidence["may_be_earlier"] else "in"
    return f"overflow {when}: {what} on {formatting.ranks(ranks)} {preposition} {where}"


def spread_line(spread: Spread | None) -> str | None:
    if spread is None:
        return None
    stages = []
    if spread["ranks"]:
        through = f" through {spread['through']}" if spread["through"] else ""
        stages.append(formatting.ranks(spread["ranks"]) + through)
    if spread["target"]:
        stages.append(spread["target"])
    return f"reached {', then '.join(stages)}"


def _reached(origin: Origin, damage: list[Record]) -> list[int]:
    return sorted({record.rank for record in damage} - set(origin.ranks))


def _carrier(origin: Origin, damage: list[Record], step: GlobalStep, rank: Rank) -> CollectiveCall | None:
    others = _reached(origin, damage)
    if not others:
        return None
    return carrier.find(origin, rank, [step.by_rank[number] for number in others if number in step.by_rank])


def _spread(origin: Origin, damage: list[Record], step: GlobalStep, through: CollectiveCall | None) -> Spread:
    others = _reached(origin, damage)
    own_step = step.by_rank.get(origin.record.rank) or next(iter(step.by_rank.values()))
    updated = Counter(bool(record.num_bad) for record in own_step.having("role", "updated"))
    num_damaged = updated[True]
    last = origin.path[-1]
    if num_damaged:
        target = f"{num_damaged:,} of {formatting.count(updated.total(), 'parameter')}"
    elif others and last is origin.record:
        target = None
    elif last.role == "loss":
        target = "the loss"
    else:
        target = f"the {formatting.role(last.role)} of {last.name}"
    return Spread(ranks=others, through=through.title if through else None, target=target)


def _poisoned_line(origin: Origin, rank: Rank, step: GlobalStep) -> str | None:
    """Buffers are written in the forward pass, so they keep the value even if no update is made."""
    own = step.by_rank.get(rank.number)
    if own is None or origin.kind == "stored":
        return None
    previous = rank.step(own.number - 1)
    known = {record.name for record in previous.nonfinite_as("buffer")} if previous else set()
    records = own.nonfinite_as("buffer")
    known |= {record.name for record in records if record.seq < origin.record.seq or record.is_only_negative_infinity}
    names = list(dict.fromkeys(record.name for record in records if record.name not in known))
    if not names:
        return None
    return f"it stays in {formatting.some(names)}, even if the update is skipped: restore or reset them"


def _limits_line(origin: Origin, rank: Rank) -> str | None:
    """What was not recorded, and so may hide an earlier origin."""
    record = origin.record
    has_previous = rank.step(record.step - 1) is not None or record.step == 0
    is_inside_model = has_previous and origin.kind == "code" and "." in (record.module or "")
    if rank.manifest.imported_from and origin.kind in ("code", "stored") and not is_inside_model:
        unseen = "updates and DDP's all-reduce" if has_previous else "the step before"
        return f"the dump does not have {unseen}, so it may have begun earlier, or on another rank"
    filters = [option for option in ("include", "exclude", "scope") if rank.config.get(option)]
    filters += [option for option in ("direction", "side") if rank.config.get(option, "both") != "both"]
    if filters:
        return f"only part of each step was recorded ({', '.join(filters)}), so it may have begun earlier"
    step = rank.step(record.step)
    if step is not None and step.skipped_signals:
        return f"this step did not record all {', '.join(sorted(step.skipped_signals))}, so it may have begun earlier"
    if step is not None:
        return _long_step_line(record, step)
    return None


def _long_step_line(record: Record, step: RankStep) -> str | None:
    """What was recorded, and not followed."""
    was_trimmed = step.num_collectives > len(step.collectives)
    if record.kind == "collective" and was_trimmed and record.call not in step.collectives:
        return (
            f"this step has {step.num_collectives:,} collective calls, and this one was not followed to its peers, "
            "so it may have begun on another rank"
        )
    sample = step.nonfinite_sample
    if sample is not None and sample.num_skipped_broken and (sample.first_skipped_seq or 0) < record.seq:
        return (
            f"this step has {step.summary.num_nonfinite:,} non-finite tensors, "
            "and earlier ones that only repeat a place were not followed"
        )
    return None
