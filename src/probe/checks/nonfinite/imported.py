"""Damage in another tool's dump, which shows neither the update nor whether a loss scaler skipped it."""

from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import Step
from probe.analysis.state.records import Record
from probe.checks.nonfinite.backtrack import Birth


def gradient(step: Step) -> Record | None:
    """The last non-finite result of the backward pass."""
    if step.digest.num_bad and step.having("role", "local_grad"):
        return next(iter(step.bad_as("local_grad")[::-1]), None)
    found = (each for each in reversed(step.bad_as("output", "grad_input")) if each.phase == "backward")
    return next((each for each in found if each.kind != "collective"), None)


def damage(step: Step) -> Record | None:
    """Besides what any step may show. In float16, a loss scaler may have skipped the gradients."""
    if step.rank.manifest.config.get("task") == "overflow":
        return _last_result(step, nan_only=True)
    return None if step.digest.has_float16 else gradient(step)


def loose_end(step: Step) -> Record | None:
    """A value that may have done damage after the dump's end. Finite gradients or a finite loss would clear it."""
    if step.digest.loss_seq is not None or step.backward_seq is not None:
        return None
    return _last_result(step, nan_only=False)


def _last_result(step: Step, *, nan_only: bool) -> Record | None:
    found = (each for each in reversed(step.bad_as("output", "value")) if not each.is_only_negative_infinity)
    return next((each for each in found if each.num_nan or not nan_only or each.dtype == "float16"), None)


def first_births(found: list[Birth], ranks: dict[int, Rank]) -> list[Birth]:
    """Collectives that a dump lacks hand values on unseen, so that they seem to be born again on other ranks."""
    places = [(birth, _place(birth.record, ranks[birth.record.rank])) for birth in found]
    # What enters a stage of a pipeline comes from the one before.
    places = [(birth, place) for birth, place in places if place] or places
    first = min(place for _, place in places)
    return [birth for birth, place in places if place == first]


def _place(record: Record, rank: Rank) -> int:
    """Its number among the records of its step, or 0 for an input of the first call."""
    step = rank.step(record.step)
    if step is None:
        return 0
    seqs = step.records["seq"].to_numpy()
    calls = step.records["call"].filter(seqs <= record.seq).unique()
    return 0 if len(calls) == 1 and record.role == "input" else int((seqs <= record.seq).sum())
