"""verl's worker group on Ray: its actor, reference and weight sync, with a rollout server in vLLM's place."""

import pytest
from harness import run_job

# Of two updates each.
ITERATIONS = 6
STEPS = list(range(2 * ITERATIONS))
MODULE = "layers.1.mlp.down_proj"
LEFT_OUT = "model.layers.0.mlp.up_proj.weight"


def train(folder, *args, level=None):
    return run_job(folder, "verl_grpo.py", f"--iterations={ITERATIONS}", *args, level=level, on_ray=True)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return train(tmp_path_factory.mktemp("bare"))


def test_a_healthy_job_is_unchanged_and_quiet(tmp_path, bare):
    job = train(tmp_path, level="auto")
    assert job.losses == bare.losses and len(job.losses[0]) == len(STEPS)
    assert job.warnings == []
    assert job.updated_steps == {0: STEPS, 1: STEPS}
    (sync,) = (finding.evidence for finding in job.run.findings if finding.kind == "weight_sync")
    assert (sync["num_syncs"], sync["largest_lag"], sync["not_compared"]) == (ITERATIONS - 1, 0, {})


@pytest.mark.slow
def test_at_level_module_a_job_is_unchanged_and_its_late_faults_are_all_that_is_found(tmp_path, bare):
    """Four processes import verl or Transformers for each job, so this one is healthy for 8 steps first."""
    job = train(tmp_path, "--leave-out", 4, LEFT_OUT, f"--fault=backward:1:9:{MODULE}", level="module")
    assert job.losses[0][:8] == bare.losses[0][:8]
    findings = [finding for finding in job.run.findings if finding.severity != "info"]
    stale, overflow = sorted(findings, key=lambda finding: finding.step)
    assert (stale.kind, stale.step) == ("stale_weights", 8)
    assert f"{LEFT_OUT} is stale by 2 updates on RolloutServer" in stale.headline
    assert (overflow.kind, overflow.step, overflow.ranks) == ("overflow", 9, [1])
    assert f"the backward of LlamaForCausalLM.model.{MODULE}" in overflow.headline
    assert "the loop dropped 1 of 12 updates" in overflow.message
