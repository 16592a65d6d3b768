"""A step that has some records may lack others. Each case runs with `coverage` rows, and without, as in format 1."""

import pytest
from run_builder import Tensor, only_finding, summary
from simulated_training import NAN, OTHER_BITS, Training

pytestmark = pytest.mark.parametrize("coverage", [True, False])
MASK = {"mask": Tensor("mask", num_neg_inf=16)}


def test_a_mask_that_goes_unread_for_a_while_is_no_overflow(coverage):
    job = Training(buffers=MASK, coverage=coverage)
    job.train(3)
    job.train(2, pause_update=True)
    job.train(2)
    assert job.open().findings == []


def test_a_mask_that_grows_meanwhile_is_one_and_may_be_older(coverage):
    job = Training(buffers=MASK, coverage=coverage)
    job.train(3)
    job.train(2, pause_update=True)
    job.step({0: {"mask.buffer": NAN}})
    finding = only_finding(job)
    assert summary(finding) == ("overflow", "error", 5, [0]) and finding.where == "Net.mask"
    assert "the update before was not recorded" in finding.details[0]


def test_an_overflow_in_a_partial_step_says_what_was_not_recorded(coverage):
    job = Training(coverage=coverage)
    job.train(2)
    job.step({0: {"fc1.output": NAN}}, pause_update=True)
    finding = only_finding(job)
    assert finding.where.startswith("Net.fc1")
    assert "did not record all buffers, gradients, optimizer_state, weights" in finding.details[-1]


def test_a_nan_gradient_whose_update_went_unread_is_not_learnt_as_harmless(coverage):
    job = Training(coverage=coverage)
    job.train(2)
    job.step({0: {"fc2.grad_input": NAN}}, pause_update=True)
    job.step({0: {"fc2.grad_input": NAN}})
    assert only_finding(job).where.startswith("the backward of Net.fc2")


def test_replicas_that_diverged_in_an_unread_update_are_not_blamed_on_outside_code(coverage):
    job = Training(3, coverage=coverage)
    job.step(pause_update=True)
    job.step({1: {"fc1.parameter": OTHER_BITS}})
    finding = only_finding(job)
    assert summary(finding) == ("divergence", "error", 1, [1])
    assert finding.evidence["cause"] == "unrecorded"
