"""Replicas that stop being equal: who is to blame, and why."""

import pytest
from run_builder import only_finding, summary
from simulated_training import NAN, OTHER_BITS, WEIGHTS, Training

from probe.storage.events import ReplicaDeclaration

BOTH = "Net.fc1.weight, Net.fc2.weight"


def with_fault(faults, num_ranks=3, *, loss_scale=None, **options):
    """Two healthy steps, one with the faults, and one more."""
    job = Training(num_ranks, **options)
    job.train(2, loss_scale=loss_scale)
    job.step(faults, loss_scale=loss_scale)
    job.train(1, loss_scale=loss_scale)
    return job


def test_equal_replicas_are_clean():
    job = Training(3)
    job.train(2, job.on_all_ranks({"lr": 0.5}))
    job.step(job.on_all_ranks({"skips": True}))
    job.step(job.on_all_ranks({"fc1.parameter": OTHER_BITS}))
    assert job.open().findings == []


@pytest.mark.parametrize(
    ("fault", "cause", "where", "phrase"),
    [
        ({"fc2.parameter": OTHER_BITS}, "outside", "Net.fc2.weight", "rank 1 changed it outside the optimizer"),
        ({"skips": True}, "skip", BOTH, "rank 1 skipped the update, and the others applied it"),
        ({"fc1.grad": NAN}, "skip", BOTH, "rank 1 skipped the update, as its loss scaler decided"),
        ({"loss_scale": 8.0}, "loss scale", f"{BOTH} (loss scale)", "16.0 on ranks 0, 2; 8.0 on rank 1"),
        (
            {"lr": 0.2},
            "hyperparameter",
            f"{BOTH} (learning rate, param_groups[0]['lr'])",
            "the learning rate differs: 0.1 on ranks 0, 2; 0.2 on rank 1",
        ),
        ({"fc1.grad": OTHER_BITS}, "gradient", "Net.fc1.weight", "the applied gradients differ"),
        ({"fc2.updated": OTHER_BITS}, "optimizer", "Net.fc2.weight", "the optimizer's state or its arithmetic"),
    ],
)
def test_the_odd_rank_and_the_cause(fault, cause, where, phrase):
    finding = only_finding(with_fault({1: fault}, loss_scale=16.0))
    assert summary(finding) == ("divergence", "error", 2, [1])
    assert (finding.evidence["cause"], finding.where) == (cause, where)
    assert finding.evidence["replicas"][0]["versions"] == [[0, 2], [1]]
    assert phrase in finding.message
    assert "DistributedDataParallel keeps them equal" in finding.message


def test_replicas_that_differ_from_the_start():
    job = Training(3)
    job.step({2: {"fc1.parameter": OTHER_BITS}})
    job.train(1)
    finding = only_finding(job)
    assert summary(finding) == ("divergence", "error", 0, [2])
    assert (finding.evidence["cause"], finding.where) == ("start", "Net.fc1.weight")
    assert "seed every rank alike" in finding.message


def test_replicas_that_diverged_in_a_step_without_records():
    job = Training(3, steps="0,2")
    job.step()
    for rank in job.ranks:
        rank.end_step("update", signals=[])
    job.step({1: {"fc1.parameter": OTHER_BITS}})
    finding = job.open().findings[0]
    assert summary(finding) == ("divergence", "error", 2, [1])
    assert finding.evidence["cause"] == "unrecorded"
    assert "record the earlier steps too" in finding.message


@pytest.mark.parametrize(
    ("fault", "culprits"), [({"fc1.parameter": OTHER_BITS}, [1]), ({"skips": True}, [1]), ({"lr": 0.2}, [0, 1])]
)
def test_of_two_ranks_one_is_named_only_if_the_cause_points_to_it(fault, culprits):
    assert only_finding(with_fault({1: fault}, 2)).ranks == culprits


def test_the_distance_is_followed():
    finding = only_finding(with_fault({1: {"fc1.parameter": {"size": 0.75}}}))
    assert finding.evidence["distances"] == [{"step": step, "relative_distance": 0.25} for step in (2, 3)]
    assert "their relative distance is 2.5e-01 at step 2" in finding.message


def test_weights_that_diverge_later_join_the_first_finding():
    job = with_fault({1: {"fc1.parameter": OTHER_BITS}})
    job.step({1: {"fc2.parameter": OTHER_BITS}})
    finding = only_finding(job)
    assert (finding.step, finding.where, finding.evidence["num_parted"]) == (2, "Net.fc1.weight", 2)
    assert [entry["step"] for entry in finding.evidence["replicas"]] == [2, 4]


def test_not_replicas_exempts_only_what_it_names():
    assert with_fault({1: {"fc1.parameter": OTHER_BITS}}, not_replicas=["fc1"]).open().findings == []
    assert not with_fault({1: {"fc2.parameter": OTHER_BITS}}, not_replicas=["fc1"]).open().ok


def test_copies_that_only_started_equal_are_a_doubt():
    finding = only_finding(with_fault({}, 2, ddp=False))
    assert summary(finding) == ("divergence", "warning", 0, [0, 1])
    assert "list them in not_replicas" in finding.message


def test_declared_replicas_with_local_gradients_are_an_error():
    finding = only_finding(with_fault({}, 2, ddp=False, replicas=[{"names": ["*"], "ranks": "all", "tied": False}]))
    assert summary(finding) == ("divergence", "error", 0, [0, 1])
    assert finding.evidence["cause"] == "gradient"
    assert "applied a local gradient that no all_reduce had synchronised" in finding.message


def test_copies_that_start_different_and_are_not_declared_are_no_replicas():
    job = Training(2, ddp=False)
    job.step({1: {"fc1.parameter": OTHER_BITS, "fc2.parameter": OTHER_BITS}})
    job.train(2)
    assert job.open().findings == []


def test_a_last_step_that_was_cut_short_is_not_compared():
    job = Training(2)
    job.train(2)
    job.step({1: {"skips": True}})
    job.ranks[1].rows["steps"].pop()
    assert job.open().findings == []


def test_the_finding_names_the_wrapper_that_keeps_the_replicas_equal():
    job = Training(3)
    for rank in job.ranks:
        rank.event(ReplicaDeclaration((0, 1, 2), tuple(WEIGHTS.values()), by="DistributedGradReducer"))
    job.step({1: {"fc2.updated": OTHER_BITS}})
    assert "they are taken for replicas because DistributedGradReducer keeps them equal" in only_finding(job).details
