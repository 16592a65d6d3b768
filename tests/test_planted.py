"""A slice of the accuracy benchmark."""

import planted
import pytest


@pytest.mark.parametrize("seed", range(16))
def test_a_random_fault_is_placed_and_a_healthy_run_is_clean(tmp_path, seed):
    plan = planted.make_plan(seed)
    wrong, run = planted.judge(plan, tmp_path / "run")
    assert wrong is None, f"{plan}\n{run}"
    assert plan.fault or run.findings == []
