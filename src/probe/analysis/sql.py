"""DuckDB SQL over a run: its tables, the views `aligned` and `series`, and its findings."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from probe.storage.reader.datasets import dataset
from probe.storage.reader.stored_run import StoredRun
from probe.storage.schema import FINDINGS, TABLES, WEIGHT_VERSIONS, with_partition
from probe.utils.errors import ProbeError

# One row per rank and call. Rows with the same `match` belong together.
_ALIGNED = """
WITH calls AS (
    SELECT c.* REPLACE (coalesce(c.peer, d.peer) AS peer), g.members, s.source, d.time_ns AS completed_ns, d.error
    FROM collectives c
    LEFT JOIN completions d ON (d.world, d.rank, d.call) = (c.world, c.rank, c.seq)
    LEFT JOIN groups g ON (g.world, g.rank, g."group") = (c.world, c.rank, c."group")
    LEFT JOIN stacks s ON (s.world, s.rank, s.stack) = (c.world, c.rank, c.stack)
), keyed AS (
    SELECT *, concat('group ', "group", ' ', CASE
        WHEN op IN ('send', 'recv') THEN concat(
            if(op = 'send', rank, peer), '>', if(op = 'send', peer, rank), ' tag ', tag, ' #',
            row_number() OVER (PARTITION BY world, rank, "group", op, peer, tag ORDER BY seq))
        ELSE concat('#', coalesce(group_seq, 0)) END) AS match
    FROM calls
)
SELECT match, count(*) OVER (PARTITION BY world, members, match) AS num_joined,
    if(op IN ('send', 'recv'), 2, len(members)) AS num_expected, * EXCLUDE (match)
FROM keyed
"""
# `monitors`, with the whole tensor's metric beside each shard's. It is null if a shard is missing, or can't tell it.
_SERIES = """
WITH placed AS (
    SELECT m.*, p.mesh_ranks, array_to_string(p.placements, ' ') AS kinds, len(p.mesh_ranks) AS size,
        list_product(list_transform(p.mesh_shape, lambda n, i: if(p.placements[i] = 'Replicate', n, 1))) AS copies
    FROM monitors m LEFT JOIN placements p USING (attempt, world, rank, placement)
), parts AS (
    SELECT world, step, name, tensor, slot, metric, mesh_ranks, CASE metric
        WHEN 'norm' THEN sqrt(sum(value * value / copies))
        WHEN 'zero_share' THEN sum(value * weight) / sum(weight)
        WHEN 'headroom_bits' THEN min(value)
        WHEN 'underflow_bits' THEN log2(sum(pow(2, least(value, 500) * 2) * weight) / sum(weight)) / 2
        WHEN 'update_ratio' THEN sqrt(sum(pow(value * weight, 2)) / sum(weight * weight))
    END AS whole
    FROM placed WHERE kinds LIKE '%Shard%' AND kinds NOT LIKE '%Partial%'
    GROUP BY world, step, name, tensor, slot, metric, mesh_ranks
), present AS (
    SELECT world, step, mesh_ranks, count(DISTINCT rank) = any_value(size) AS is_complete FROM placed
    WHERE mesh_ranks IS NOT NULL GROUP BY world, step, mesh_ranks
)
SELECT attempt, world, rank, step, name, tensor, slot, metric,
    CASE WHEN kinds LIKE '%Partial%' THEN NULL WHEN kinds LIKE '%Shard%' THEN if(is_complete, whole, NULL)
    ELSE value END AS value, value AS local_value
FROM placed LEFT JOIN parts USING (world, step, name, tensor, slot, metric, mesh_ranks)
LEFT JOIN present USING (world, step, mesh_ranks)
"""


class _View(NamedTuple):
    sql: str
    # Those that it is made from.
    tables: set[str]


_VIEWS = {
    "aligned": _View(_ALIGNED, {"collectives", "completions", "groups", "stacks"}),
    "series": _View(_SERIES, {"monitors", "placements"}),
}
# All that a query can select from.
VIEWS = (*TABLES, *_VIEWS, "findings", "weight_versions")
# A query neither downloads extensions nor sees Python's variables.
_CONFIG: dict[str, Any] = {"autoinstall_known_extensions": False, "python_enable_replacements": False}


def views() -> pa.Table:
    """The name and the columns of each of `VIEWS`."""
    columns = {table: with_partition(table).names for table in TABLES}
    with duckdb.connect() as database:
        for table in TABLES:
            database.register(table, with_partition(table).empty_table())
        for name, view in _VIEWS.items():
            columns[name] = database.sql(view.sql).columns
    columns["findings"] = FINDINGS.names
    columns["weight_versions"] = WEIGHT_VERSIONS.names
    return pa.table({"view": list(columns), "columns": [", ".join(names) for names in columns.values()]})


def query(run: StoredRun, judged: Mapping[str, Callable[[], pa.Table]], text: str) -> pa.Table:
    """Run the SQL in `text`. Only the tables that it names are opened, and only those of `judged` made."""
    if not isinstance(text, str) or not text.strip():
        raise ProbeError(f"give a query, such as: SELECT * FROM records LIMIT 5. The views are {', '.join(VIEWS)}.")
    words = set(re.findall(r"\w+", text.lower()))
    needed_tables = _tables_needed(words)
    with duckdb.connect(config=_CONFIG) as database:
        for table in TABLES:
            if table in needed_tables:
                database.register(table, dataset(run, table))
            else:
                database.register(table, with_partition(table).empty_table())
        for name in words & judged.keys():
            database.register(name, judged[name]())
        try:
            for name in words & _VIEWS.keys():
                database.execute(f"CREATE VIEW {name} AS {_VIEWS[name].sql}")
            result = database.sql(text)
            if result is None:  # a statement with no rows
                return pa.table({})
            return result.to_arrow_table()
        except duckdb.Error as error:
            raise ProbeError(f"{str(error).strip()}\nThe views are {', '.join(VIEWS)}.") from None


def _tables_needed(words: set[str]) -> set[str]:
    if "tables" in words:  # as in SHOW TABLES
        return set(TABLES)
    tables = words & TABLES.keys()
    for name in words & _VIEWS.keys():
        tables |= _VIEWS[name].tables
    return tables
