"""Compares the statistics of one kernel with another's."""

import math

import pytest

from probe.worker_hooks.kernels import blocks
from probe.worker_hooks.kernels.statistics import Statistics


def assert_agree(got, expected):
    assert got[4:9] == expected[4:9]
    if math.isnan(expected.min):
        assert all(map(math.isnan, got[:4]))
        return
    assert (got.min, got.max) == (expected.min, expected.max)
    assert got.mean == pytest.approx(expected.mean, abs=1e-6 * max(-expected.min, expected.max))
    assert got.norm == pytest.approx(expected.norm, rel=1e-6, abs=0)
    assert got.sketch == pytest.approx(expected.sketch, abs=1e-5 * expected.norm)


def on_host(tensor, boxes=None):
    from probe.worker_hooks.torch import reader

    return Statistics.unpack(reader._measure_on_host(tensor, boxes or [blocks.whole(tensor.shape)]))
