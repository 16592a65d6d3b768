"""A file that is missing or damaged is named, and the rest of the run is read."""

import contextlib
import json
import os
import shutil

import pyarrow.parquet as pq
import pytest
from jobs import column
from journals import frame_starts, write_run

import probe
from probe.storage.journal import writer
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import parts, recovery
from probe.storage.remote.stores import Folder
from probe.utils.errors import DamagedFileError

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


@pytest.mark.parametrize("table", ["steps", "groups"])
def test_no_flipped_bit_in_a_footer_changes_what_is_read(root, table):
    def read():
        index = table == "steps" and parts.read_index(Folder(root), key)
        return index, [rows.to_pylist() for rows in parts.read_all(Folder(root), key, table)]

    (path,) = root.glob(f"{table}/*/*/rank=1/*.parquet")
    key, content = path.relative_to(root), path.read_bytes()
    expected = read()
    for at in range(len(content) - 8 - pq.read_metadata(path).serialized_size, len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 3]) + content[at + 1 :])
        with contextlib.suppress(DamagedFileError):
            assert read() == expected


def test_a_footer_of_many_row_groups_is_checked_whole(tmp_path, original):
    files = RankFiles(tmp_path, 0, "default", 1)
    key = files.keys.part("records", 0)
    (rows,) = parts.read_all(Folder(original), key, "records")
    part = parts.PartWriter(files, 0)
    for _ in range(64):
        part.add({"records": rows})
    part.finish()
    assert len(list(parts.read_all(Folder(tmp_path), key, "records"))) == 64
    length = pq.read_metadata(tmp_path / key).serialized_size
    assert length > 1 << 16
    content = bytearray((tmp_path / key).read_bytes())
    content[-length] ^= 1
    (tmp_path / key).write_bytes(content)
    with pytest.raises(DamagedFileError, match="its footer is corrupt"):
        parts.read_group(Folder(tmp_path), key, "records", 0)


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """The files of a rank with a segment for each of three steps, and a fourth from its close."""
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1)
    (files,) = write_run(tmp_path / "run", compact=False)
    assert files.journal_segments() == [0, 1, 2, 3] and probe.open(files.root).findings == []
    return files


def is_named_as_cut(path, root):
    return any(f"{path} is cut short" in finding.message for finding in probe.open(root).findings)


@pytest.mark.parametrize("segment", [0, 2, 3])
def test_a_segment_that_is_cut_between_two_frames_is_named(journal, segment):
    path = journal.segment(segment)
    content = path.read_bytes()
    for length in frame_starts(content):
        path.write_bytes(content[:length])
        assert is_named_as_cut(path, journal.root)


@pytest.mark.parametrize(("segment", "is_damage"), [(1, True), (3, False)])
def test_only_the_last_segment_of_a_killed_rank_may_lack_its_end(journal, segment, is_damage):
    path = journal.segment(segment)
    content = path.read_bytes()
    path.write_bytes(content[: frame_starts(content)[-1]])
    journal.manifest.unlink()
    recovery.finish_dead_rank(journal, Ending(state="stopped", time_ns=1), RankManifest(world_size=1))
    assert journal.journal_segments() == [segment] * is_damage
    assert is_named_as_cut(path, journal.root) == is_damage
    assert column(probe.open(journal.root), "SELECT step FROM records ORDER BY 1") == [0, 1, 2]


def test_a_segment_goes_on_until_its_end_can_be_written(tmp_path, monkeypatch):
    failures = [OSError("No space left on device")]
    write = os.pwrite

    def pwrite(descriptor, content, offset):
        if b'["end"]' in bytes(content) and failures:
            raise failures.pop()
        return write(descriptor, content, offset)

    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1)
    monkeypatch.setattr(os, "pwrite", pwrite)
    (files,) = write_run(tmp_path / "run", compact=False)
    run = probe.open(files.root)
    assert files.journal_segments() == [0, 1, 2] and "cut short" not in str(run)
    assert column(run, "SELECT step FROM records ORDER BY 1") == [0, 1, 2]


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
