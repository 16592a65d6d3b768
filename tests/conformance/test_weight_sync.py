"""Weight syncs on Ray, in RLlib and between an FSDP2 trainer and rollout actors."""

import json
import re

import pytest
from harness import SLOW_LEVELS, run_job
from programs import sync_faults
from recording import slow

# By program: the updates between two syncs, and the ends of the names of the tensors left out and swapped.
PROGRAMS = {
    "rllib_ppo.py": (5, ["pi.net.mlp.0.weight"], ["mlp.2.weight", "mlp.4.weight"]),
    "fsdp_rollout.py": (1, ["blocks.1.attention.qkv.weight"], ["blocks.0.mlp.down.weight", "blocks.1.mlp.down.weight"]),
}


@pytest.fixture(scope="module", params=["fsdp_rollout.py", slow("rllib_ppo.py")])
def bare(request, tmp_path_factory):
    """The program, and its job without probe."""
    return request.param, run_job(tmp_path_factory.mktemp("bare"), request.param, on_ray=True)


@pytest.mark.parametrize("level", SLOW_LEVELS)
def test_a_healthy_job_is_unchanged_and_quiet(tmp_path, bare, level):
    program, expected = bare
    job = run_job(tmp_path, program, level=level, on_ray=True)
    assert job.losses == expected.losses and len(job.losses[0]) >= 10 and job.warnings == []
    told = next(finding.evidence for finding in job.run.findings if finding.evidence.get("num_syncs"))
    assert (len(told["workers"]), told["num_syncs"], told["largest_lag"], told["not_compared"]) == (3, 9, 0, {})


@pytest.mark.parametrize("level", SLOW_LEVELS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_fault_is_placed_at_its_sync_and_on_its_worker(tmp_path, program, level):
    updates, left_out, swapped = PROGRAMS[program]
    job = run_job(tmp_path, program, "faulty", level=level, on_ray=True)
    pids = json.loads(re.search("^workers: (.*)$", job.output, re.MULTILINE)[1])
    expected = [
        ("stale", sync_faults.LEFT_OUT, left_out),
        ("skipped", sync_faults.SKIPPED, []),
        ("swapped", sync_faults.SWAPPED, swapped),
        ("skipped", sync_faults.BEHIND_FROM, []),
        ("restored", sync_faults.RESTORED, []),
    ]
    found = [finding for finding in job.run.findings if finding.severity != "info"]
    for finding, (cause, (worker, sync), endings) in zip(found, expected, strict=True):
        evidence = finding.evidence
        assert (evidence["cause"], finding.step) == (cause, sync * updates)
        assert [own["pid"] for own in evidence["workers"]] == [pids[worker - 1]]
        assert all(name.endswith(ending) for name, ending in zip(evidence["names"], endings, strict=True))
