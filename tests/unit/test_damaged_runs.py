"""A file that is missing or damaged is named, and the rest of the run is read."""

import json
import shutil

import pytest
from jobs import column
from journals import write_run

import probe

TABLES = ["records", "calls", "steps", "modules", "stacks", "groups", "collectives", "completions"]
TABLES += ["scalars", "coverage"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("two-ranks")
    write_run(root, num_ranks=2)
    assert probe.open(root).findings == []
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_damaged_part_is_named_and_the_rest_is_read(root, table, damage):
    (path,) = root.glob(f"{table}/*/*/rank=1/*.parquet")
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:200])
    run = probe.open(root)
    gaps = [finding.message for finding in run.findings if finding.kind == "missing_records"]
    assert run.ok and str(path) in gaps[0]
    assert 0 in column(run, "SELECT DISTINCT rank FROM records")


def test_a_rank_that_left_nothing_is_named(root):
    next(root.glob("manifest/*/*/rank=1.json")).unlink()
    (finding,) = probe.open(root).findings
    assert (finding.kind, finding.severity, finding.ranks) == ("missing_records", "warning", [1])


def test_what_is_no_run_or_a_newer_one_is_refused(root):
    with pytest.raises(probe.ProbeError, match="is not a folder"):
        probe.open(root / "nowhere")
    path = root / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(probe.ProbeError, match="Upgrade rankprobe"):
        probe.open(root)
