"""What the policy has the hooks read, for each option."""

import pytest

from probe.storage.journal.writer import Journal
from probe.storage.signals import SIGNALS
from probe.worker_hooks.config import Capture
from probe.worker_hooks.policy import Policy


def policy_of(**options):
    return Policy(Capture(**options), Journal().sites)


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ({"level": "op"}, set()),
        ({"level": "op", "include": "fc1", "side": "outputs", "scope": ("a", "b")}, set()),
        ({}, {"operators"}),
        ({"level": "step"}, {"modules", "operators"}),
        ({"level": "op", "direction": "forward"}, {"activation_gradients"}),
        ({"level": "op", "direction": "backward"}, {"activations"}),
        ({"task": "structure"}, set(SIGNALS)),
        ({"steps": 1}, set(SIGNALS)),
    ],
)
def test_the_signals_that_options_leave_out(options, missing):
    assert set(SIGNALS) - set(policy_of(**options).signals_of(0)) == missing


def test_steps_and_ranks():
    policy = policy_of(steps=[1, 2], ranks=3)
    active = []
    for step in range(4):
        policy.begin_step(step)
        active.append(policy.is_active)
    assert active == [False, True, True, False]
    policy.begin_step(1)
    policy.set_rank(0)
    assert policy.is_on and not policy.is_active and not policy.is_paused
    assert policy.signals_of(1) == []


def test_pauses_nest_and_outlast_a_step():
    policy = policy_of()
    policy.pause()
    policy.pause()
    policy.resume()
    policy.begin_step(1)
    assert policy.is_paused and not policy.is_active and not policy.follows_inner_modules
    policy.resume()
    assert policy.is_active and not policy.is_paused and policy.follows_inner_modules


def test_nothing_turns_a_policy_on_again():
    policy = policy_of()
    policy.pause()
    policy.turn_off()
    policy.resume()
    policy.begin_step(1)
    assert not (policy.is_on or policy.is_active or policy.is_paused)


def test_a_new_level_holds_from_the_next_step():
    policy = policy_of(level="op")
    policy.set_level("step")
    assert policy.follows_operators and "operators" in policy.signals_of(0)
    policy.begin_step(1)
    assert not (policy.follows_operators or policy.follows_inner_modules or policy.records_inner_modules)
    assert "modules" not in policy.signals_of(1)
    policy.set_level("module")
    policy.begin_step(2)
    assert policy.records_inner_modules and not policy.follows_operators
    with pytest.raises(ValueError, match="deeper"):
        policy_of(level="module").set_level("op")


def test_a_scope_and_held_calls():
    policy = policy_of(scope=("fc1", "act"), level="step")
    assert policy.follows_inner_modules and not policy.in_scope
    policy.enter_module("Net.fc1")
    policy.leave_module("Net.fc1")
    assert policy.in_scope
    assert policy.sites.unmatched()["scope"] == ["act"]
    policy.hold_calls(True)
    assert not policy.in_scope
    policy.hold_calls(False)
    assert policy.in_scope
    policy.leave_module("Net.act")
    assert not policy.in_scope


def test_patterns_select_sites():
    sites = policy_of(include=["blocks", "typo"], exclude=["blocks.1", "barrier"], save="head").sites
    assert sites.get("module", "Net.blocks.0.fc").is_selected
    assert sites.get("op", "aten.mm", "Net.blocks.0").is_selected
    assert sites.get("collective", "all_reduce").is_selected
    assert not sites.get("collective", "barrier").is_selected
    assert not sites.get("module", "Net.blocks.1.fc").is_selected
    assert not sites.get("parameter", "Net.embedding.weight").is_selected
    head = sites.get("module", "Net.head")
    assert head.is_selected and head.is_saved and head is sites.get("module", "Net.head")
    assert sites.unmatched() == {"include": ["typo"], "exclude": [], "save": [], "scope": [], "shards": []}


def test_values_are_needed_at_once_only_while_something_may_be_saved():
    policy = policy_of(task="overflow", keep_batches=2)
    policy.stop_saving_overflows()
    assert policy.needs_values
    policy.stop_keeping_batches()
    assert not policy.needs_values
