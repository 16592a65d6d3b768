"""Trainable parameters that do not learn."""

import pytest
from run_builder import only_finding, summary
from simulated_training import UNCHANGED, Training

from probe.storage import events

MONITORS = {"every": 1}
ZERO_GRADIENT = {"fc1.grad": {"size": 0.0}}


def stalling(faults, num_steps=20):
    """Three healthy steps, and then the faults."""
    job = Training(monitors=MONITORS)
    job.train(3)
    job.train(num_steps, {0: faults})
    return job


def without_roles(*roles, num_steps=3):
    """The weight of `fc1` never changes, and has no records in these roles."""
    job = Training(monitors=MONITORS)
    job.train(num_steps, {0: {"fc1.updated": UNCHANGED}})
    rows = job.ranks[0].rows
    rows["records"] = [row for row in rows["records"] if row["name"] != "Net.fc1.weight" or row["role"] not in roles]
    return job


@pytest.mark.parametrize(
    ("faults", "cause", "phrase"),
    [
        (ZERO_GRADIENT, "zero gradient", "gets a gradient of zero"),
        ({"fc1.grad": {"size": 0.9e-6}}, "vanished gradient", "has lost nearly all of its gradient"),
        ({"fc1.updated": UNCHANGED}, "no change", "its update changes no bit"),
    ],
)
def test_a_weight_that_stops_learning(faults, cause, phrase):
    finding = only_finding(stalling(faults))
    assert summary(finding) == ("stalled", "warning", 3, [0])
    assert (finding.where, finding.evidence) == ("Net.fc1.weight", {"cause": cause, "parameters": ["Net.fc1.weight"]})
    assert phrase in finding.message


def test_19_idle_steps_are_too_few():
    assert stalling(ZERO_GRADIENT, num_steps=19).open().findings == []


def test_a_gradient_above_a_millionth_of_its_former_size_has_not_vanished():
    assert stalling({"fc1.grad": {"size": 1.1e-6}}).open().findings == []


def test_a_weight_that_learns_again_is_clean():
    job = stalling(ZERO_GRADIENT)
    job.step()
    assert job.open().findings == []


def test_when_all_weights_stand_still_the_model_is_named():
    assert only_finding(stalling({"fc1.updated": UNCHANGED, "fc2.updated": UNCHANGED})).where == "Net"


def test_a_weight_that_learns_on_another_rank_is_clean():
    job = Training(2, ddp=False, monitors=MONITORS, not_replicas=["*"])
    job.train(23, {0: ZERO_GRADIENT})
    assert job.open().findings == []


@pytest.mark.parametrize(
    ("roles", "cause", "phrase"),
    [
        (("grad", "updated", "state"), "no optimizer", "is trainable and in no optimizer"),
        (("local_grad", "grad"), "no gradient", "gets no gradient"),
    ],
)
def test_a_weight_that_never_learns(roles, cause, phrase):
    finding = only_finding(without_roles(*roles))
    assert summary(finding) == ("untrained", "warning", 0, [0])
    assert (finding.where, finding.evidence["cause"]) == ("Net.fc1.weight", cause)
    assert phrase in finding.message


def test_three_steps_are_enough_only_once_the_job_has_returned():
    assert without_roles("local_grad", "grad", num_steps=2).open().findings == []
    job = without_roles("local_grad", "grad", num_steps=19)
    job.ranks[0].end("running")
    assert job.open().findings == []


def test_a_frozen_weight_is_clean():
    job = Training(monitors=MONITORS)
    job.ranks[0].event(events.Trainable(frozenset({"Net.fc2.weight"})))
    job.train(23, {0: {"fc1.updated": UNCHANGED}})
    assert job.open().findings == []
