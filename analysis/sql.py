"""SQL over a run's tables."""

import re
from collections.abc import Callable

import duckdb
import pyarrow as pa

from probe.storage.datasets import dataset
from probe.storage.errors import ProbeError
from probe.storage.reader import StoredRun
from probe.storage.schema import TABLES

from .finding import Finding, findings_table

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
VIEWS = (*TABLES, "aligned", "findings")


def query(run: StoredRun, findings: Callable[[], list[Finding]], text: str) -> pa.Table:
    if not isinstance(text, str) or not text.strip():
        raise ProbeError(f"give a query, such as: SELECT * FROM records LIMIT 5. The views are {', '.join(VIEWS)}.")
    named = set(re.findall(r"\w+", text.lower()))
    if "aligned" in named:
        named |= {"collectives", "completions", "groups", "stacks"}
    with duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
    ) as database:
        for table, schema in TABLES.items():
            database.register(
                table, dataset(run, table) if table in named or "tables" in named else schema.empty_table()
            )
        if "findings" in named:
            database.register("findings", findings_table(findings()))
        try:
            if "aligned" in named:
                database.execute(f"CREATE VIEW aligned AS {_ALIGNED}")
            result = database.sql(text)
            return pa.table({}) if result is None else result.to_arrow_table()
        except duckdb.Error as error:
            raise ProbeError(f"{str(error).strip()}\nThe views are {', '.join(VIEWS)}.") from None
