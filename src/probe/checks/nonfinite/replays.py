"""Adds to an overflow what the ranks found when they replayed its step: the operator, the samples and the cause."""

from dataclasses import replace
from typing import NamedTuple

from typing_extensions import TypedDict

from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.rank import Rank
from probe.checks.nonfinite import compiled_layers, explanation
from probe.checks.nonfinite.explanation import Explanation
from probe.checks.nonfinite.origin import Origin
from probe.storage.events import Replay, ReplayCause, ReplayOutcome
from probe.utils import formatting

_CAUSES: dict[ReplayCause, str] = {
    "data or code": "the same inputs give the same fault again, so this is the data or the code, and not the hardware",
    "precision": "it comes again, but not in float32, so the precision is to blame",
    "compiler": "it comes again when compiled, but not in eager mode, so the compiler is to blame",
    "hardware": "the same inputs and random state now give finite values, so suspect the hardware or a race",
}
_ADVICE: dict[ReplayCause, str] = {
    "precision": "compute this part in float32, or in bfloat16 if it is float16 that runs out",
    "compiler": "leave this part uncompiled, or try another backend or version of torch",
    "hardware": "test this rank's device, and look for code that another thread or stream runs at the same time",
}
# The roles of the records that show a gradient only after its reduction, or as it is clipped.
_LATE_ROLES = ("grad", "model_grad", "total_norm")


class ReplayEvidence(TypedDict):
    """What the replay of an overflow's step has found."""

    rank: int
    outcome: ReplayOutcome
    cause: ReplayCause | None
    reason: str | None
    operator: str | None
    module: str | None
    source: str | None
    # Of the tensor that first held the value.
    dtype: str | None
    num_nan: int
    num_inf: int
    microbatch: int
    samples: list[int]
    is_batch_saved: bool
    # The row of `calls` that has the operator's saved inputs.
    call: int | None
    # The layers of a compiled model between which the value appeared, if eager mode did not show it.
    last_finite: str | None
    first_nonfinite: str | None


class Replayed(NamedTuple):
    """The replay that explains an origin. `ranks` are the culprits, which it may have narrowed down."""

    rank: int
    event: Replay
    ranks: list[int]

    @property
    def names_operator(self) -> bool:
        return self.event.outcome in ("operator", "before")


def choose(origin: Origin, ranks: dict[int, Rank]) -> Replayed | None:
    """None if no replay has a word to say on this origin."""
    if origin.kind in ("stored", "reduction", "unseen"):
        return None
    replays = [(number, event) for number in origin.ranks for event in _replays_for(origin, ranks.get(number))]
    if not replays:
        return None
    number, best = min(replays, key=lambda pair: _worth(pair[1]))
    culprits = origin.ranks
    if best.outcome in ("operator", "before") or best.cause == "compiler":
        culprits = sorted({number for number, event in replays if _worth(event) == _worth(best)})
    elif best.cause == "hardware" and not _was_seen_inside(origin, best):
        best = replace(best, cause=None, reason="it may have begun in code that the replay does not run")
    return Replayed(number, best, culprits)


def refine(explained: Explanation, replayed: Replayed, origin: Origin, rank: Rank) -> Explanation:
    event = replayed.event
    if replayed.names_operator:
        explained = _in_operator(explained, event, origin, rank)
    else:
        explained = compiled_layers.narrow(explained, event, origin.record, rank)
    details = list(explained.details)
    if batch := _batch_text(event):
        details[0] += f", {batch}" if event.samples else f"; {batch}"
    if line := _cause_line(event):
        details.append(line)
    advice = explained.advice
    if event.cause in _ADVICE and not (event.cause == "precision" and event.part == "optimizer"):
        advice = _ADVICE[event.cause]
    elif event.outcome == "input" and event.is_batch_saved:
        advice = "check this batch and its preprocessing; run.batch() has it"
    return replace(explained, details=details, advice=advice)


def evidence_of(replayed: Replayed) -> ReplayEvidence:
    event = replayed.event
    return ReplayEvidence(
        rank=replayed.rank,
        outcome=event.outcome,
        cause=event.cause,
        reason=event.reason,
        operator=event.operator,
        module=event.module,
        source=event.source,
        dtype=event.dtype,
        num_nan=event.num_nan,
        num_inf=event.num_pos_inf + event.num_neg_inf,
        microbatch=event.microbatch,
        samples=list(event.samples),
        is_batch_saved=event.is_batch_saved,
        call=event.call,
        last_finite=event.last_finite.module if event.last_finite else None,
        first_nonfinite=event.first_nonfinite.module if event.first_nonfinite else None,
    )


