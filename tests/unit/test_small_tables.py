"""The tables `scalars` and `coverage`, on every way from the journal to a reader."""

import errno
import math
import os

import pyarrow as pa
import pytest
from jobs import column, rows
from journals import SIGNALS, write_run, write_step

import probe
from probe.storage import events, manifest
from probe.storage.journal import writer
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import compactor, recovery
from probe.storage.parquet.retention import Retention
from probe.storage.remote.stores import Folder
from probe.storage.remote.uploader import Uploader
from probe.storage.schema import TABLES


def assert_whole(root):
    run = probe.open(root)
    assert rows(run, "SELECT step, name, value FROM scalars ORDER BY seq") == [
        (0, "loss", 3.0),
        (1, "loss", 2.0),
        (2, "loss", 1.0),
    ]
    assert rows(run, "SELECT step, signals FROM coverage ORDER BY seq") == [(0, SIGNALS), (1, SIGNALS), (2, SIGNALS)]


@pytest.mark.parametrize("compact", [False, True])
def test_values_that_are_not_finite_survive(tmp_path, compact):
    losses = [math.nan, math.inf, -math.inf, 0.1, 5e-324, None]
    write_run(tmp_path, losses=losses, compact=compact)
    assert (tmp_path / "scalars").exists() == compact
    stored = column(probe.open(tmp_path), "SELECT value FROM scalars ORDER BY step")
    assert repr(stored) == repr(losses)


def test_an_upload_moves_them_out_of_the_spool(tmp_path):
    (files,) = write_run(tmp_path / "spool", compact=False)
    store = Folder(tmp_path / "run")
    manifest.create_run(store)
    uploader = Uploader(files, store)
    uploader.upload()
    assert_whole(store.path)
    compactor.compact_remaining(files)
    uploader.upload()
    uploader.clear()
    assert not list(store.path.rglob("*.journal"))
    assert_whole(store.path)
    assert not files.folder("scalars").exists() and not files.folder("coverage").exists()


def test_recovery_compacts_them_and_removes_their_unfinished_files(tmp_path):
    (files,) = write_run(tmp_path, compact=False)
    running = RankManifest(world_size=1)
    manifest.write_rank(files, running)
    for table in ("scalars", "coverage"):
        files.folder(table).mkdir(parents=True)
        (files.folder(table) / ".000000.parquet.unfinished").write_bytes(b"PAR1")
    recovery.finish_dead_rank(files, Ending(state="died", time_ns=1), running)
    assert not files.journal_segments() and not list(tmp_path.rglob("*.unfinished"))
    assert_whole(tmp_path)


def test_keep_steps_keeps_them_for_every_step(tmp_path):
    (files,) = write_run(tmp_path, losses=[1.0] * 20, compact=False)
    batch = compactor.decode(files, 0)
    retention = Retention(num_steps=2, first_step=0)
    assert retention.look_at(batch) == 19
    kept = retention.select(batch, judged_step=20)
    assert kept["records"]["step"].to_pylist() == [0, 1, 18, 19]
    assert kept["scalars"]["step"].to_pylist() == kept["coverage"]["step"].to_pylist() == list(range(20))


@pytest.mark.parametrize("loses_a_step", [False, True])
def test_a_failed_write_drops_scalars_and_keeps_the_journal_open(tmp_path, monkeypatch, loses_a_step):
    def full_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "MAX_KEPT_ENTRIES", 10)
    journal = writer.Journal()
    journal.open(RankFiles(tmp_path, 0, "default", 0))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full_disk)
        if loses_a_step:
            write_step(journal, 0, 2.0)
        for _ in range(50):
            journal.row("scalars", time_ns=0, name="lost", value=0.0)
        journal.flush()
    write_step(journal, 1, 1.0)
    journal.close()

    batch = compactor.decode(journal.files, 0)
    assert batch["scalars"]["value"].to_pylist() == [1.0]
    assert batch["coverage"]["step"].to_pylist() == ([0, 1] if loses_a_step else [1])
    (row,) = batch["events"].to_pylist()
    assert events.parse(row["kind"], row["data"]) == events.Gap(
        reason="the journal could not be written: No space left on device",
        num_records=int(loses_a_step),
        lost_collectives=loses_a_step,
    )


def test_a_step_that_goes_on_in_the_next_segment_is_no_new_trouble():
    def records(*rows):
        columns = [{"step": step, "name": name, "role": "updated", "num_nan": 1, "num_inf": 0} for step, name in rows]
        return {"records": pa.Table.from_pylist(columns, TABLES["records"])}

    retention = Retention(1, 0)
    retention.look_at(records(*((step, name) for step in range(20, 50) for name in "ab"), (50, "a")))
    retention.look_at(records((50, "b"), (51, "a"), (51, "b")))
    kept = retention.select(records(*((step, "a") for step in range(10, 52))), judged_step=52)
    assert kept["records"]["step"].to_pylist() == [*range(12, 23), 51]
