"""Summarising never hides the one bad rank."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from run_builder import RunBuilder, Tensor
from simulated_training import Training
from tables import noisy_batch

import probe
from probe.analysis.finding import Finding
from probe.report.overview import curves, metrics, world
from probe.storage import events

# Just enough that ranks share a row, and steps share a column and a point.
NUM_RANKS = world.NUM_ROWS + 6
NUM_STEPS = 1500


def overview_of(odd, findings=(), names=("Net",), max_values=10**6, num_ranks=NUM_RANKS):
    builder = world.Builder(list(range(num_ranks)), 0, NUM_STEPS - 1, list(findings))
    for rank in range(num_ranks):
        builder.add_rank(rank, [noisy_batch(rank, np.arange(NUM_STEPS), list(names), odd)])
    return builder.overview(max_values)


def cell(spans, number):
    return next(index for index, (first, last) in enumerate(spans) if first <= number <= last)


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(0, NUM_RANKS - 1), st.integers(0, NUM_STEPS - 1), st.sampled_from([50, 0.02, np.nan]))
def test_one_odd_value_stands_in_its_cell_and_curve(rank, step, factor):
    overview = overview_of((rank, step, factor), max_values=500)
    layer, drawn = overview.layers["gradient"], overview.modules
    at = cell(overview.rows.spans, rank), cell(overview.steps, step)
    assert layer.ranks[at] == rank and np.abs(np.log(layer.values)).argmax() == np.ravel_multi_index(
        at, layer.values.shape
    )
    assert np.count_nonzero(overview.layers["non_finite"].values) == np.isnan(factor)
    line, owner = (curves.LOW, curves.LOW_RANK) if factor < 1 else (curves.HIGH, curves.HIGH_RANK)
    values = drawn.values[drawn.keys.index(("Net", "gradient at the update: norm", "")), :, cell(drawn.steps, step)]
    assert values[owner] == rank and values[line] == pytest.approx(layer.values[at]) and drawn.values.size <= 500


def test_a_culprit_and_its_step_have_cells_of_their_own():
    overview = overview_of(None, [Finding("overflow", "error", 777, [41], "Net", None, "")], max_values=500)
    assert [41, 41] in overview.rows.spans.tolist() and overview.modules.ranks[0] == 41
    assert [777, 777] in overview.steps.tolist() and [777, 777] in overview.modules.steps.tolist()


def test_past_the_limit_of_curves_a_findings_module_still_gets_its_own(monkeypatch):
    monkeypatch.setattr(curves, "MAX_CURVES", 30)
    finding = Finding("overflow", "error", 7, [0], "aten.log (Net.z)", None, "")
    drawn = overview_of(None, [finding], [*(f"Net.{number}" for number in range(40)), "Net.z"], num_ranks=1).modules
    assert ("Net.z", "gradient at the update: norm", "") in drawn.keys and drawn.num_left_out == 90


def test_what_an_operator_overwrites_does_not_count_as_non_finite():
    job = RunBuilder(level="op")
    (rank,) = job.ranks
    for role in ("overwritten", "output"):
        with rank.call("op", "aten.mul") as call:
            rank.record(call, role, Tensor(num_nan=1))
        rank.end_step()
    overview = world.of_stored(job.open()._stored.ranks, [], max_values=500)
    assert overview.layers["non_finite"].values.tolist() == [[0, 1]]


def test_old_steps_are_handed_on_with_the_same_values(monkeypatch):
    job = Training(2)
    for step in range(12):
        job.step({1: {"input": {"size": 1.0 + step}}})
    whole, cut = (probe.open(job.write(rows_per_segment))._stored.ranks for rows_per_segment in (None, 45))
    expected = world.of_stored(whole, [], max_values=500).layers
    monkeypatch.setattr(metrics, "NUM_OPEN_STEPS", 2)
    layers = world.of_stored(cut, [], max_values=500).layers
    assert layers.keys() == expected.keys() >= {"loss", "gradient", "duration", "communication"}
    for name, layer in layers.items():
        np.testing.assert_allclose(layer.values, expected[name].values)


def test_only_the_last_steps_of_a_long_run_stay_open():
    step_metrics = metrics.StepMetrics()
    num_handed_on = 0
    for first in range(0, 50_000, 500):
        step_metrics.add("activation", metrics.Series(np.arange(first, first + 500), np.ones(500)))
        num_handed_on += sum(len(series.steps) for series in step_metrics.take_old().values())
    num_open = len(step_metrics.finish()["activation"].steps)
    assert (num_open, num_handed_on + num_open) == (metrics.NUM_OPEN_STEPS + 1, 50_000)


def test_microbatches_count_alike_however_a_step_is_cut_into_segments():
    job = RunBuilder()
    (rank,) = job.ranks
    for microbatch, size in enumerate((3.0, 1.0)):
        with rank.call("module", "Net") as call:
            rank.record(call, "output", Tensor(size=size), microbatch=microbatch)
            for name in ("Net.a", "Net.b"):
                row = rank.record_parameter(call, "local_grad", name, Tensor(size=size), microbatch=microbatch)
    rank.record_parameter(call, "grad", "Net.a", Tensor())
    rank.end_step()
    for rows_per_segment in (None, 1, 2):
        overview = world.of_stored(probe.open(job.write(rows_per_segment))._stored.ranks, [], max_values=500)
        assert overview.layers["local_gradient"].values.tolist() == [[pytest.approx(2**0.5 * row["norm"])]]
        repeated = dict(zip(overview.modules.keys, overview.modules.is_repeated, strict=True))
        assert repeated["Net", "output: norm", ""] and not repeated["Net.a", "gradient at the update: norm", ""]


def test_the_peak_of_memory_is_carried_past_the_steps_that_were_handed_on(monkeypatch):
    monkeypatch.setattr(metrics, "NUM_OPEN_STEPS", 1)
    job = RunBuilder()
    (rank,) = job.ranks
    for used_mb in (None, 100, None, None, 40, None, 300):
        if used_mb:
            rank.event(events.Memory("device", used_mb * 10**6, 1, 10**9))
        rank.time_s += 1
        rank.end_step()
    overview = world.of_stored(probe.open(job.write(2))._stored.ranks, [], max_values=500)
    assert overview.steps[0].tolist() == [1, 1] and overview.layers["device"].values.tolist() == [[100] * 5 + [300]]
