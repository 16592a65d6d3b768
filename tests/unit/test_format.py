"""Stored runs of each format version open whole. Their files and these values must never change.

`format-1` has two attempts of a DDP job. The first was killed, and is partly journal. The second overflowed.
"""

from pathlib import Path

import pytest
from jobs import rows, verdict

import probe

ROOT = Path(__file__).parents[1] / "fixtures" / "format-1"
TABLES = ("records", "calls", "collectives", "completions", "groups", "placements")
TABLES += ("modules", "stacks", "tensors", "events", "steps")
CHECKSUM = """
SELECT bit_xor(hash), sum(seq), sum(num_nan), round(sum(norm), 3), round(sum(sketch[3]), 3), count(DISTINCT name)
FROM records
"""


@pytest.mark.parametrize(
    ("attempt", "found", "counts", "checksum"),
    [
        (
            0,
            ("crash", 2, [1]),
            [196, 48, 15, 15, 2, 2, 8, 22, 2, 2, 5],
            (18072720060587389376, 16843, 0, 386.383, 37.558, 13),
        ),
        (
            1,
            ("overflow", 2, [1]),
            [250, 56, 16, 16, 2, 2, 8, 22, 2, 2, 8],
            (13090852186351677888, 25695, 2985, 395.07, 38.571, 13),
        ),
    ],
)
def test_format_1(attempt, found, counts, checksum):
    run = probe.open(ROOT, attempt=attempt)
    assert verdict(run) == found and len(run.findings) == 1
    assert [run.sql(f"SELECT * FROM {table}").num_rows for table in TABLES] == counts
    assert rows(run, CHECKSUM) == [checksum]
    assert run.tensor("sharded", rank=1).tolist() == [2.0, 3.0]