def why_not(origin: Origin, rank: Rank) -> str | None:
    """Of a step that has no replay, though the options ask for one."""
    is_wanted = rank.config.get("replay") and rank.config.get("level") in ("auto", "module")
    if is_wanted and "mindspore" in rank.manifest.versions and origin.kind in ("call", "code"):
        return "it was not replayed, for only torch's steps can be"
    return None


def _replays_for(origin: Origin, rank: Rank | None) -> list[Replay]:
    step = rank and rank.step(origin.record.step)
    if not step:
        return []
    is_in_update = origin.record.role in ("updated", "state")
    events = [event for event in step.events_of(Replay) if (event.part == "optimizer") == is_in_update]
    if origin.record.phase == "forward" and "." in origin.record.name:
        # The records have it inside a model, before any loss code has run.
        return [event for event in events if not event.part.startswith("loss") or event.outcome == "failed"]
    return events


def _worth(event: Replay) -> int:
    """The lowest says most. One rank's doubt counts for more than another's finite result."""
    if event.cause == "compiler":
        return 2
    if event.cause == "hardware":
        return 6
    return {"operator": 0, "before": 1, "input": 3, "failed": 4}.get(event.outcome, 5)


def _was_seen_inside(origin: Origin, event: Replay) -> bool:
    """Whether the records place the value in the very pass that was finite when it ran again."""
    record = origin.record
    if record.role in _LATE_ROLES or record.kind == "backward" or record.phase == "user":
        return False
    is_of_model = record.kind == "module" and "." not in record.name
    if is_of_model and record.role in ("input", "grad_output"):
        return False
    return (record.phase == "forward") == (event.part == "forward")


def _in_operator(explained: Explanation, event: Replay, origin: Origin, rank: Rank) -> Explanation:
    source = event.source or explained.source
    inside = event.module or event.function
    if event.part == "optimizer":
        update = rank.call(origin.record.call)
        inside = f"{update['name']}, {event.module}" if update else event.module
    if source is None and origin.record.module:
        source = rank.source_of(_outermost_call(origin, rank))
    phase = f"backward of {event.node}" if event.node else None
    where = explained.where
    if event.operator is not None:
        where = formatting.place(event.operator, phase, inside, formatting.line(source))

    counts = explanation.describe_counts(event.num_nan, event.num_pos_inf, event.num_neg_inf, event.numel)
    if event.outcome == "before":
        detail = f"it already held {counts}, and no operator that was seen made them"
        advice = "check the labels and other values that need no gradient, and what is computed from them"
        if not event.part.startswith("loss"):
            advice = "check custom kernels, and tensors that come from outside the model"
        return Explanation(f"the input of {where}" if event.operator else where, source, [detail], advice)
    advice = explained.advice if event.part == "optimizer" else explanation.operator_advice(event.node is not None)
    return Explanation(where, source, [_in_and_out(event, counts)], advice, event.may_be_earlier)


def _outermost_call(origin: Origin, rank: Rank) -> Row | None:
    """torch's own layers have no line of the user's, other than the one that calls the model."""
    call = rank.call(origin.record.call)
    while call is not None and not call["stack"]:
        call = rank.call(call["parent"])
    return call


def _in_and_out(event: Replay, counts: str) -> str:
    result = f"its output has {counts}" if counts else "its output is not finite"
    ranges = "; ".join(f"min {low:.3g}, max {high:.3g}" for low, high in event.input_ranges)
    if event.has_masked_input:
        return f"its input held -Inf, which looks intended (a mask); {result}"
    if len(event.input_ranges) > 1:
        return f"its inputs were finite ({ranges}); {result}"
    if event.input_ranges:
        return f"its input was finite ({ranges}); {result}"
    return result


def _batch_text(event: Replay) -> str | None:
    batch = formatting.batch(event.microbatch)
    if event.samples:
        saved = ", which is saved" if event.is_batch_saved else ""
        return f"all in {formatting.samples(event.samples)} of {batch}{saved}"
    return f"{batch} is saved" if event.is_batch_saved else None


def _cause_line(event: Replay) -> str | None:
    if event.outcome == "failed":
        return f"it was not replayed, for {event.reason}"
    if event.cause is not None:
        return _CAUSES[event.cause] + (f" ({event.reason})" if event.reason else "")
    if event.outcome == "finite":
        return f"a replay in eager mode was finite, which proves nothing here: {event.reason}"
    return None
