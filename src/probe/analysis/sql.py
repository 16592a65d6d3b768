"""SQL over a run's tables."""

import re
from collections.abc import Callable

import duckdb
import pyarrow as pa

from probe.analysis.finding import Finding, findings_table
from probe.storage.reader.datasets import dataset
from probe.storage.reader.stored_run import StoredRun
from probe.storage.schema import FINDINGS, TABLES, with_partition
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
# `monitors`, with the whole tensor's figure beside each shard's. It is null if a shard is missing, or can't tell it.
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
# Each with the tables that it is made from.
_VIEWS = {
    "aligned": (_ALIGNED, {"collectives", "completions", "groups", "stacks"}),
    "series": (_SERIES, {"monitors", "placements"}),
}
VIEWS = (*TABLES, *_VIEWS, "findings")


def views() -> pa.Table:
    with duckdb.connect() as database:
        for table in TABLES:
            database.register(table, with_partition(table).empty_table())
        columns = {view: database.sql(text).columns for view, (text, _) in _VIEWS.items()}
    columns = {table: with_partition(table).names for table in TABLES} | columns | {"findings": FINDINGS.names}
    return pa.table({"view": list(columns), "columns": [", ".join(each) for each in columns.values()]})


def query(run: StoredRun, findings: Callable[[], list[Finding]], text: str) -> pa.Table:
    if not isinstance(text, str) or not text.strip():
        raise ProbeError(f"give a query, such as: SELECT * FROM records LIMIT 5. The views are {', '.join(VIEWS)}.")
    named = set(re.findall(r"\w+", text.lower()))
    wanted = named & _VIEWS.keys()
    named = named.union(*(_VIEWS[view][1] for view in wanted))
    with duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
    ) as database:
        for table in TABLES:
            database.register(
                table,
                dataset(run, table) if table in named or "tables" in named else with_partition(table).empty_table(),
            )
        if "findings" in named:
            database.register("findings", findings_table(findings()))
        try:
            for view in wanted:
                database.execute(f"CREATE VIEW {view} AS {_VIEWS[view][0]}")
            result = database.sql(text)
            return pa.table({}) if result is None else result.to_arrow_table()
        except duckdb.Error as error:
            raise ProbeError(f"{str(error).strip()}\nThe views are {', '.join(VIEWS)}.") from None
