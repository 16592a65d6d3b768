"""The monitors' series and the logged scalars as TensorBoard event files, one folder for each rank."""

import itertools
import time
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa

from probe.report.export import rows
from probe.storage.layout import atomic_write

EVENTS_NAME = "events.out.tfevents.0.probe"
# Of a row of `query`.
_FOLDER = itemgetter(0)
_STEP = itemgetter(1)


def query(ranks: Iterable[int]) -> str:
    """A shard's own metric stands in where the whole tensor's is not known, under a tag that says so."""
    rank_list = ", ".join(str(int(rank)) for rank in ranks) or "NULL"
    return f"""
    SELECT concat_ws('-', nullif(world, 'default'), 'rank' || rank) AS folder, step, tag, value
    FROM (
        SELECT world, rank, step,
            concat(concat_ws('_', if(tensor = 'state', slot, tensor), metric), if(value IS NULL, '_of_shard', ''), '/',
                concat_ws(':', name, if(tensor = 'state', NULL, nullif(slot, '')))) AS tag,
            coalesce(value, local_value) AS value
        FROM series
        UNION ALL
        SELECT world, rank, step, concat('scalars/', name), value FROM scalars WHERE value IS NOT NULL
    )
    WHERE rank IN ({rank_list}) ORDER BY folder, step
    """


def write(series: pa.Table, folder: Path) -> list[Path]:
    """Write the result of `query`, and return the files' paths. A file that is there is replaced."""
    written = []
    for name, rows_of_rank in itertools.groupby(rows(series), _FOLDER):
        path = folder / name / EVENTS_NAME
        with atomic_write(path) as hidden:
            _write_events(rows_of_rank, hidden)
        written.append(path)
    return written


def _write_events(rows_of_rank: Iterable[tuple[Any, ...]], path: Path) -> None:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    now_s = time.time()
    writer = RecordWriter(str(path))
    writer.write(Event(wall_time=now_s, file_version="brain.Event:2").SerializeToString())
    for step, rows_of_step in itertools.groupby(rows_of_rank, _STEP):
        event = Event(wall_time=now_s, step=step)
        for _, _, tag, value in rows_of_step:
            event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    writer.close()
