"""Ranks that keep their peers waiting in step after step."""

import pytest
from run_builder import summary
from tables import diagnose, timed_all_reduces


def test_a_steadily_slow_rank_earns_a_warning():
    (finding,) = diagnose(timed_all_reduces(lambda rank, step: 0.3 * (rank == 2)))
    assert summary(finding) == ("straggler", "warning", 1, [2])
    assert finding.where == "all_reduce #11 on group 0"
    assert finding.evidence == {"lead_s": 0.3, "step_s": 1.0, "group": "0", "cause": None, "rotates": False}
    assert "in 10 of 10 steps its peers waited for it" in finding.message


@pytest.mark.parametrize(
    ("delay_s", "num_steps", "num_findings"),
    [(0.19, 12, 0), (0.21, 12, 1), (0.21, 10, 0), (0.21, 11, 1), (0.09, 30, 0), (0.09, 31, 1), (0.04, 100, 0)],
)
def test_a_smaller_delay_takes_more_steps(delay_s, num_steps, num_findings):
    ranks = timed_all_reduces(lambda rank, step: delay_s * (rank == 2), num_steps=num_steps)
    assert len(diagnose(ranks)) == num_findings


@pytest.mark.parametrize(("punctual_steps", "num_findings"), [({5}, 1), ({5, 6}, 0)])
def test_it_must_be_last_in_nine_of_ten_steps(punctual_steps, num_findings):
    ranks = timed_all_reduces(lambda rank, step: 0.3 * (rank == 2 and step not in punctual_steps))
    assert len(diagnose(ranks)) == num_findings


@pytest.mark.parametrize(("delays_s", "num_findings"), [((0.03, 0.08, 0.07, 0.0, 0.09), 1), ((0.03, 0.04, 0.2), 0)])
def test_a_noisy_lead_counts_by_its_median(delays_s, num_findings):
    ranks = timed_all_reduces(lambda rank, step: delays_s[step % len(delays_s)] * (rank == 2), num_steps=60)
    assert len(diagnose(ranks)) == num_findings


def test_the_ranks_of_a_slow_host_are_one_finding():
    (finding,) = diagnose(timed_all_reduces(lambda rank, step: 0.3 * (rank >= 6), num_ranks=8))
    assert finding.ranks == [6, 7]


def test_an_evaluation_on_one_rank_in_every_fifth_step_is_clean():
    assert diagnose(timed_all_reduces(lambda rank, step: 0.9 * (rank == 0 == step % 5), num_steps=100)) == []


def with_timings(delay_s, **when_late):
    """As from a device: the host's times say nothing, and the rows come two steps late."""
    ranks = timed_all_reduces(lambda rank, step: 0, num_steps=40)
    for number, rows in enumerate(ranks):
        rows["timings"] = []
        for step in range(38):
            own_s = delay_s(number, step)
            usual = {"between_passes_s": 0.01, "gc_s": 0.0, "input_numel": 1000}
            row = {"step": step, "seq": 3 * step + 9, "waited_s": 0.3 - own_s}
            rows["timings"].append(row | usual | (when_late if own_s else {}))
    return ranks


@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize(
    ("when_late", "cause"),
    [
        ({}, "compute"),
        ({"between_passes_s": 0.1}, "data loading"),
        ({"between_passes_s": 0.1, "gc_s": 0.09}, "garbage collection"),
        ({"input_numel": 1100}, "longer inputs"),
    ],
)
def test_the_cause(rotates, when_late, cause):
    (finding,) = diagnose(with_timings(lambda rank, step: 0.1 * (rank == (step % 4 if rotates else 2)), **when_late))
    assert finding.ranks == ([0, 1, 2, 3] if rotates else [2])
    assert (finding.evidence["cause"], finding.evidence["rotates"]) == (cause, rotates)
