"""A few numbers about one rank's step. A healthy step is judged by them alone, and its records stay packed."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.analysis.ingest.columns import codes, first_seq
from probe.analysis.ingest.magnitudes import Magnitudes, magnitudes_of
from probe.analysis.state.records import COLUMNS, Columns
from probe.storage.schema import Batch, with_encoded_text

PARAMETER_ROLES = ("initial", "parameter", "grad", "updated")
INITIAL, PARAMETER, GRAD, UPDATED = range(len(PARAMETER_ROLES))
FLOAT16_MAX = 65504.0
LARGE_FLOAT16 = FLOAT16_MAX / 64
# Up to this many non-finite records travel in the summary. Masks give a few in every step.
MAX_NONFINITE_IN_SUMMARY = 64


class ParameterHashes(NamedTuple):
    """One row per name, and one column for each of `PARAMETER_ROLES`. A `seq` of -1 stands for no record."""

    names: tuple[str, ...]
    hashes: NDArray[np.uint64]
    seqs: NDArray[np.int64]


class StepSummary(NamedTuple):
    """What the checks need of every step."""

    num_rows: int
    # Whether any tensor's values were read.
    has_records: bool
    num_nonfinite: int
    # The columns of the non-finite records, if they are few.
    nonfinite: dict[str, list[Any]] | None
    has_float16: bool
    has_large_float16: bool
    # Of the first backward pass, and of the first loss.
    backward_seq: int | None
    loss_seq: int | None
    parameters: ParameterHashes
    # Only under `monitors`.
    magnitudes: Magnitudes | None = None


def summarize(tables: Batch, *, with_magnitudes: bool = False) -> StepSummary:
    """Of `records` and `calls` with encoded text, and one chunk each."""
    records = tables.get("records", _empty("records"))
    calls = tables.get("calls", _empty("calls"))
    is_nonfinite = nonfinite_mask(records)
    num_nonfinite = int(is_nonfinite.sum())
    nonfinite = None
    if 0 < num_nonfinite <= MAX_NONFINITE_IN_SUMMARY:
        columns = Columns(records.filter(is_nonfinite))
        nonfinite = {name: columns[name] for name in COLUMNS}
    has_float16 = bool((codes(records["dtype"], ("float16",)) == 0).any())
    return StepSummary(
        num_rows=records.num_rows + calls.num_rows,
        has_records=records["hash"].null_count < records.num_rows,
        num_nonfinite=num_nonfinite,
        nonfinite=nonfinite,
        has_float16=has_float16,
        has_large_float16=has_float16 and bool(large_float16_mask(records).any()),
        backward_seq=first_seq(calls, "name", "backward"),
        loss_seq=first_seq(records, "role", "loss"),
        parameters=_parameter_hashes(records),
        magnitudes=magnitudes_of(records) if with_magnitudes else None,
    )


@functools.cache
def empty_summary() -> StepSummary:
    return summarize({})


def nonfinite_mask(records: pa.Table) -> NDArray[np.bool_]:
    return records["num_nan"].to_numpy() + records["num_inf"].to_numpy() > 0


def large_float16_mask(records: pa.Table) -> NDArray[np.bool_]:
    """Of the outputs of forward calls."""
    is_large = (records["max"].to_numpy() > LARGE_FLOAT16) | (records["min"].to_numpy() < -LARGE_FLOAT16)
    for column, value in (("dtype", "float16"), ("role", "output"), ("phase", "forward")):
        is_large &= codes(records[column], (value,)) == 0
    return is_large


@functools.cache
def _empty(table: str) -> pa.Table:
    return with_encoded_text(table).empty_table()


def _parameter_hashes(records: pa.Table) -> ParameterHashes:
    num_roles = len(PARAMETER_ROLES)
    roles = codes(records["role"], PARAMETER_ROLES)
    is_usable = (roles >= 0) & records["hash"].is_valid().to_numpy() & records["name"].is_valid().to_numpy()
    chosen = np.flatnonzero(is_usable)
    if not len(chosen):
        return ParameterHashes((), np.empty((0, num_roles), np.uint64), np.empty((0, num_roles), np.int64))
    roles = roles[chosen]
    all_names = records["name"].chunk(0)
    numbered = all_names.indices.take(chosen).dictionary_encode()  # in the order of first appearance
    names = tuple(all_names.dictionary.take(numbered.dictionary).to_numpy(False))
    name_index = numbered.indices.to_numpy()

    # Of two optimizers' records, the first says how the step began and the last how it ended.
    first_update = np.full(len(names), records.num_rows)
    is_update = roles == UPDATED
    np.minimum.at(first_update, name_index[is_update], chosen[is_update])
    is_kept = (roles != PARAMETER) | (chosen < first_update[name_index])
    chosen = chosen[is_kept]
    cells = (name_index[is_kept], roles[is_kept])

    hashes = np.zeros((len(names), num_roles), np.uint64)
    hashes[cells] = records["hash"].take(chosen).to_numpy()
    seqs = np.full((len(names), num_roles), -1)
    seqs[cells] = records["seq"].to_numpy()[chosen]
    return ParameterHashes(names, hashes, seqs)
