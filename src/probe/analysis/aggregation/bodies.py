"""Pickles a piece's rows so that what replicas have in common is stored, sent and unpickled once."""

import functools
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probe.analysis.aggregation.pieces import Body
from probe.analysis.ingest.parameter_hashes import PARAMETER_ROLES, ParameterHashes
from probe.analysis.ingest.rank_updates import CompressedTables, Packed, RankUpdate, Row, StepRows
from probe.storage.manifest import RankManifest

_SHARED_TABLES = ("modules", "groups", "placements")
_NUM_CACHED = 256


class Rows(NamedTuple):
    """What a body holds."""

    update: RankUpdate
    # What was found wrong with the rank's files.
    damage: list[str]
    # With the rank's last piece.
    ending: RankManifest | None


def dump(rows: Rows) -> Body:
    update = rows.update
    shared = [_dump_table(update.rows.get(table, [])) for table in _SHARED_TABLES]
    shared += [_dump_parameters(step.summary.parameters) for step in update.steps]
    steps = []
    records = []
    for step in update.steps:
        is_compressed = isinstance(step.content, CompressedTables)
        records.append(step.content if is_compressed else None)
        summary = step.summary._replace(parameters=None)  # type: ignore[arg-type]
        steps.append((step.step, summary, None if is_compressed else step.content))
    tables = {table: found for table, found in update.rows.items() if table not in _SHARED_TABLES}
    own = pickle.dumps((tables, steps, update.counts_before, rows.damage, rows.ending))
    return Body(tuple(shared), own, pickle.dumps(records) if any(records) else None)


def load(body: Body, fetch_records: Callable[[int], CompressedTables] | None = None) -> Rows:
    """`fetch_records` takes a position among the update's steps, and is for records that have stayed behind."""
    tables, packed_steps, counts_before, damage, ending = pickle.loads(body.own)
    for table, pickled in zip(_SHARED_TABLES, body.shared, strict=False):
        if found := _load_table(pickled):
            tables[table] = found
    records = pickle.loads(body.records) if body.records else None
    steps = []
    for position, (step, summary, stored) in enumerate(packed_steps):
        content: Packed | None = stored or (records[position] if records else None)
        if content is None:
            assert fetch_records is not None
            content = functools.partial(fetch_records, position)
        parameters = _load_parameters(body.shared[len(_SHARED_TABLES) + position])
        steps.append(StepRows(step, summary._replace(parameters=parameters), content))
    return Rows(RankUpdate(tables, steps, 0, counts_before), damage, ending)


def _dump_table(rows: list[Row]) -> bytes:
    """Without the columns in which ranks differ."""
    return pickle.dumps([row | {"step": None, "seq": None} for row in rows])


@functools.lru_cache(_NUM_CACHED)
def _load_table(pickled: bytes) -> list[Row]:
    rows: list[Row] = pickle.loads(pickled)
    return rows


def _dump_parameters(parameters: ParameterHashes) -> bytes:
    """Pickling the names and the arrays themselves takes ten times as long."""
    return pickle.dumps((_dump_names(parameters.names), parameters.hashes.tobytes(), parameters.seqs.tobytes()))


@functools.lru_cache(_NUM_CACHED)
def _dump_names(names: tuple[str, ...]) -> bytes:
    return pickle.dumps(names)


@functools.lru_cache(_NUM_CACHED)
def _load_parameters(pickled: bytes) -> ParameterHashes:
    names, hashes, seqs = pickle.loads(pickled)
    shape = (-1, len(PARAMETER_ROLES))
    return ParameterHashes(
        pickle.loads(names),
        np.frombuffer(hashes, np.uint64).reshape(shape),
        np.frombuffer(seqs, np.int64).reshape(shape),
    )
