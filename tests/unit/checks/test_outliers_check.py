"""One rank whose loss or gradients stay unlike those of its peers."""

import pytest
from run_builder import only_finding, summary
from simulated_training import Training


def with_odd_rank(faults, *, num_ranks=3, num_steps=18):
    job = Training(num_ranks, monitors={"every": 1})
    job.train(num_steps, {1: faults})
    return job


@pytest.mark.parametrize("factor", [3.0, 0.25])
def test_a_rank_with_other_data_is_traced_to_its_input(factor):
    finding = only_finding(with_odd_rank({"input": {"size": factor}}))
    assert summary(finding) == ("outlier", "warning", 0, [1])
    assert (finding.where, finding.evidence) == ("the input of Net", {"figure": "loss", "factor": factor})
    assert f"in 18 of 18 steps its loss is about {factor:g} times theirs" in finding.message


@pytest.mark.parametrize(("loss", "places"), [(1.0, []), (1.24, []), (1.26, ["the loss"])])
def test_a_loss_must_differ_by_a_quarter(loss, places):
    findings = with_odd_rank({"loss": {"size": loss}}).open().findings
    assert [finding.where for finding in findings] == places


@pytest.mark.parametrize(("size", "metrics"), [(1.9, []), (2.1, ["gradient_norm"])])
def test_a_gradient_norm_must_differ_twofold(size, metrics):
    findings = with_odd_rank({"fc1.local_grad": {"size": size}, "fc2.local_grad": {"size": size}}).open().findings
    assert [finding.evidence["figure"] for finding in findings] == metrics


def test_17_steps_are_too_few():
    assert with_odd_rank({"input": {"size": 3.0}}, num_steps=17).open().findings == []


def test_of_two_ranks_neither_is_the_outlier():
    assert with_odd_rank({"input": {"size": 3.0}}, num_ranks=2).open().findings == []


def test_ranks_that_all_differ_have_no_outlier():
    job = Training(3, monitors={"every": 1})
    job.train(18, {rank: {"input": {"size": 2.0**rank}} for rank in range(3)})
    assert job.open().findings == []
