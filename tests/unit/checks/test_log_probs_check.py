"""A trainer's log-probabilities against a rollout engine's."""

import pytest
import torch
from weight_logs import RlJob


def judged(gap_at, *, version_at=lambda step: step, has_worker=True):
    """The findings of 8 iterations. `gap_at` gives the rollout's values from the trainer's, the step and noise."""
    generator = torch.Generator().manual_seed(0)
    job = RlJob()
    worker = job.worker()
    for step, _ in enumerate(job.iterations(8)):
        if has_worker:
            worker.use(job.history[version_at(step)])
        own = -3 * torch.rand(4, 64, generator=generator)
        job.trainers[0].log_probs(own, gap_at(own, step, torch.randn(4, 64, generator=generator)))
    found = [own for own in job.findings("warning", "info") if own.kind.startswith("log_probs")]
    return [(own.severity, own.evidence.get("cause"), own.step) for own in found]


@pytest.mark.parametrize("size", [0, 1e-6, 0.03])
def test_rounding_is_no_gap(size):
    assert judged(lambda own, step, noise: own + size * (1 + step / 8) * noise) == [("info", None, None)]


def test_other_arithmetic_on_the_same_weights():
    assert judged(lambda own, step, noise: own / 0.7) == [("warning", "arithmetic", 0)]


def test_a_small_gap_counts_in_a_job_that_had_none():
    assert judged(lambda own, step, noise: own + 0.01 * noise * (step >= 3)) == [("warning", "arithmetic", 3)]


def test_a_skipped_sync_explains_its_gap():
    found = judged(lambda own, step, noise: own + noise * (step == 4), version_at=lambda step: step - (step == 4))
    assert found == [("warning", "weights", 4)]


def test_a_steady_lag_may_explain_it():
    found = judged(lambda own, step, noise: own + 0.2 * noise * (step > 0), version_at=lambda step: max(0, step - 1))
    assert found == [("info", "lag", 1)]


def test_without_the_workers_weights_it_does_not_know():
    assert judged(lambda own, step, noise: own + noise, has_worker=False) == [("warning", "unknown", 0)]


@pytest.mark.parametrize("shift", [1, -1])
def test_tokens_that_are_off_by_one(shift):
    assert judged(lambda own, step, noise: own.roll(shift, 1)) == [("warning", "misaligned", 0)]


def test_values_that_are_not_finite():
    found = judged(lambda own, step, noise: own.masked_fill((noise > 2) & (step == 5), -torch.inf))
    assert found == [("warning", "not finite", 5)]
