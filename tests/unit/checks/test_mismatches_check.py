"""Collective calls that belong together and disagree."""

import pytest
from run_builder import RunBuilder, only_finding, summary

EVEN = {"op": "all_to_all", "input_splits": [2, 2, 2], "output_splits": [2, 2, 2]}
# By aspect: the usual call, the odd one, and how the odd one is told.
ASPECTS = {
    "operation": ({"op": "all_reduce"}, {"op": "barrier"}, "rank 1 called barrier"),
    "size": ({"op": "all_reduce"}, {"op": "all_reduce", "numel": 400}, "rank 1 called all_reduce of 400 x float32"),
    "dtype": ({"op": "all_reduce"}, {"op": "all_reduce", "dtype": "int32"}, "rank 1 called all_reduce of 4 x int32"),
    "reduce op": ({"op": "all_reduce"}, {"op": "all_reduce", "reduce_op": "MAX"}, "x float32 (MAX, train.py:2)"),
    "root": ({"op": "broadcast", "root": 0}, {"op": "broadcast", "root": 2}, "x float32 (root 2, train.py:2)"),
    "splits": (EVEN, EVEN | {"input_splits": [3, 2, 1]}, "rank 1 called all_to_all sending [3, 2, 1]"),
}


def calling(usual, odd, num_ranks=3, odd_steps=(2,)):
    """One call in each of four steps. In `odd_steps`, rank 1 makes the odd one."""
    job = RunBuilder(num_ranks)
    for rank in job.ranks:
        for step in range(4):
            rank.collective(**odd if rank.number == 1 and step in odd_steps else usual)
            rank.end_step()
    return job


@pytest.mark.parametrize("aspect", ASPECTS)
def test_the_rank_whose_call_differs(aspect):
    usual, odd, phrase = ASPECTS[aspect]
    finding = only_finding(calling(usual, odd))
    assert summary(finding) == ("collective_mismatch", "error", 2, [1])
    assert finding.where.startswith(f"{odd['op']} #3 on group 0 (train.py:2)")
    assert (finding.evidence["differs_in"], finding.evidence["members"]) == (aspect, [0, 1, 2])
    assert phrase in finding.message
    assert "the call completed without an error, so its result is wrong" in finding.message


@pytest.mark.parametrize("aspect", ASPECTS)
def test_calls_that_agree_are_clean(aspect):
    usual = ASPECTS[aspect][0]
    assert calling(usual, usual).open().findings == []


def test_only_a_groups_first_mismatch_counts():
    assert only_finding(calling(*ASPECTS["size"][:2], odd_steps=(1, 2, 3))).step == 1


@pytest.mark.parametrize(("step", "culprits"), [(0, [0, 1]), (2, [1])])
def test_of_two_ranks_the_one_whose_call_is_new_is_named(step, culprits):
    assert only_finding(calling(*ASPECTS["size"][:2], num_ranks=2, odd_steps=(step,))).ranks == culprits


def test_a_list_and_a_flat_tensor_may_gather_the_same():
    as_list = {"op": "all_gather", "output_numels": [4, 4, 4]}
    assert calling(as_list, {"op": "all_gather", "output_numels": [12]}).open().findings == []
    assert not calling(as_list, {"op": "all_gather", "output_numels": [16]}).open().ok


def test_uneven_splits_that_fit_each_other_are_clean():
    job = RunBuilder(2)
    job.ranks[0].collective("all_to_all", input_splits=[1, 5], output_splits=[1, 3])
    job.ranks[1].collective("all_to_all", input_splits=[3, 2], output_splits=[5, 2])
    assert job.open().findings == []


def test_a_send_that_changes_its_size():
    job = RunBuilder(2)
    sender, receiver = job.ranks
    for numel in (4, 4, 2):
        sender.collective("send", peer=1, numel=numel)
        receiver.collective("recv", peer=0, numel=4)
        for rank in job.ranks:
            rank.end_step()
    finding = only_finding(job)
    assert summary(finding) == ("collective_mismatch", "error", 2, [0])
    assert finding.where == "send to rank 1 (train.py:2)"


def test_a_mismatch_is_dated_from_the_call_that_a_rank_left_out():
    job = RunBuilder(3)
    for rank in job.ranks:
        for step in range(3):
            if (rank.number, step) != (2, 1):
                rank.collective("all_reduce")
            rank.end_step()
        rank.stall(rank.issue("barrier"))
    finding = only_finding(job)
    assert summary(finding) == ("collective_mismatch", "error", 1, [2])
    assert "they fell out of step at all_reduce #2 on group 0" in finding.message
    assert "completed without an error" not in finding.message


def test_a_call_that_nobody_joined_or_waited_for_is_a_warning():
    job = RunBuilder(3)
    job.ranks[0].issue("all_reduce")
    finding = only_finding(job)
    assert summary(finding) == ("collective_mismatch", "warning", 0, [0])
    assert "ranks 1-2 never joined all_reduce #1 on group 0" in finding.message
