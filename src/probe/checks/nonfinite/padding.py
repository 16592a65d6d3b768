"""DeepSpeed pads the input of a reduce-scatter with uninitialised memory, which now and then reads as a NaN."""

from probe.analysis.state.records import Record
from probe.checks.nonfinite.origin import Origin

MAX_PADDING_SHARE = 1 / 16


def may_be_padding(record: Record) -> bool:
    is_scattered = record.kind == "collective" and record.name == "reduce_scatter"
    return is_scattered and record.num_bad <= MAX_PADDING_SHARE * record.numel


def without_padding(origins: list[Origin]) -> list[Origin]:
    """A few bad elements that nothing on their rank explains are to blame only if nothing else is."""
    return [origin for origin in origins if origin.kind != "code" or not may_be_padding(origin.record)] or origins
