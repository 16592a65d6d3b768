"""The evidence of an overflow's way: its main stages, and the chain of tensors that led to the damage."""

from typing import Any, Literal

from typing_extensions import TypedDict

from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank
from probe.analysis.state.records import Record
from probe.checks.nonfinite.origin import STORED_ROLES, Origin

MAX_PATH_LENGTH = 200
NUM_LAST_OF_PATH = 50

StageName = Literal["stored", "forward", "loss", "backward", "collective", "gradients", "update", "other ranks"]
_STAGE_OF_ROLE: dict[str, StageName] = {
    "loss": "loss",
    "grad": "gradients",
    "model_grad": "gradients",
    "total_norm": "gradients",
    "updated": "update",
    "state": "update",
}
_STAGE_OF_PHASE: dict[str, StageName] = {
    "backward": "backward",
    "recompute": "backward",
    "clip": "gradients",
    "optimizer": "update",
}


class RecordSummary(TypedDict):
    """The telling columns of a row of `records`."""

    rank: int
    step: int
    seq: int
    call: int | None
    phase: str
    name: str
    module: str | None
    role: str
    slot: str
    dtype: str
    shape: list[int] | None
    min: float | None
    max: float | None
    num_nan: int
    num_inf: int


class Stage(TypedDict):
    """A part of a step that held the value. All but `other ranks` are of the rank where it first appeared."""

    name: StageName
    step: int
    ranks: list[int]
    # Its first and last non-finite tensor. A collective has its title in their place.
    first: RecordSummary | None
    last: RecordSummary | None
    call: str | None


def summary(record: Record) -> RecordSummary:
    values: Any = {name: getattr(record, name) for name in RecordSummary.__annotations__}
    return values


def shortened(path: list[Record]) -> list[RecordSummary]:
    """Its start, and its last `NUM_LAST_OF_PATH` records."""
    if len(path) > MAX_PATH_LENGTH:
        path = path[: MAX_PATH_LENGTH - NUM_LAST_OF_PATH] + path[-NUM_LAST_OF_PATH:]
    return list(map(summary, path))


def of_origin(origin: Origin, rank: Rank, damage: list[Record], carrier: CollectiveCall | None) -> list[Stage]:
    """In the order in which the value reached them. The path may end at the loss, while these go on to the update."""
    by_seq = {}
    for (step, name), records in _records_by_stage(origin, rank, damage).items():
        last = summary(records[-1]) if len(records) > 1 else None
        stage = Stage(name=name, step=step, ranks=[rank.number], first=summary(records[0]), last=last, call=None)
        # A stored value is read at the update, and was there all along.
        by_seq[-1 if records[0] is origin.record else records[0].seq] = stage

    if carrier is not None:
        by_seq[carrier.seq] = Stage(
            name="collective", step=carrier.step, ranks=[rank.number], first=None, last=None, call=carrier.title
        )
    stages = [by_seq[seq] for seq in sorted(by_seq)]

    others = [record for record in damage if record.rank not in origin.ranks]
    if others:
        first = min(others, key=lambda record: (record.step, record.rank))
        reached = sorted({record.rank for record in others})
        stages.append(
            Stage(name="other ranks", step=first.step, ranks=reached, first=summary(first), last=None, call=None)
        )
    return stages


def _records_by_stage(origin: Origin, rank: Rank, damage: list[Record]) -> dict[tuple[int, StageName], list[Record]]:
    """Of the origin's step, and that of the damage."""
    start = origin.record
    by_stage = {(start.step, _stage_of(start)): [start]}
    for number in sorted({start.step, min(record.step for record in damage)}):
        step = rank.step(number)
        for record in step.nonfinite if step else ():
            is_later = record.seq > start.seq or (origin.kind == "stored" and record.seq != start.seq)
            is_harmless = record.is_only_negative_infinity or record.role == "overwritten"
            if is_later and not is_harmless and record.kind != "collective":
                by_stage.setdefault((number, _stage_of(record)), []).append(record)
    return by_stage


def _stage_of(record: Record) -> StageName:
    if record.role in STORED_ROLES:
        return "stored"
    if record.role in _STAGE_OF_ROLE:
        return _STAGE_OF_ROLE[record.role]
    if record.kind == "collective":
        return "collective"
    return _STAGE_OF_PHASE.get(record.phase, "forward")
