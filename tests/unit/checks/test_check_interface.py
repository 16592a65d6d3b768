"""`probe.Check`: what a user's check is given, and what becomes of its findings and of its failures."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from run_builder import RunBuilder, summary
from simulated_training import NAN, Training

import probe
from probe.analysis.diagnosis import Diagnosis
from probe.checks import registry

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1"
BUILT_IN = [type(check) for check in registry.built_in_checks()]


class Keeps(probe.Check):
    def __init__(self):
        self.steps = []

    def update(self, step):
        self.steps.append(step)


class Yields(probe.Check):
    def __init__(self, *findings):
        self.findings = findings

    def update(self, step):
        yield from self.findings


def finding(severity="warning", **fields):
    return probe.Finding.create("mine", severity, "my headline", **fields)


def trained(num_steps=3, num_ranks=2, **options):
    job = Training(num_ranks, **options)
    job.train(num_steps)
    return job


def test_a_check_gets_each_step_with_the_rows_of_all_ranks():
    job = Training(2)
    for step in range(12):
        for rank in job.ranks:
            rank.log(reward=10 * step + rank.number)
        job.step()
    check = Keeps()
    run = job.open(checks=[check])

    assert run.findings == []
    assert [(step.number, step.ranks) for step in check.steps] == [(number, [0, 1]) for number in range(12)]
    step = check.steps[1]
    assert step.scalars().select(["rank", "name", "value"]).to_pylist() == [
        {"rank": 0, "name": "reward", "value": 10.0},
        {"rank": 1, "name": "reward", "value": 11.0},
    ]
    stored = run.sql("SELECT * EXCLUDE (sketch, attempt, world) FROM records WHERE step = 1 ORDER BY rank, seq")
    assert step.records().to_pylist() == stored.to_pylist()


def test_a_step_without_rows_has_empty_tables_and_the_empty_end_is_left_out():
    job = RunBuilder()
    job.ranks[0].end_step("user")
    job.ranks[0].end_step("exit")
    check = Keeps()
    assert job.open(checks=[check]).ok
    (step,) = check.steps
    assert step.records().num_rows == step.scalars().num_rows == 0
    assert {"rank", "norm"} <= set(step.records().column_names)
    assert {"rank", "name", "value"} <= set(step.scalars().column_names)


def test_what_is_logged_after_the_last_update_reaches_the_check():
    job = trained(num_steps=1, num_ranks=1)
    job.ranks[0].log(accuracy=0.5)
    job.ranks[0].end_step("exit")
    check = Keeps()
    assert job.open(checks=[check]).ok
    assert [step.scalars()["value"].to_pylist() for step in check.steps] == [[], [0.5]]


def test_findings_of_update_and_finish_are_ranked_with_the_built_in_ones():
    class Mine(probe.Check):
        def update(self, step):
            if step.number == 3:
                yield finding("error", step=3)

        def finish(self):
            yield probe.Finding("last", "warning", None, [], "", None, "first line\nsecond line")

    job = trained(2)
    job.step({1: {"fc1.output": NAN}})
    job.step()
    findings = job.open(checks=[Mine]).findings
    assert [found.kind for found in findings] == ["overflow", "mine", "last"]
    assert findings[2].message == "first line\nsecond line"


@pytest.mark.parametrize(("severity", "is_ok"), [("error", False), ("warning", True), ("info", True)])
def test_only_an_error_fails_the_run(severity, is_ok):
    assert trained(1).open(checks=[Yields(finding(severity))]).ok == is_ok


def test_values_of_numpy_and_pyarrow_become_plain():
    class Computes(probe.Check):
        def update(self, step):
            records = step.records()
            evidence = {"norm": records["norm"][0], "mean": np.float32(0.5), "pair": np.array([0, np.nan])}
            yield finding(step=np.int64(step.number), ranks=records["rank"].unique(), evidence=evidence)

    run = trained(1).open(checks=[Computes()])
    (found,) = run.findings
    assert json.dumps([found.step, found.ranks, found.evidence["mean"], found.evidence["pair"]]) == (
        '[0, [0, 1], 0.5, [0.0, "NaN"]]'
    )
    assert run.sql("SELECT kind FROM findings")["kind"].to_pylist() == ["mine"]


def test_a_check_that_fires_at_every_step_is_capped_and_its_late_error_is_kept():
    class Noisy(probe.Check):
        def update(self, step):
            yield from [finding(step=step.number)] * 100

        def finish(self):
            yield finding("error")

    findings = trained(3, 1).open(checks=[Noisy()]).findings
    assert [found.severity for found in findings] == ["error"] + ["warning"] * 100 + ["info"]
    assert findings[-1].evidence == {"count": 200}


def test_each_world_gets_a_check_of_its_own():
    class Counts(Keeps):
        def finish(self):
            yield probe.Finding.create("count", "info", f"{len(self.steps)} steps")

    folder = trained().write()
    for world in list(folder.glob("*/attempt=0/world=default")):
        shutil.copytree(world, world.with_name("world=critic"))
    headlines = [found.headline for found in probe.open(folder, checks=[Counts()]).findings]
    assert sorted(headlines) == ["world critic: 3 steps", "world default: 3 steps"]


def test_a_check_gets_only_the_steps_that_took_its_signals():
    class NeedsWeights(Keeps):
        signals = ("weights",)

    job = trained(2)
    job.train(2, pause_update=True)
    job.train(1)
    check = NeedsWeights()
    assert job.open(checks=[check]).findings == []
    assert [step.number for step in check.steps] == [0, 1, 4]


def test_a_check_whose_signal_is_never_taken_says_so():
    class NeedsOperators(Keeps):
        signals = ("operators",)

    (found,) = trained().open(checks=[NeedsOperators()]).findings
    assert (found.kind, found.severity, found.where) == ("missing_records", "warning", "NeedsOperators")


@pytest.mark.parametrize("check_type", BUILT_IN, ids=lambda check_type: check_type.__name__)
@pytest.mark.parametrize("method", ["start", "update", "finish"])
def test_a_built_in_check_that_raises_costs_only_its_own_findings(monkeypatch, check_type, method):
    monkeypatch.setattr(check_type, method, lambda *args: 1 / 0)
    run = probe.open(FORMAT_1)
    *others, failure, _restart = run.findings
    assert not run.ok and "no error found" not in str(run)
    assert (failure.kind, failure.where) == ("check_failed", check_type.__name__)
    assert "ZeroDivisionError" in failure.headline and "1 / 0" in failure.evidence["traceback"]
    is_lost = check_type.__name__ == "Overflows" and method != "finish"
    assert list(map(summary, others)) == ([] if is_lost else [("overflow", "error", 2, [1])])


@pytest.mark.parametrize(
    ("action", "says"),
    [
        (lambda: {}["key"], "KeyError"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: ["text"], "must yield probe.Finding objects, not str"),
        (lambda: [finding("fatal")], "severity must be one of error, warning, info"),
        (lambda: [finding(step=-1)], "step can't be -1"),
    ],
)
def test_a_failed_check_keeps_its_earlier_findings_and_the_run_is_not_clean(action, says):
    class Breaks(probe.Check):
        def update(self, step):
            return action() if step.number else [finding(step=0)]

    other = Keeps()
    run = trained().open(checks=[Breaks(), other])
    failure, earlier = run.findings
    assert not run.ok
    assert (failure.kind, failure.step, failure.where) == ("check_failed", 1, "Breaks") and says in failure.headline
    assert earlier.kind == "mine" and len(other.steps) == 3


def test_a_failure_of_the_engine_keeps_what_was_found_and_the_run_is_not_clean(monkeypatch):
    monkeypatch.setattr(Diagnosis, "exhaust", lambda *args: 1 / 0)
    job = trained(2)
    assert [found.kind for found in job.open().findings] == ["check_failed"]
    job.step({1: {"fc1.output": NAN}})
    assert [found.kind for found in job.open().findings] == ["overflow", "check_failed"]


class NeedsAnArgument(probe.Check):
    def __init__(self, limit): ...


class HasAnUnknownSignal(probe.Check):
    signals = ("wieghts",)


@pytest.mark.parametrize(
    ("checks", "says"),
    [
        (Keeps(), "checks must be a list"),
        ([print], "checks can't hold <built-in function print>"),
        ([NeedsAnArgument], "NeedsAnArgument can't be made"),
        ([HasAnUnknownSignal()], "Give a tuple of some of: activations"),
    ],
)
def test_bad_checks_are_refused_before_anything_is_written(tmp_path, checks, says):
    with pytest.raises(probe.ProbeError, match=says):
        probe.open(FORMAT_1, checks=checks)
    with pytest.raises(probe.ProbeError, match=says), probe.attach(tmp_path / "run", checks=checks):
        pass
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("content", ["{", "[]", '{"Mine": [{"kind": 1}]}', '{"Mine": 5}', "[" * 100_000], ids=len)
def test_stored_results_that_are_damaged_are_said_to_be(content):
    path = trained().write() / "checks/attempt=0/world=default/results.json"
    path.parent.mkdir(parents=True)
    path.write_text(content)
    (found,) = probe.open(path.parents[3]).findings
    assert (found.kind, found.where) == ("missing_records", "checks")
