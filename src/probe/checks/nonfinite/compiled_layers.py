"""Narrows a forward fault down to the layers of a compiled model between which a rank has seen it appear."""

from dataclasses import replace

from probe.analysis.state.rank import Rank
from probe.analysis.state.records import Record
from probe.checks.nonfinite.explanation import Explanation, describe_counts
from probe.storage.events import LayerTensor, Replay
from probe.utils import formatting


def narrow(explained: Explanation, event: Replay, record: Record, rank: Rank) -> Explanation:
    """The fault may lie on a branch that has no layer, so only the later bound is certain."""
    first = event.first_nonfinite
    layer = first or event.last_finite
    if layer is None:
        return explained
    is_inside = record.role == "output" and f"{layer.module}.".startswith(f"{record.name}.")
    if not is_inside and record.role != "loss":  # the records know better
        return explained
    bounds = _bounds_line(event.last_finite, first)
    is_placed_in_block = is_inside and "." in record.name
    if first is None or is_placed_in_block:
        return replace(explained, details=[*explained.details, bounds])
    source = _source_around(first.module, rank) or explained.source
    where = formatting.place(first.module, formatting.line(source))
    return Explanation(where, source, [_result_line(record), bounds], explained.advice, may_be_earlier=True)


def _result_line(record: Record) -> str:
    if record.role == "loss":
        return "the loss is not finite"
    counts = describe_counts(record.num_nan, record.num_inf - record.num_neg_inf, record.num_neg_inf, record.numel)
    return f"the output of {record.name} has {counts}"


def _bounds_line(last: LayerTensor | None, first: LayerTensor | None) -> str:
    if first is None:
        assert last is not None
        return f"in the compiled code, all layers that could be seen were finite, up to {_title(last)}"
    if last is None:
        return f"in the compiled code, {_title(first)} already held it, and no earlier layer could be seen"
    return f"in the compiled code, {_title(last)} was still finite, and {_title(first)} was not"


def _title(tensor: LayerTensor) -> str:
    return f"the {tensor.role} of {tensor.module}"


def _source_around(module: str, rank: Rank) -> str | None:
    """Of the innermost module that is the user's own."""
    while module:
        if source := rank.source_of_module(module):
            return source
        module = module.rpartition(".")[0]
    return None
