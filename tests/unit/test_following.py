"""The incremental reader: each row once, at a cost that does not grow, and the same verdict after a pause."""

import os
import random
import subprocess
import sys
from collections import Counter

import pytest
from commands import command
from journals import write_step
from run_builder import RunBuilder
from simulated_training import NAN, OTHER_BITS, Training

import probe
from probe.analysis import saved_state
from probe.live.world_follower import WorldFollower
from probe.storage import manifest
from probe.storage.journal import writer
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import compactor, parts
from probe.storage.reader import tail
from probe.storage.reader.segments import Segments
from probe.storage.reader.stored_run import StoredRun
from probe.storage.remote.stores import Folder, Remote
from probe.storage.remote.uploader import Uploader


class Job:
    """One rank that writes a journal of small segments, and compacts them when it is told to."""

    def __init__(self, root, number=0, world_size=1):
        manifest.create_run(Folder(root))
        self.files = RankFiles(root, 0, "default", number)
        self.manifest = RankManifest(world_size=world_size)
        manifest.write_rank(self.files, self.manifest)
        self.journal = writer.Journal()
        self.journal.open(self.files)
        self.journal.row("groups", group="0", members=list(range(world_size)))
        self.step = 0
        self._compactor = compactor.Compactor(self.files)
        self._num_compacted = 0

    def train(self, num_steps):
        for _ in range(num_steps):
            write_step(self.journal, self.step, 1.0)
            self.step += 1

    def compact(self):
        for segment in range(self._num_compacted, self.journal.segment):
            self._compactor.add(segment)
        self._num_compacted = self.journal.segment

    def end(self):
        self.journal.close()
        self.manifest.ending = Ending(state="returned", time_ns=1)
        manifest.write_rank(self.files, self.manifest)
        self.compact()
        self._compactor.finish()


