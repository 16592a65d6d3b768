"""The monitors' series as TensorBoard event files, one folder for each rank."""

import itertools
import time
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from probe.storage.layout import appearing

EVENTS_NAME = "events.out.tfevents.0.probe"


def query(ranks: Iterable[int]) -> str:
    """A shard's own figure stands in where the whole's is not known, under a tag that says so."""
    return f"""
    SELECT concat_ws('-', nullif(world, 'default'), 'rank' || rank) AS folder, step,
        concat(concat_ws('_', if(tensor = 'state', slot, tensor), metric), if(value IS NULL, '_of_shard', ''), '/',
            concat_ws(':', name, if(tensor = 'state', NULL, nullif(slot, '')))) AS tag,
        coalesce(value, local_value) AS value
    FROM series WHERE rank IN ({", ".join(str(int(each)) for each in ranks) or "NULL"}) ORDER BY folder, step
    """


def write(series: pa.Table, folder: Path) -> list[Path]:
    """Of the result of `query`. A file that is there is replaced."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    written, now_s = [], time.time()
    batches = (
        zip(*(column.to_pylist() for column in batch.columns), strict=True) for batch in series.to_batches(50_000)
    )
    for name, of_rank in itertools.groupby(itertools.chain.from_iterable(batches), lambda row: row[0]):
        written.append(path := folder / name / EVENTS_NAME)
        with appearing(path) as hidden:
            writer = RecordWriter(str(hidden))
            writer.write(Event(wall_time=now_s, file_version="brain.Event:2").SerializeToString())
            for step, rows in itertools.groupby(of_rank, lambda row: row[1]):
                event = Event(wall_time=now_s, step=step)
                for _, _, tag, value in rows:
                    event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())
            writer.close()
    return written
