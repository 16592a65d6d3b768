"""A finding is data, and keeps the fields and the constructor that were released."""

import copy
import dataclasses
import pickle

import pytest

from probe import Finding
from probe.analysis.finding import take_new

FIELDS = ["kind", "severity", "step", "ranks", "where", "source", "message", "evidence"]
CREATED = Finding.create("k", "error", "head", details=["one", None, "try: two"], advice="fix", step=1, ranks=[0])


def test_the_message_is_made_from_the_parts():
    assert CREATED.message == "head\none\ntry: two\ntry: fix"
    assert (CREATED.headline, CREATED.details, CREATED.advice) == ("head", ("one", "try: two"), "fix")


def test_it_shows_its_eight_fields_and_no_more():
    assert list(vars(CREATED)) == list(dataclasses.asdict(CREATED)) == FIELDS
    assert Finding(*dataclasses.astuple(CREATED)) == Finding(**vars(CREATED)) == CREATED


def test_a_message_that_is_given_whole_replaces_the_parts():
    changed = dataclasses.replace(CREATED, message="new\nline")
    assert (changed.headline, changed.details, changed.advice) == ("new", ("line",), None)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda found: pickle.loads(pickle.dumps(found))])
def test_a_copy_keeps_the_parts(duplicate):
    assert duplicate(CREATED) == CREATED and duplicate(CREATED).advice == "fix"


def test_a_finding_that_grows_is_told_once_and_two_of_one_step_are_both_told():
    first, grown, second = (dataclasses.replace(CREATED, ranks=ranks) for ranks in ([0], [0, 1], [2]))
    seen = set()
    assert take_new([first], seen) == [first]
    assert take_new([grown], seen) == []
    assert take_new([grown, second], seen) == [second]
