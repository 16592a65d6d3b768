"""One cause is one finding: the root cause comes first, and holds its consequences."""

import pytest
from run_builder import only_finding
from simulated_training import NAN, OTHER_BITS, Training

from probe.storage import events


def kinds(job):
    return [finding.kind for finding in job.open().findings]


def consequences(finding):
    return [entry["kind"] for entry in finding.evidence["consequences"]]


def crash(rank):
    rank.end("raised", error="AssertionError: the loss is NaN")


def mismatch(job):
    for rank in job.ranks:
        rank.collective("all_reduce", reduce_op="MAX" if rank.number == 1 else "SUM")


def test_a_crash_in_the_step_after_an_overflow_is_its_consequence():
    job = Training(3)
    job.step({1: {"input": NAN}})
    crash(job.ranks[1])
    finding = only_finding(job)
    assert (finding.kind, consequences(finding)) == ("overflow", ["crash"])
    assert "then: crash at step 1: rank 1 raised AssertionError" in finding.message
    assert finding.message.splitlines()[-1].startswith("try: check this batch")


def test_a_later_crash_is_a_finding_of_its_own():
    job = Training(3)
    job.step({1: {"input": NAN}})
    job.step()
    crash(job.ranks[1])
    assert kinds(job) == ["overflow", "crash"]


def test_a_hang_after_an_overflow_is_its_consequence():
    job = Training(3)
    job.step({1: {"input": NAN}})
    for rank in job.ranks[0], job.ranks[2]:
        rank.stall(rank.issue("all_reduce"))
    finding = only_finding(job)
    assert (finding.kind, consequences(finding)) == ("overflow", ["hang"])


@pytest.mark.parametrize(("fault", "kind"), [({"lr": 0.2}, "divergence"), ({"input": NAN}, "overflow")])
def test_what_follows_a_mismatch_at_once_is_its_consequence(fault, kind):
    job = Training(3)
    job.step()
    mismatch(job)
    job.step({1: fault})
    finding = only_finding(job)
    assert (finding.kind, consequences(finding)) == ("collective_mismatch", [kind])


def test_a_divergence_two_steps_after_a_mismatch_is_a_finding_of_its_own():
    job = Training(3)
    mismatch(job)
    job.train(2)
    job.step({1: {"lr": 0.2}})
    assert kinds(job) == ["collective_mismatch", "divergence"]


def test_within_a_step_the_culprits_own_order_decides():
    job = Training(3)
    job.step({1: {"input": NAN}})
    for rank in job.ranks:
        rank.rows["steps"].pop()
        rank.step -= 1
    mismatch(job)
    for rank in job.ranks:
        rank.end_step("update")
    finding = only_finding(job)
    assert (finding.kind, consequences(finding)) == ("overflow", ["collective_mismatch"])


def test_the_earlier_of_two_errors_comes_first():
    job = Training(3)
    job.step()
    job.step({2: {"fc1.parameter": OTHER_BITS}})
    job.step({1: {"input": NAN}})
    assert kinds(job) == ["divergence", "overflow"]


def test_errors_come_before_earlier_warnings_and_those_before_info():
    job = Training()
    job.ranks[0].event(events.Remark("a remark"))
    job.ranks[0].event(events.Gap("the disk was full"))
    job.train(2)
    crash(job.ranks[0])
    assert [finding.severity for finding in job.open().findings] == ["error", "warning", "info"]
