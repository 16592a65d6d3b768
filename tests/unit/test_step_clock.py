"""Where steps end and what they cover, from a clock that is told what a training would do."""

import pytest

from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.journal.writer import Journal
from probe.storage.layout import RankFiles
from probe.storage.signals import SIGNALS
from probe.worker_hooks.capture.step_clock import MIN_INFERENCE_STEPS, StepClock
from probe.worker_hooks.config import Capture
from probe.worker_hooks.coverage import Coverage
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.threads import Threads


class Job:
    """Each pass and update leaves a row, whose step shows where the ends were placed."""

    def __init__(self, folder, **options):
        capture = Capture(level="op", **options)
        self.files = RankFiles(folder, 0, "default", 0)
        self.journal = Journal(capture.first_step)
        self.journal.open(self.files)
        self.coverage = Coverage(self.journal, Policy(capture, self.journal.sites))
        self.clock = StepClock(
            self.journal, self.coverage, Diagnostics(self.journal, self.coverage), Threads(), capture.first_step
        )

    def forward(self, with_gradients=True):
        self.clock.forward("model", with_gradients=with_gradients)
        self._note(f"f{self.clock.microbatch}")

    def backward(self):
        self.clock.backward()
        self._note("b")

    def update(self, optimizer="u", skipped=False):
        self.clock.before_update(optimizer)
        self._note(optimizer)
        self.clock.after_update(optimizer, skipped=skipped)

    def train(self):
        self.forward()
        self.backward()
        self.update()

    def close(self):
        """Each step as text: its number, its work, and how it ended."""
        self.clock.close()
        self.journal.close()
        with self.files.segment(0).open("rb") as file:
            batch = SegmentDecoder().read(file, to_the_end=True)
        self.tables = {name: table.to_pylist() for name, table in batch.items()}
        steps = []
        for end in self.tables["steps"]:
            work = [row["name"] for row in self.tables["scalars"] if row["step"] == end["step"]]
            steps.append(" ".join([f"{end['step']}:", *work, end["ended_by"]]))
        return steps

    def missing(self):
        return [set(SIGNALS) - set(row["signals"]) for row in self.tables["coverage"]]

    def _note(self, name):
        self.journal.row("scalars", time_ns=0, name=name, value=0.0)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_an_update_ends_a_step_of_several_microbatches(tmp_path):
    job = Job(tmp_path, first_step=7)
    job.forward()
    job.backward()
    job.train()
    job.train()
    assert job.close() == ["7: f0 b f1 b u update", "8: f0 b u update", "9: exit"]
    assert [(row["step"], row["seq"]) for row in job.tables["coverage"]] == [
        (row["step"], row["seq"]) for row in job.tables["steps"]
    ]
    assert job.missing() == [set()] * 3


@pytest.mark.parametrize(
    ("skips", "ended_by"), [((True, True), "skip"), ((True, False), "update"), ((False, True), "update")]
)
def test_a_step_waits_for_each_optimizer(job, skips, ended_by):
    job.clock.expect("g")
    job.clock.expect("d")
    job.update("g", skips[0])
    job.update("d", skips[1])
    assert job.close() == [f"0: g d {ended_by}", "1: exit"]


def test_an_optimizer_that_never_runs_is_waited_for_once(job):
    job.clock.expect("idle")
    job.train()
    job.train()
    assert job.clock.step == 2
    assert job.close() == ["0: f0 b u update", "1: f1 b u update", "2: exit"]


def test_a_discard_ends_the_step_before_the_next_forward(job):
    job.forward()
    job.backward()
    job.forward()
    job.coverage.miss(("activations",))
    job.clock.discard()
    job.backward()
    job.update()
    assert job.close() == ["0: f0 b discard", "1: f1 b u update", "2: exit"]
    assert job.missing() == [set(), {"activations"}, set()]


def test_misses_on_both_sides_of_a_past_end_count_for_both_steps(job):
    job.clock.expect("idle")
    job.coverage.miss(("loss",))
    job.train()
    job.coverage.miss(("loss",))
    job.train()
    job.close()
    assert job.missing() == [{"loss"}, {"loss"}, set()]


def test_a_step_whose_first_rows_went_to_the_last_one_claims_nothing(job):
    job.forward()
    job.backward()
    job.forward()
    job.clock.commit_so_far()
    job.clock.discard()
    job.backward()
    job.update()
    assert job.close() == ["0: f0 b f1 discard", "1: b u update", "2: exit"]
    assert job.missing() == [set(), set(SIGNALS), set()]


def test_passes_before_the_first_backward_are_set_up(job):
    job.forward(with_gradients=False)
    job.forward(with_gradients=False)
    job.coverage.miss(("activations",))
    job.train()
    assert job.close() == ["0: f0 f0 f0 b u update", "1: exit"]
    assert job.missing() == [{"activations"}, set()]


def test_many_passes_without_a_backward_are_inference_steps(job):
    for number in range(MIN_INFERENCE_STEPS + 2):
        job.forward(with_gradients=False)
        if number == 3:
            job.coverage.miss(("activations",))
    assert job.close()[:-1] == [f"{step}: f0 inference" for step in range(MIN_INFERENCE_STEPS + 1)]
    assert [step for step, missing in enumerate(job.missing()) if missing] == [3]


def test_after_the_first_user_step_only_those_end_steps(job):
    job.train()
    job.clock.user_step()
    job.train()
    job.train()
    job.clock.user_step()
    job.forward()
    job.clock.user_step()
    assert job.close() == ["0: f0 b u update", "1: f0 b u f1 b u update", "2: f0 user", "3: exit"]


def test_held_updates_are_one(job):
    job.clock.hold()
    job.update()
    job.update()
    job.clock.release(has_advanced=True)
    job.clock.hold()
    job.clock.release(has_advanced=True)
    assert job.close() == ["0: u u update", "1: skip", "2: exit"]


def test_a_step_counts_as_dropped_only_if_no_engine_has_applied_its_update(job):
    for engine in ("actor", "critic"):
        job.clock.expect(engine)
    for dropping in (["actor", "critic"], ["actor"], ["critic"]):
        job.backward()
        for engine in ("actor", "critic"):
            job.clock.hold()
            job.clock.before_update(engine)
            if engine in dropping:
                job.clock.after_drop(engine)
            else:
                job.clock.after_update(engine, skipped=False)
            job.clock.release(has_advanced=True)
    assert job.close() == ["0: b discard", "1: b update", "2: b update", "3: exit"]


def test_what_the_background_thread_calls_never_waits_for_a_device(job):
    fetches = []
    job.clock.before_step_end(lambda: fetches.append(job.clock.step))
    job.forward(with_gradients=False)
    job.forward(with_gradients=False)
    job.clock.commit_now()
    job.train()
    assert job.close() == ["0: f0 inference", "1: f0 f0 b u update", "2: exit"]
    assert fetches == [1]


def test_a_failed_fetch_costs_its_own_step_all_signals(job):
    job.clock.before_step_end(lambda: 1 / job.clock.step)
    job.train()
    job.train()
    job.close()
    assert job.missing() == [set(SIGNALS), set(), set()]
    assert "ZeroDivisionError" in job.tables["events"][0]["data"]
