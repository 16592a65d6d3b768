"""A rank that is steadily the last to reach a collective."""

import pytest
from run_builder import summary
from tables import diagnose, timed_all_reduces


def test_a_steadily_slow_rank_earns_a_warning():
    (finding,) = diagnose(timed_all_reduces(lambda rank, step: 0.3 * (rank == 2)))
    assert summary(finding) == ("straggler", "warning", 1, [2])
    assert finding.where == "all_reduce #11 on group 0"
    assert finding.evidence == {"lead_s": 0.3, "step_s": 1.0, "group": "0"}
    assert "in 10 of 10 steps its peers waited for it" in finding.message


def test_ranks_that_take_turns_at_being_last_are_clean():
    assert diagnose(timed_all_reduces(lambda rank, step: 0.3 * (rank == step % 4))) == []


@pytest.mark.parametrize(("delay_s", "num_findings"), [(0.01, 0), (0.19, 0), (0.21, 1)])
def test_it_must_cost_a_fifth_of_the_step(delay_s, num_findings):
    assert len(diagnose(timed_all_reduces(lambda rank, step: delay_s * (rank == 2)))) == num_findings


@pytest.mark.parametrize(("punctual_steps", "num_findings"), [({5}, 1), ({5, 6}, 0)])
def test_it_must_be_last_in_nine_of_ten_steps(punctual_steps, num_findings):
    ranks = timed_all_reduces(lambda rank, step: 0.3 * (rank == 2 and step not in punctual_steps))
    assert len(diagnose(ranks)) == num_findings


@pytest.mark.parametrize(("num_steps", "num_findings"), [(10, 0), (11, 1)])
def test_it_takes_ten_steps_after_the_first(num_steps, num_findings):
    ranks = timed_all_reduces(lambda rank, step: 0.3 * (rank == 2), num_steps=num_steps)
    assert len(diagnose(ranks)) == num_findings
