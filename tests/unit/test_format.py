"""Stored runs of each format version open whole. Their files and these values must never change.

`format-1` has two attempts of a DDP job. The first was killed, and is partly journal. The second overflowed.
`format-2` is alike, and has logged numbers, a user's check, and an update under `probe.pause()` in step 1.
`format-2-journal` is a finished rank whose segments have their ends, and whose first part has checksums in its footers.
`format-2-auto` is an RL job at level `auto`, with a watcher. One sync leaves out a layer, and a bad batch is replayed.
"""

import json
import shutil
from pathlib import Path

import pytest
from jobs import column, rows, verdict
from journals import write_run

import probe
from probe.storage import manifest, orders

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
    assert verdict(run) == found and [finding.kind for finding in run.findings[1:]] == ["restart"] * attempt
    assert [run.sql(f"SELECT * FROM {table}").num_rows for table in TABLES] == counts
    assert rows(run, CHECKSUM) == [checksum]
    assert run.tensor("sharded", rank=1).tolist() == [2.0, 3.0]


@pytest.mark.parametrize(
    ("attempt", "counts", "checksum"),
    [
        (0, [104, 38, 18, 18, 2, 0, 6, 18, 0, 8, 4, 8, 4], (625323266868523819, 6062, 0, 283.299, 18.508, 10)),
        (1, [198, 66, 26, 26, 2, 0, 6, 18, 0, 4, 10, 16, 10], (14859008723530686239, 18854, 225, 425.931, 18.869, 10)),
    ],
)
def test_format_2_has_all_its_rows(attempt, counts, checksum):
    run = probe.open(ROOT.with_name("format-2"), attempt=attempt)
    assert [run.sql(f"SELECT * FROM {table}").num_rows for table in (*TABLES, "scalars", "coverage")] == counts
    assert rows(run, CHECKSUM) == [checksum]
    assert column(run, "SELECT value FROM scalars WHERE name = 'kl' AND step = 1 ORDER BY rank") == [0, 1]
    assert column(run, "SELECT DISTINCT step FROM coverage WHERE NOT list_contains(signals, 'weights')") == [1]


def test_format_2_has_the_findings_of_its_check():
    run = probe.open(ROOT.with_name("format-2"))
    overflow, own, _restart = run.findings
    assert (overflow.kind, overflow.step, overflow.ranks) == ("overflow", 3, [1])
    assert own == probe.Finding("kl", "warning", 3, [1], "", None, "kl is 3\ntry: lower the rate", {"kl": 3})
    killed = probe.open(ROOT.with_name("format-2"), attempt=0)
    assert ("missing_records", "KlLimit") in [(finding.kind, finding.where) for finding in killed.findings]


def test_format_2_has_a_journal_that_is_known_to_be_whole(tmp_path):
    root = shutil.copytree(ROOT.with_name("format-2-journal"), tmp_path / "run")
    run = probe.open(root)
    assert run.findings == [] and rows(run, "SELECT step, value FROM scalars ORDER BY 1") == [(0, 3), (1, 2), (2, 1)]
    max(root.glob("journal/*/*/*/*")).write_bytes(b"")
    assert "000003.journal is cut short" in str(probe.open(root))


def test_format_2_has_replays_timings_and_weight_logs():
    run = probe.open(ROOT.with_name("format-2-auto"))
    counts = [run.sql(f"SELECT * FROM {table}").num_rows for table in (*TABLES, "monitors", "timings", "coverage")]
    assert counts == [423, 119, 24, 24, 2, 0, 12, 22, 5, 18, 23, 332, 12, 23]
    query = "SELECT bit_xor(hash), sum(seq), sum(num_nan), count_if(requires_grad) FROM records"
    assert rows(run, query) == [(90699547596941950, 66389, 473, 144)]
    overflow, stale, *infos = run.findings
    assert (overflow.step, overflow.ranks, overflow.where) == (6, [1], "aten.log (Net, train.py:16)")
    assert overflow.evidence["replay"]["samples"] == [2] and run.batch()["input.0"][2].tolist() == [-1] * 4
    assert (stale.kind, stale.step, stale.evidence["names"]) == ("stale_weights", 3, ["Net.blocks.1.weight"])
    assert [info.kind for info in infos] == ["log_probs", "weight_sync"]
    assert column(run, "SELECT version FROM weight_versions WHERE role = 'copy' ORDER BY time_ns") == list(range(7))
    assert orders.read(run._stored.store, 0, "trainer").errors[0].step == 6


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("attempt", [0, 1])
def test_format_1_has_the_newer_tables_empty_and_is_not_changed_by_reading(tmp_path, attempt):
    root = shutil.copytree(ROOT, tmp_path / "run")
    run = probe.open(root, attempt=attempt)
    assert rows(run, "SELECT name, value FROM scalars") == rows(run, "SELECT signals FROM coverage") == []
    assert rows(run, "SELECT DISTINCT requires_grad FROM records") == [(None,)]
    assert len(run.findings) == 1 + attempt
    assert contents(root) == contents(ROOT)


def test_a_new_attempt_raises_the_version_of_an_old_run(tmp_path, monkeypatch):
    root = shutil.copytree(ROOT, tmp_path / "run")
    write_run(root, num_ranks=2)

    before, after = contents(ROOT), contents(root)
    old_header = json.loads(before.pop(Path("manifest.json")))
    assert json.loads(after[Path("manifest.json")]) == old_header | {"format_version": 2}
    assert before.items() <= after.items()

    latest = probe.open(root)
    assert latest.findings == [] and column(latest, "SELECT DISTINCT attempt FROM scalars") == [2]
    assert verdict(probe.open(root, attempt=0)) == ("crash", 2, [1])
    assert verdict(probe.open(root, attempt=1)) == ("overflow", 2, [1])

    monkeypatch.setattr(manifest, "FORMAT_VERSION", 1)
    with pytest.raises(probe.ProbeError, match="has format version 2, and this probe reads up to 1"):
        probe.open(root)


def test_nothing_is_added_to_an_old_run_whose_version_cannot_be_raised(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError("read-only")

    root = shutil.copytree(ROOT, tmp_path / "run")
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(PermissionError):
        write_run(root)
    assert contents(root) == contents(ROOT)
