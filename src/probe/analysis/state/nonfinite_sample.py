"""Chooses which non-finite records to follow, in a step that has too many to hold.

Such a step repeats itself: a mask in each batch of an evaluation, or a NaN in each microbatch from some point on. A
value is traced to where it first appeared, so the first record of each place is kept, with those that led up to it.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.step_summary import nonfinite_mask, only_negative_infinity_mask
from probe.analysis.state.chunks import Chunk, joined

# Up to this many in a step are all kept.
MAX_NONFINITE = 20_000
# Before the first record of each place, until they are `MAX_NONFINITE` in all.
NUM_LEADING = 1_000
# A step may have more only if its names or slots never repeat. Later ones are then told apart without those.
MAX_PLACES = 200_000
_NAMES = ("name", "module", "slot")
_KINDS = ("kind", "role", "phase", "dtype")


class Sample(NamedTuple):
    """Some non-finite records of a step, in order."""

    records: pa.Table
    # The `seq` of the first that was left out, and how many of those have a NaN or a +Inf.
    first_skipped_seq: int | None
    num_skipped_broken: int
    # By the `seq` of a record, that of the first one of its place.
    first_seqs: dict[int, int]


class _Place(NamedTuple):
    """Its first and last record, counted among the step's non-finite ones."""

    first: int
    last: int
    first_seq: int


def all_nonfinite(chunks: list[Chunk]) -> pa.Table:
    return joined("records", [_nonfinite(chunk) for chunk in chunks if chunk.num_nonfinite])


def sample(chunks: list[Chunk]) -> Sample:
    """Reads each chunk that has any once, and those that have a chosen one again."""
    chunks = [chunk for chunk in chunks if chunk.num_nonfinite]
    starts = np.cumsum([0, *(chunk.num_nonfinite for chunk in chunks)]).tolist()
    places: dict[Hashable, _Place] = {}
    num_broken = 0
    for chunk, start in zip(chunks, starts, strict=False):
        records = _nonfinite(chunk)
        num_broken += _num_broken(records)
        for key, positions in _by_place(records, chunk.calls):
            if key not in places and len(places) >= MAX_PLACES:
                key = key[len(_NAMES) :]
            if key not in places:
                places[key] = _Place(start + positions[0], 0, records["seq"][positions[0]].as_py())
            places[key] = places[key]._replace(last=start + positions[-1])
        chunk.drop_unpacked()

    chosen = _choose(list(places.values()))
    pieces = []
    first_seqs: dict[int, int] = {}
    for chunk, start, end in zip(chunks, starts, starts[1:], strict=False):
        own = chosen[(start <= chosen) & (chosen < end)] - start
        if not len(own):
            continue
        records = _nonfinite(chunk).take(own)
        pieces.append(records)
        seqs = records["seq"].to_numpy()
        for key, positions in _by_place(records, chunk.calls):
            if place := places.get(key) or places.get(key[len(_NAMES) :]):
                first_seqs |= dict.fromkeys(seqs[positions].tolist(), place.first_seq)
    kept = joined("records", pieces)
    return Sample(kept, _first_skipped_seq(chunks, starts, chosen), num_broken - _num_broken(kept), first_seqs)


def _nonfinite(chunk: Chunk) -> pa.Table:
    return chunk.records.filter(nonfinite_mask(chunk.records)).combine_chunks()


def _num_broken(records: pa.Table) -> int:
    return int(np.count_nonzero(~only_negative_infinity_mask(records)))


def _by_place(records: pa.Table, calls: pa.Table) -> Iterator[tuple[tuple[Hashable, ...], list[int]]]:
    """A place is a tensor of a call from one line, with one kind of contents. Each has its records' positions."""
    own_calls = calls.select(["stack", "parent"]).take(pc.index_in(records["call"], calls["seq"].combine_chunks()))
    num_bad = pc.add(records["num_nan"], records["num_inf"])
    columns = {name: records[name] for name in (*_NAMES, *_KINDS)} | {
        "stack": own_calls["stack"],
        "is_outermost": own_calls["parent"].is_null(),
        "has_nan": pc.greater(records["num_nan"], 0),
        "has_positive_infinity": pc.greater(records["num_inf"], records["num_neg_inf"]),
        "is_all_nonfinite": pc.and_(pc.greater(num_bad, 0), records["min"].is_null()),
    }
    table = pa.table(columns | {"position": np.arange(records.num_rows)})
    grouped = table.group_by(list(columns), use_threads=False).aggregate([("position", "list")])
    keys = zip(*(grouped[name].to_pylist() for name in columns), strict=True)
    return zip(keys, grouped["position_list"].to_pylist(), strict=True)


def _choose(places: list[_Place]) -> NDArray[np.int64]:
    """The last of each place shows how the step ended."""
    firsts = sorted(place.first for place in places)
    leading: list[int] = []
    previous = -1
    for first in firsts:
        if len(leading) < MAX_NONFINITE:
            leading += range(max(previous + 1, first - NUM_LEADING), first)
        previous = first
    return np.unique([*firsts, *leading, *(place.last for place in places)])


def _first_skipped_seq(chunks: list[Chunk], starts: list[int], chosen: NDArray[np.int64]) -> int | None:
    skipped = int(np.count_nonzero(chosen == np.arange(len(chosen))))
    for chunk, start, end in zip(chunks, starts, starts[1:], strict=False):
        if start <= skipped < end:
            return _nonfinite(chunk)["seq"][skipped - start].as_py()
    return None
