"""What can be proven when only a device waits, and its host is free."""

import pytest
from run_builder import RunBuilder, only_finding, summary

from probe.storage.events import DevicePosition


def with_two_groups(num_ranks=2):
    job = RunBuilder(num_ranks)
    for rank in job.ranks:
        rank.add_group("1", range(num_ranks))
        for _ in range(2):
            rank.collective("all_reduce")
            rank.collective("all_reduce", group="1")
            rank.end_step()
    return job


def stall_device(rank, *calls, queued=(), for_s=2, holds=True, side_groups=(), is_host_waiting=False, **fields):
    seqs = [call["seq"] for call in calls]
    position = DevicePosition(seqs, [call["seq"] for call in queued], holds, list(side_groups), is_host_waiting)
    rank.stall(*calls, for_s=for_s, is_on_device=bool(calls), device=position, **fields)


def on_different_groups(**options):
    job = with_two_groups()
    for rank in job.ranks:
        stall_device(rank, rank.issue("all_reduce", group=str(rank.number)), **options)
    return job


@pytest.mark.parametrize("options", [{}, {"holds": False, "is_host_waiting": True}])
def test_ranks_that_can_start_no_other_call_are_deadlocked(options):
    assert summary(only_finding(on_different_groups(**options))) == ("hang", "error", 2, [1])


@pytest.mark.parametrize("freedom", [{"for_s": 1}, {"holds": False}, {"side_groups": "01"}, {"other_threads": ["a"]}])
def test_a_call_that_may_yet_start_proves_nothing(freedom):
    assert on_different_groups(**freedom).open().findings == []


def test_calls_that_fit_and_are_queued_in_another_order():
    job = with_two_groups(3)
    for rank in job.ranks:
        first, second = (rank.issue("all_reduce", group=group) for group in ("10" if rank.number == 2 else "01"))
        stall_device(rank, first, queued=[second], holds=False)
    assert summary(only_finding(job)) == ("hang", "error", 2, [2])


def test_a_host_that_is_free_may_still_join_a_first_call():
    job = with_two_groups()
    connecting, waiting = job.ranks
    connecting.stall(connecting.issue("send", peer=1), for_s=10)
    stall_device(waiting, waiting.issue("all_reduce"), for_s=10)
    finding = only_finding(job)
    assert summary(finding) == ("hang", "warning", 2, [0])
    assert "probable deadlock" in finding.headline


def test_a_send_in_a_batch_may_have_gone_out_without_its_receiver():
    job = with_two_groups(3)
    middle, receiver, slow = job.ranks
    slow.end("running")
    stall_device(middle, middle.issue("send", peer=1), middle.issue("recv", peer=2))
    stall_device(receiver, receiver.issue("recv", peer=0, group="1"))
    assert job.open().findings == []


def test_a_device_that_never_gets_to_the_call_is_named():
    job = with_two_groups(3)
    for rank in job.ranks[:2]:
        stall_device(rank, rank.issue("all_reduce"), for_s=10)
    stall_device(job.ranks[2], queued=[job.ranks[2].issue("all_reduce")], for_s=10, holds=False)
    finding = only_finding(job)
    assert summary(finding) == ("hang", "warning", 2, [2])
    assert "an earlier kernel has not ended" in finding.message