@pytest.fixture(autouse=True)
def small_segments(monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 3000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def rows_in(segments):
    found = Counter()
    for segment in segments:
        assert segment.damage == []
        for table, rows in segment.batch.items():
            if table != "coverage":
                found.update(
                    (table, *key) for key in zip(rows["step"].to_pylist(), rows["seq"].to_pylist(), strict=True)
                )
    return found


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_uploaded", [False, True])
def test_each_row_comes_once_however_writing_compacting_and_reading_alternate(tmp_path, seed, is_uploaded):
    job, place, found, chance = Job(tmp_path / "run"), tail.Tail(), Counter(), random.Random(seed)
    store = Remote(f"file://{tmp_path}/store") if is_uploaded else Folder(tmp_path / "run")
    upload = Uploader(job.files, store).upload if is_uploaded else lambda: None

    def segments():
        return Segments([store], job.files.keys, is_finished=False, expected=0)

    def look(to_the_end=False):
        found.update(rows_in(place.new_rows(segments(), to_the_end=to_the_end)))

    for _ in range(60):
        chance.choice([lambda: job.train(chance.choice([1, 1, 2, 12])), job.compact, upload, look])()
    upload(), look()
    assert sum(table == "steps" for table, *_ in found) == job.step
    job.end(), upload(), look(to_the_end=True)
    assert found == rows_in(segments())


def test_a_look_reads_no_more_late_in_a_run_than_early(tmp_path, monkeypatch):
    def look():
        job.train(1)
        touched.clear()
        status = follower.look(StoredRun(Folder(tmp_path / "run")))
        assert status.judged_step == job.step
        return len(touched)

    def counted(method):
        return lambda *args: touched.append(args) or method(*args)

    job, follower, touched = Job(tmp_path / "run"), WorldFollower("default"), []
    for name in ("open", "names"):
        monkeypatch.setattr(Folder, name, counted(getattr(Folder, name)))
    early = max(look() for _ in range(12))
    job.train(400), job.compact(), look()
    assert max(look() for _ in range(12)) <= early


def test_a_store_that_is_down_for_a_while_loses_nothing(tmp_path):
    job, follower = Job(tmp_path / "run"), WorldFollower("default")
    job.train(20), job.compact()
    part = job.files.part("records", 0)
    part.rename(tmp_path / "away")
    assert follower.look(StoredRun(Folder(tmp_path / "run"))).findings == []
    (tmp_path / "away").rename(part)
    status = follower.look(StoredRun(Folder(tmp_path / "run")))
    assert (status.judged_step, status.findings) == (20, [])


def test_a_rank_that_turns_up_after_it_was_given_up_is_judged_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr("probe.live.world_follower.AWAIT_RANKS_S", 0)
    follower = WorldFollower("default")
    Job(tmp_path / "run", 0, 2).train(5)
    assert follower.look(StoredRun(Folder(tmp_path / "run"))).judged_step == 5
    Job(tmp_path / "run", 1, 2).train(5)
    status = follower.look(StoredRun(Folder(tmp_path / "run")))
    assert (status.judged_step, status.num_records, status.findings) == (5, 10, [])


@pytest.mark.parametrize(("earlier_s", "now_s", "is_told"), [(None, 8, True), (16, 32, False), (16, 64, True)])
def test_a_wait_like_one_that_the_job_came_through_is_not_told(monkeypatch, earlier_s, now_s, is_told):
    monkeypatch.setattr("probe.live.world_follower.DEADLOCK_HOLDS_FOR_S", 0)
    job = RunBuilder(2)
    busy, waiting = job.ranks
    if earlier_s:
        waiting.stall(call := waiting.issue("all_reduce"), for_s=earlier_s)
        waiting.complete(call), busy.collective("all_reduce")
    waiting.end_step(), busy.end_step()
    waiting.stall(waiting.issue("all_reduce"), for_s=now_s), busy.stall(for_s=now_s)
    follower = WorldFollower("default")
    status = follower.look(StoredRun(Folder(job.write())))

    def has_warning(findings):
        return any((finding.kind, finding.severity) == ("hang", "warning") for finding in findings)

    assert has_warning(status.findings) and has_warning(follower.certain(status)) == is_told


FIRST_CHECK = """
import sys
from probe import cli
from probe.analysis import saved_state
saved_state.MIN_WORK_S = 0
cli.main()
"""


def append_part(job, folder, first_segment, first_seqs):
    for rank in job.ranks:
        for rows in rank.rows.values():
            rows[:] = [row for row in rows if row["seq"] >= first_seqs[rank.number]]
        files = RankFiles(folder, 0, "default", rank.number)
        part = parts.PartWriter(files, first_segment)
        part.add(next(rank.batches()))
        part.finish()
        own = manifest.read_rank(Folder(folder), files)
        manifest.write_rank(files, own.model_copy(update={"ending": rank.ending, "num_segments": first_segment + 1}))


@pytest.mark.parametrize("fault", [{"fc1.output": NAN}, {"fc2.updated": OTHER_BITS}])
def test_a_check_goes_on_in_another_process_from_where_the_last_got_to(fault, monkeypatch):
    job = Training(3, monitors={"every": 1})
    job.train(12)
    for rank in job.ranks:
        rank.ending = Ending()
    folder = job.write()
    first_seqs = [rank._next_seq for rank in job.ranks]
    first = [sys.executable, "-c", FIRST_CHECK, "check", folder]
    assert subprocess.run(first, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True).returncode == 0

    job.step({1: fault}), job.train(2)
    for rank in job.ranks:
        rank.end("returned")
    append_part(job, folder, 1, first_seqs)
    expected, read, read_group = probe.open(folder), [], parts.read_group
    assert (expected.findings[0].step, expected.findings[0].ranks) == (12, [1])
    monkeypatch.setattr(
        parts, "read_group", lambda store, key, *more: read.append(key) or read_group(store, key, *more)
    )
    assert command("check", folder).stdout == f"{expected}\n"
    assert {key.name for key in read if key.parts[0] == "steps"} == {"000001.parquet"}


def test_a_saved_state_is_not_taken_if_others_can_write_it_or_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_state, "MIN_WORK_S", 0)
    job = Training(2)
    job.train(3)
    folder = job.write()
    expected = command("check", folder).stdout
    (saved,) = (tmp_path / "cache/probe/checks").iterdir()
    run = StoredRun(Folder(folder))
    assert saved_state.load(run, "default") is not None and str(folder).encode() not in saved.read_bytes()
    saved.chmod(0o666)
    assert saved_state.load(run, "default") is None
    saved.chmod(0o600)
    saved.write_bytes(saved.read_bytes()[:-50])
    assert command("check", folder).stdout == expected
