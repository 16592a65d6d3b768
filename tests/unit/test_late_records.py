"""A rank that dies, or fails to write, before all records of its last steps are in its journal."""

import errno
import os

import pytest
from journals import write_step
from run_builder import summary
from simulated_training import NAN, Training

from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.journal.writer import Journal
from probe.storage.layout import RankFiles

SIGNALS = ["gradients", "weights"]


class Device:
    """Holds one page of records for each request."""

    def __init__(self):
        self.num_requested = 0
        self.num_collected = 0
        self.lost = set()

    def request(self):
        self.num_requested += 1
        return [self.num_requested]

    def has_collected(self, pages):
        return max(pages) <= self.num_collected

    def has_lost(self, pages):
        return bool(self.lost.intersection(pages))

    def finish(self):
        self.num_collected = self.num_requested


@pytest.fixture
def journal(tmp_path):
    journal = Journal()
    journal.open(RankFiles(tmp_path, 0, "default", 0))
    journal.late = Device()
    return journal


def train(journal, step):
    journal.row("scalars", time_ns=0, name="step", value=step)
    end = journal.next_seq()
    journal.add_coverage(end, step, SIGNALS)
    journal.end_step(end, step, time_ns=0, ended_by="update")


def left_by_a_kill(journal, table, column):
    """As pairs of the step and the column."""
    journal.flush()
    with journal.files.segment(0).open("rb") as file:
        rows = SegmentDecoder().read(file, to_the_end=True)[table].to_pylist()
    return [(row["step"], row[column]) for row in rows]


@pytest.mark.parametrize("has_stalled", [False, True])
def test_a_step_has_its_signals_only_once_its_records_have_come(journal, has_stalled):
    train(journal, 0)
    journal.late.finish()
    train(journal, 1)
    train(journal, 2)
    if has_stalled:
        journal.commit(journal.next_seq(), 3, 3, is_urgent=True)
    assert left_by_a_kill(journal, "coverage", "signals") == [(0, SIGNALS), (1, []), (2, [])]
    journal.late.finish()
    assert left_by_a_kill(journal, "coverage", "signals") == [(0, SIGNALS), (1, SIGNALS), (2, SIGNALS)]


def test_rows_keep_their_steps_though_the_commits_were_never_written(journal):
    train(journal, 0)
    train(journal, 1)
    journal.row("scalars", time_ns=0, name="step", value=2)
    assert left_by_a_kill(journal, "scalars", "value") == [(0, 0), (1, 1), (2, 2)]


def test_the_live_stream_gets_one_row_of_coverage_with_the_commit(journal):
    decoder = SegmentDecoder()
    train(journal, 0)
    journal.flush()
    with journal.files.segment(0).open("rb") as file:
        assert decoder.read(file, to_the_end=False) == {}
        journal.late.finish()
        journal.flush()
        assert decoder.read(file, to_the_end=False)["coverage"]["signals"].to_pylist() == [SIGNALS]


def test_a_copy_that_failed_takes_the_signals_away(journal):
    journal.late.lost = {1}
    train(journal, 0)
    train(journal, 1)
    journal.late.finish()
    assert left_by_a_kill(journal, "coverage", "signals") == [(0, []), (1, SIGNALS)]


def test_a_write_that_failed_takes_the_signals_away(journal, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    journal.late = None
    write_step(journal, 0, loss=1.0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full_disk)
        write_step(journal, 1, loss=1.0)
    # It was open when the write failed.
    train(journal, 2)
    train(journal, 3)
    assert left_by_a_kill(journal, "coverage", "signals")[1:] == [(1, []), (2, []), (3, SIGNALS)]


@pytest.mark.parametrize("first_lost", ["grad", "updated"])
def test_a_step_without_signals_shows_no_skipped_update(first_lost):
    job = Training(3)
    job.train(3)
    killed = job.ranks[1]
    records = killed.rows["records"]
    cut = next(index for index, row in enumerate(records) if (row["step"], row["role"]) == (2, first_lost))
    del records[cut:]
    killed.rows["coverage"][-1]["signals"] = []
    killed.end("died", signal="SIGABRT")
    assert [summary(finding) for finding in job.open().findings] == [("crash", "error", 3, [1])]


def test_a_nan_that_the_loss_left_out_is_no_overflow_in_a_step_that_was_cut_short():
    job = Training()
    job.train(2)
    job.step({0: {"fc2.output": NAN, "loss": {"num_nan": 0}}})
    (killed,) = job.ranks
    loss = [row for row in killed.rows["records"] if row["role"] == "loss"][-1]
    for rows in killed.rows.values():
        rows[:] = [row for row in rows if row["seq"] <= loss["seq"]]
    killed.end("died", signal="SIGABRT")
    assert [summary(finding) for finding in job.open().findings] == [("crash", "error", 2, [0])]
