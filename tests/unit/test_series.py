"""Repetition in a series of hashes."""

import random

import pytest

from probe.utils import series


def values(count, seed=0):
    generator = random.Random(seed)
    return [generator.getrandbits(64) for _ in range(count)]


def followed(hashes):
    finder = series.CycleFinder(min_period=2)
    for step, value in enumerate(hashes):
        finder.add(value, step)
    return finder


@pytest.mark.parametrize("period", [2, 7, 100_000])
def test_an_epoch_of_any_length_is_found_in_bounded_memory(period):
    finder = followed(values(period) * (2 if period > 10 else 4))
    assert finder.cycle.num_steps == period and period <= finder.cycle.first_step <= 1.01 * period
    assert len(finder._last_seen) <= series.MAX_REMEMBERED


def test_a_cycle_that_begins_late_is_found():
    assert followed(values(30_000, seed=1) + values(5000) * 2).cycle.num_steps == 5000


def test_shuffled_epochs_are_no_cycle():
    generator = random.Random(0)
    assert followed(value for _ in range(50) for value in generator.sample(values(20), 20)).cycle is None


def test_passes_over_one_rollout_after_another_are_no_cycle():
    assert followed(value for seed in range(3) for value in values(4, seed) * 4).cycle is None


@pytest.mark.parametrize(("lengths", "expected"), [([3] * 5, (1, 3)), ([2, 3, 2, 3, 2, 3], None), ([1] * 9, None)])
def test_runs_of_one_length(lengths, expected):
    finder = series.DuplicateFinder()
    for step, value in enumerate(value for value, length in enumerate(lengths) for _ in range(length)):
        finder.add(value, step)
    assert finder.found == expected
