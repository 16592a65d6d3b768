"""A slice of the accuracy benchmark."""

import fault_injection
import pytest
from recording import slow


# Eight seeds give each layout one healthy job and one fault.
@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 16))])
def test_a_random_fault_is_placed_and_a_healthy_run_is_clean(tmp_path, seed):
    plan = fault_injection.make_plan(seed)
    wrong, run = fault_injection.judge(plan, tmp_path / "run")
    assert wrong is None, f"{plan}\n{run}"
    assert plan.fault or run.findings == []
