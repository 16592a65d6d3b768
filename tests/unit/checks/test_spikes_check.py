"""A loss or a gradient norm that leaps, and the layer in which the leap begins."""

import pytest
from run_builder import only_finding, summary
from simulated_training import Training

MONITORS = {"every": 1}


def with_leap(faults, num_ranks=1, *, step=16, monitors=MONITORS):
    job = Training(num_ranks, monitors=monitors)
    job.train(step)
    job.step(faults)
    return job


@pytest.mark.parametrize(
    ("tensor", "where", "metric", "phrase"),
    [
        ("input", "the input of Net", "loss", "its input is the first out of line, at 50 times its usual size"),
        ("act.output", "Net.act", "loss", "its output is the first out of line"),
        ("loss", "the loss", "loss", "suspect the tokens or labels"),
        ("fc2.grad_input", "the backward after Net.act", "gradient_norm", "its output's gradient is the first"),
        ("fc1.local_grad", "Net.fc1.weight", "gradient_norm", "its gradient is the first"),
    ],
)
def test_a_spike_is_traced_to_its_rank_and_layer(tensor, where, metric, phrase):
    finding = only_finding(with_leap({1: {tensor: {"size": 50.0}}}, 2))
    assert summary(finding) == ("spike", "warning", 16, [1])
    assert (finding.where, finding.evidence["figure"]) == (where, metric)
    assert phrase in finding.message
    assert "look at that rank's batch" in finding.message


def test_a_spike_on_all_ranks_points_to_the_last_update():
    finding = only_finding(with_leap({rank: {"loss": {"size": 2.0}} for rank in range(2)}, 2))
    assert (finding.ranks, finding.evidence) == ([0, 1], {"figure": "loss", "value": 2.0, "usual": 1.0})
    assert "suspect the last update" in finding.message


@pytest.mark.parametrize(("loss", "num_findings"), [(0.1, 0), (1.29, 0), (1.31, 1)])
def test_a_loss_must_rise_by_three_tenths(loss, num_findings):
    assert len(with_leap({0: {"loss": {"size": loss}}}).open().findings) == num_findings


@pytest.mark.parametrize(("size", "num_findings"), [(9.9, 0), (10.1, 1)])
def test_a_gradient_norm_must_rise_tenfold(size, num_findings):
    job = with_leap({0: {"fc1.local_grad": {"size": size}, "fc2.local_grad": {"size": size}}})
    assert len(job.open().findings) == num_findings


@pytest.mark.parametrize(("loss", "num_findings"), [(4.0, 0), (6.0, 1)])
def test_a_noisy_loss_must_leap_further(loss, num_findings):
    job = Training(monitors=MONITORS)
    for size in [1.0, 1.2] * 8 + [loss]:
        job.step({0: {"loss": {"size": size}}})
    assert len(job.open().findings) == num_findings


def test_the_first_16_steps_are_a_warm_up():
    assert with_leap({0: {"loss": {"size": 50.0}}}, step=15).open().findings == []


def test_it_needs_monitors():
    assert with_leap({0: {"loss": {"size": 50.0}}}, monitors=None).open().findings == []


@pytest.mark.parametrize(("second_step", "steps"), [(36, [16]), (37, [16, 37])])
def test_a_leap_within_20_steps_belongs_to_the_one_before(second_step, steps):
    job = with_leap({0: {"loss": {"size": 2.0}}})
    job.train(second_step - 17)
    job.step({0: {"loss": {"size": 2.0}}})
    assert [finding.step for finding in job.open().findings] == steps


def test_a_loss_scale_that_grows_is_no_spike():
    job = Training(monitors=MONITORS)
    job.train(16, loss_scale=1.0)
    job.train(2, loss_scale=64.0)
    assert job.open().findings == []
