"""How the self-check's events become findings."""

import dataclasses

import pytest
from run_builder import RunBuilder, only_finding, summary

from probe.storage import events

FAILURE = events.SelfCheckFailure(
    call=7,
    name="custom.mean",
    module="Net.pool",
    phase="forward",
    device="cpu",
    source="model.py:5",
    dtype="float16",
    is_saved=True,
    check="oracle",
    error=0.2,
    allowed=0.01,
    tensor=0,
)


def failure(**changes):
    return dataclasses.replace(FAILURE, **changes)


def with_events(*events_by_rank):
    """Each rank's events, all in step 1."""
    job = RunBuilder(len(events_by_rank), task="self_check", level="op")
    for rank, own_events in zip(job.ranks, events_by_rank, strict=True):
        rank.add_module("Net")
        rank.end_step()
        for event in own_events:
            rank.event(event)
        rank.end_step()
    return job


@pytest.mark.parametrize(
    ("check", "severity", "phrase"),
    [
        ("repeat", "error", "is not repeatable"),
        ("gradient", "error", "has a wrong backward"),
        ("oracle", "error", "differs from the oracle's by 20%; float16 and its conditioning would explain 1%"),
        ("perturbed", "warning", "is unstable"),
    ],
)
def test_each_kind_of_fault(check, severity, phrase):
    finding = only_finding(with_events([], [failure(check=check)]))
    assert summary(finding) == ("self_check", severity, 1, [1])
    assert (finding.where, finding.source) == ("custom.mean (Net.pool, model.py:5)", "model.py:5")
    assert finding.evidence.items() >= {"check": check, "excess": 20.0, "rank": 1, "call": 7}.items()
    assert phrase in finding.message
    assert "saved for `probe replay`" in finding.message


def test_one_operator_is_one_finding_with_its_worst_call():
    finding = only_finding(with_events([failure(), failure(module="Net.head")], [failure(error=0.5)]))
    assert finding.ranks == [0, 1]
    assert (finding.evidence["num_calls"], finding.evidence["error"]) == (3, 0.5)
    assert "seen in 3 calls in 2 modules" in finding.message


def test_an_operators_gravest_fault_explains_its_others():
    finding = only_finding(with_events([failure(check="perturbed"), failure(), failure(check="repeat")]))
    assert finding.evidence["check"] == "repeat"


def test_the_ten_operators_that_are_furthest_off_come_first():
    job = with_events([failure(name=f"custom.op{index}", error=0.1 * index) for index in range(1, 13)])
    names = [finding.where.split()[0] for finding in job.open().findings]
    assert names == [f"custom.op{index}" for index in range(12, 2, -1)]


def test_a_clean_run_says_what_was_checked():
    job = with_events([events.SelfCheckSummary(3, {})], [events.SelfCheckSummary(4, {"custom.io": "side effects"})])
    finding = only_finding(job)
    assert summary(finding) == ("self_check", "info", None, [0, 1])
    assert finding.evidence == {"skipped": {"custom.io": "side effects"}}
    assert "self-check ran 7 calls again" in finding.message


def test_fix_mode_is_never_silent():
    finding = only_finding(with_events([events.Altered("custom.mean")], []))
    assert summary(finding) == ("altered", "warning", 1, [0])
    assert (finding.where, finding.evidence) == ("custom.mean", {"operators": ["custom.mean"]})
    assert "this run was altered" in finding.message
