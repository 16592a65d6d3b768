"""Damage in another tool's dump, which shows neither the update nor whether a loss scaler skipped it."""

from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record
from probe.checks.nonfinite.origin import Origin


def gradient(step: RankStep) -> Record | None:
    """The last non-finite result of the backward pass."""
    if step.summary.num_nonfinite and any(step.having("role", "local_grad")):
        return next(reversed(step.nonfinite_as("local_grad")), None)
    for record in reversed(step.nonfinite_as("output", "grad_input")):
        if record.phase == "backward" and record.kind != "collective":
            return record
    return None


def damage(step: RankStep) -> Record | None:
    """Besides what any step may show. In float16, a loss scaler may have skipped the gradients."""
    if step.rank.config.get("task") == "overflow":
        return _last_result(step, nan_only=True)
    return None if step.summary.has_float16 else gradient(step)


def possible_damage(step: RankStep) -> Record | None:
    """A value that may have done damage after the dump's end. Finite gradients or a finite loss would clear it."""
    if step.summary.loss_seq is not None or step.backward_seq is not None:
        return None
    return _last_result(step, nan_only=False)


def _last_result(step: RankStep, *, nan_only: bool) -> Record | None:
    for record in reversed(step.nonfinite_as("output", "value")):
        if not record.is_only_negative_infinity and (record.num_nan or not nan_only or record.dtype == "float16"):
            return record
    return None


def first_origins(origins: list[Origin], ranks: dict[int, Rank]) -> list[Origin]:
    """Collectives that a dump lacks hand values on unseen, so that they seem to appear anew on other ranks."""
    positions = [_position(origin.record, ranks[origin.record.rank]) for origin in origins]
    # What enters a stage of a pipeline comes from the one before.
    first = min(filter(None, positions), default=0)
    return [origin for origin, position in zip(origins, positions, strict=True) if position == first]


def _position(record: Record, rank: Rank) -> int:
    """Its number among the records of its step, or 0 for an input of the first call."""
    step = rank.step(record.step)
    if step is None:
        return 0
    position = 0
    is_first_call = True
    for chunk in step.chunks:
        if chunk.row_index.seqs.first <= record.seq:
            calls = chunk.records["call"].filter(chunk.records["seq"].to_numpy() <= record.seq)
            position += len(calls)
            is_first_call &= set(calls.unique().to_pylist()) <= {record.call}
    if is_first_call and record.role == "input":
        return 0
    return position
