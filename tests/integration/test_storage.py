"""Nothing that was journalled is lost, and what is missing is said."""

import errno
import itertools
import json
import os
import signal
import time

import pytest
from forked import run_ranks
from jobs import batch, column, loop, rows, seeded, verdict
from journals import frame_starts

import probe
from probe.storage import manifest
from probe.storage.journal import writer
from probe.storage.parquet import compactor
from probe.worker_hooks import session

STEPS = "SELECT DISTINCT step FROM records WHERE role = 'updated' ORDER BY 1"
ALL = "SELECT step, name, role, hash FROM records ORDER BY seq"


@pytest.fixture
def unsealed(record, monkeypatch):
    """A run of three steps that is still only a journal."""
    with monkeypatch.context() as patch:
        patch.setattr(compactor.Compactor, "add", lambda *args: None)
        return record(loop)


def gaps(run):
    return [finding.message for finding in run.findings if finding.kind == "missing_records"]


def test_a_journal_reads_like_its_parquet(record, unsealed):
    assert not (unsealed.path / "records").exists()
    assert rows(unsealed, ALL) == rows(record(loop), ALL)


def test_small_segments_hold_the_same_rows(record, monkeypatch):
    expected = rows(record(lambda: loop(num_steps=9)), ALL)
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 15_000)
    run = record(lambda: loop(num_steps=9))
    assert len(list(run.path.glob("records/**/*.parquet"))) > 3
    assert rows(run, ALL) == expected and run.findings == []
    next(run.path.glob("steps/**/000001.parquet")).unlink()
    assert "000001" in gaps(probe.open(run.path))[0]


def test_a_journal_cut_anywhere_keeps_its_whole_steps(unsealed):
    (path,) = unsealed.path.glob("journal/**/*.journal")
    content, everything, counts = path.read_bytes(), rows(unsealed, ALL), []
    for length in sorted({*range(1, len(content), len(content) // 23), *frame_starts(content)}):
        path.write_bytes(content[:length])
        run = probe.open(unsealed.path)
        kept = rows(run, ALL)
        assert kept == everything[: len(kept)]
        assert any("cut short" in gap for gap in gaps(run))
        assert ("what was recorded" if kept else "no verdict") in str(run)
        counts.append(len(column(run, STEPS)))
    assert counts == sorted(counts) and {0, 1, 2} <= set(counts)


def test_a_flipped_bit_in_a_journal_is_noticed(unsealed):
    (path,) = unsealed.path.glob("journal/**/*.journal")
    content = bytearray(path.read_bytes())
    content[-1] ^= 1  # in the last frame, wherever the others end
    path.write_bytes(content)
    run = probe.open(unsealed.path)
    assert "corrupt" in gaps(run)[0] and 0 in column(run, STEPS)


def test_the_nth_write_fails_for_every_n(tmp_path, monkeypatch):
    expected, write = loop().fc1.weight, os.pwrite
    for failing in itertools.count():
        calls = itertools.count()

        def pwrite(descriptor, content, offset, calls=calls, failing=failing):
            if next(calls) == failing:
                write(descriptor, content[:10], offset)
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(descriptor, content, offset)

        monkeypatch.setattr(os, "pwrite", pwrite)
        with probe.attach(tmp_path / str(failing)):
            assert loop().fc1.weight.equal(expected)
        run = probe.open(tmp_path / str(failing))
        if next(calls) <= failing:
            break
        assert run.ok and "No space left" in gaps(run)[0]
        assert len(column(run, STEPS)) >= 2
    assert failing >= 3 and run.findings == []


def test_a_second_start_opens_a_new_attempt(tmp_path):
    for num_steps in (2, 3):
        with probe.attach(tmp_path):
            loop(num_steps=num_steps)
    assert column(probe.open(tmp_path), STEPS) == [0, 1, 2]
    assert column(probe.open(tmp_path, attempt=0), STEPS) == [0, 1]


def test_a_running_job_can_be_opened(tmp_path):
    with probe.attach(tmp_path):
        loop()
        run = probe.open(tmp_path)
        assert column(run, STEPS) == [0, 1, 2] and "still running" in str(run)


def test_a_rank_keeps_giving_signs_of_life(tmp_path, monkeypatch):
    def signs():
        return json.loads(next(tmp_path.glob("manifest/*/*/rank=0.json")).read_text())["alive_ns"]

    monkeypatch.setattr(manifest, "HEARTBEAT_S", 0)
    with probe.attach(tmp_path):
        loop()
        first = signs()
        while signs() == first:
            time.sleep(0.05)
    assert signs() > first


def test_a_lone_process_that_is_killed_in_its_first_step_leaves_its_rows(tmp_path):
    def train():
        seeded()(batch(0))
        session.current.recorder.journal.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(train, None, tmp_path / "run", may_fail=True)
    run = probe.open(tmp_path / "run")
    assert column(run, "SELECT count(*) FROM calls WHERE name = 'Net.fc2'") == [1]
    assert verdict(run) == ("crash", 0, [0])
    with probe.attach(tmp_path / "run"):
        loop()
    assert probe.open(tmp_path / "run").ok
