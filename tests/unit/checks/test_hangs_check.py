"""Deadlocks, peers that have left, and long waits."""

import pytest
from run_builder import RunBuilder, only_finding, summary

from probe.storage import events


def after_two_steps(num_ranks=3, **options):
    job = RunBuilder(num_ranks, **options)
    for rank in job.ranks:
        for _ in range(2):
            rank.collective("all_reduce")
            rank.end_step()
    return job


def wait_in_all_reduce(ranks, **options):
    for rank in ranks:
        rank.stall(rank.issue("all_reduce"), **options)


def receiving_first(**options):
    job = after_two_steps(2)
    for rank in job.ranks:
        rank.stall(rank.issue("recv", peer=1 - rank.number), **options)
    return job


def test_two_ranks_that_both_receive_first():
    finding = only_finding(receiving_first())
    assert summary(finding) == ("hang", "error", 2, [0, 1])
    assert finding.where == "recv from rank 1 (train.py:2)"
    assert [(wait["ranks"], wait["for"]) for wait in finding.evidence["waits"]] == [([0], [1]), ([1], [0])]
    assert "deadlock" in finding.message


def test_a_send_and_its_receive_are_no_deadlock():
    job = after_two_steps(2)
    sender, receiver = job.ranks
    sender.stall(sender.issue("send", peer=1))
    receiver.stall(receiver.issue("recv", peer=0))
    assert job.open().findings == []


def test_in_a_cycle_the_rank_whose_calls_changed_is_named():
    job = after_two_steps()
    for rank in job.ranks:
        rank.add_group("1", range(3))
    wait_in_all_reduce(job.ranks[:2])
    job.ranks[2].stall(job.ranks[2].issue("barrier", group="1", source="train.py:30"))
    finding = only_finding(job)
    assert summary(finding) == ("hang", "error", 2, [2])
    assert (finding.where, finding.source) == ("barrier #1 on group 1 (train.py:30), against all_reduce", "train.py:30")
    assert "while rank 0 waits in all_reduce #3 on group 0" in finding.message


@pytest.mark.parametrize("freedom", [{"other_threads": ["loader"]}, {"is_on_device": True}])
def test_a_rank_that_can_still_make_a_call_proves_no_deadlock(freedom):
    assert receiving_first(**freedom).open().findings == []
    finding = only_finding(receiving_first(for_s=10, **freedom))
    assert summary(finding) == ("hang", "warning", 2, [0, 1])
    assert "no deadlock is proven" in finding.message


def test_a_peer_that_has_returned():
    job = after_two_steps()
    wait_in_all_reduce(job.ranks[:2])
    finding = only_finding(job)
    assert summary(finding) == ("hang", "error", 2, [2])
    assert finding.where == "all_reduce #3 on group 0 (train.py:2)"
    assert "rank 2 returned while ranks 0-1 wait" in finding.message


def test_a_call_that_only_one_rank_makes():
    job = after_two_steps()
    job.ranks[0].stall(job.ranks[0].issue("barrier"))
    finding = only_finding(job)
    assert summary(finding) == ("hang", "error", 2, [0])
    assert "a call that ranks 1-2 never made" in finding.message


def waiting_for_rank_2(for_s, **options):
    job = after_two_steps(**options)
    wait_in_all_reduce(job.ranks[:2], for_s=for_s)
    job.ranks[2].stall(for_s=for_s, source="loader.py:7")
    return job


@pytest.mark.parametrize(
    ("for_s", "hang_timeout_s", "severities"),
    [
        (7.9, None, []),
        (8, None, ["warning"]),
        (1799, None, ["warning"]),
        (1800, None, ["error"]),
        (4.9, 20, []),
        (5, 20, ["warning"]),
        (20, 20, ["error"]),
    ],
)
def test_a_long_wait_is_a_warning_until_it_times_out(for_s, hang_timeout_s, severities):
    findings = waiting_for_rank_2(for_s, hang_timeout_s=hang_timeout_s).open().findings
    assert [summary(finding) for finding in findings] == [("hang", severity, 2, [2]) for severity in severities]


def test_a_long_wait_names_the_line_of_the_late_rank():
    finding = only_finding(waiting_for_rank_2(30))
    assert finding.where == "train (loader.py:7), awaited in all_reduce #3 on group 0 (train.py:2)"
    assert (finding.source, finding.evidence["stack"]) == ("loader.py:7", ["loader.py:7 in train"])
    assert "rank 2 is stuck outside any collective at loader.py:7" in finding.message


@pytest.mark.parametrize(("for_s", "severity"), [(59, "warning"), (60, "error")])
def test_a_job_that_is_interrupted_after_a_minutes_wait_had_hung(for_s, severity):
    job = waiting_for_rank_2(for_s)
    for rank in job.ranks:
        rank.end("interrupted")
    assert summary(only_finding(job)) == ("hang", severity, 2, [2])


@pytest.mark.parametrize(("for_s", "num_findings"), [(7.9, 0), (8, 1)])
def test_a_rank_that_came_in_the_end_leaves_only_a_remark(for_s, num_findings):
    job = after_two_steps(2)
    early, late = job.ranks
    call = early.issue("all_reduce")
    early.stall(call, for_s=for_s)
    early.complete(call)
    late.stall(for_s=for_s, source="loader.py:7")
    late.collective("all_reduce")
    for rank in job.ranks:
        rank.end("returned")
    findings = job.open().findings
    assert [summary(finding) for finding in findings] == [("hang", "info", 2, [1])] * num_findings
    assert all("rank 1 was busy outside any collective at loader.py:7" in finding.message for finding in findings)


@pytest.mark.parametrize(("for_s", "num_findings"), [(19, 0), (20, 1)])
def test_ranks_that_all_stand_still_outside_any_collective(for_s, num_findings):
    job = after_two_steps(2, hang_timeout_s=20)
    for rank in job.ranks:
        rank.stall(for_s=for_s, source="loader.py:7")
    findings = job.open().findings
    assert [summary(finding) for finding in findings] == [("hang", "error", 2, [0, 1])] * num_findings
    assert all("ranks 0-1 have not moved for 20 s" in finding.message for finding in findings)


KILLED = {"error": "SIGKILL", "signal": "SIGKILL", "time_ns": 0}
TERMINATED = {"error": "SIGTERM", "signal": "SIGTERM", "cause": "terminated", "time_ns": 0}
ABORTED = {"error": "SIGABRT", "signal": "SIGABRT", "time_ns": 0}


@pytest.mark.parametrize(
    ("of_waiting", "of_stuck", "kind"),
    [
        (TERMINATED, TERMINATED, "hang"),
        (ABORTED, TERMINATED, "hang"),
        (ABORTED, KILLED, "hang"),
        (KILLED, KILLED, "hang"),
        (TERMINATED, KILLED, "crash"),
        (ABORTED, {"error": "SIGSEGV", "signal": "SIGSEGV", "time_ns": 0}, "crash"),
    ],
)
def test_a_hang_stays_a_hang_unless_the_stuck_rank_died_first(of_waiting, of_stuck, kind):
    job = waiting_for_rank_2(100)
    for rank in job.ranks:
        rank.end("died", **of_stuck if rank.number == 2 else of_waiting)
    finding = only_finding(job)
    assert (summary(finding), finding.source) == ((kind, "error", 2, [2]), "loader.py:7")


def test_a_time_limit_during_a_usual_evaluation_is_no_hang():
    job = RunBuilder(2)
    waiting, evaluating = job.ranks
    for for_s in (256, 128):
        call = waiting.issue("barrier")
        waiting.stall(call, for_s=for_s)
        evaluating.stall(for_s=for_s)
        if for_s == 256:
            waiting.complete(call)
            evaluating.collective("barrier")
    for rank in job.ranks:
        rank.end("died", **TERMINATED)
    assert [finding.kind for finding in job.open().findings if finding.severity == "error"] == ["crash"]


@pytest.mark.parametrize(("hang_timeout_s", "limit"), [(None, "the process group's timeout"), (600, "hang_timeout")])
def test_the_advice_names_a_limit_that_the_job_has(hang_timeout_s, limit):
    assert only_finding(waiting_for_rank_2(30, hang_timeout_s=hang_timeout_s)).advice.endswith(f"raise {limit}")


def test_the_users_frames_are_shown_with_the_librarys_that_matter():
    loader = [f"torch/utils/data/dataloader.py:1 in {name}" for name in ("__next__", "_next_data", "_try_get_data")]
    own = ["train.py:1 in <module>", "train.py:9 in main", "train.py:5 in fetch"]
    waits = [f"python3.11/{name}.py:1 in wait" for name in ("queues", "connection", "selectors")]
    job = after_two_steps()
    wait_in_all_reduce(job.ranks[:2], for_s=30)
    job.ranks[2].event(events.Stall(30, 30, [], source="train.py:5", frames=own + loader + waits))
    job.ranks[2].end("running")
    finding = only_finding(job)
    assert finding.headline.endswith("at train.py:5, in a DataLoader")
    assert [line.strip() for line in finding.details[2:]] == [*own[1:], loader[0], loader[2], waits[2]]


@pytest.mark.parametrize("mistake", ["send", "recv"])
def test_the_rank_that_names_a_wrong_peer_in_the_first_step(mistake):
    job = RunBuilder(4)
    first, second, third, last = job.ranks
    if mistake == "send":
        first.collective("send", peer=1)
        second.collective("recv", peer=0)
        calls = {first: ("barrier", None), second: ("send", 3), third: ("recv", 1), last: ("recv", 2)}
    else:
        calls = {first: ("send", 1), second: ("recv", 3), third: ("recv", 1), last: ("barrier", None)}
    for rank, (op, peer) in calls.items():
        rank.stall(rank.issue(op, peer=peer, source=f"train.py:{rank.number}"))
    finding = only_finding(job)
    assert summary(finding) == ("hang", "error", 0, [1])
    assert "which fits nobody's call" in finding.headline


def test_ranks_in_different_calls_are_not_said_to_wait_in_one():
    job = RunBuilder(2)
    job.ranks[0].stall(job.ranks[0].issue("recv", peer=1))
    job.ranks[1].stall(job.ranks[1].issue("barrier"))
    assert only_finding(job).headline.endswith("ranks 0-1 wait for each other, in different calls")


@pytest.mark.parametrize(
    ("catching", "votes", "step"), [([1], False, 2), ([1], True, 6), ([0, 1, 2], False, 6), ([0], False, 6)]
)
def test_an_exception_that_only_the_culprit_caught_is_the_cause(catching, votes, step):
    job = after_two_steps()
    for rank in job.ranks:
        if rank.number in catching:
            rank.event(events.Raised("OutOfMemoryError: no room", "Net.encoder", "model.py:4"))
        for _ in range(4):
            rank.collective("all_reduce", phase="user" if votes else "backward")
            rank.end_step()
    wait_in_all_reduce(job.ranks[::2])
    finding = only_finding(job)
    assert summary(finding) == ("hang", "error", step, [1])
    assert ("caught OutOfMemoryError" in finding.headline, finding.source == "model.py:4") == (step == 2,) * 2


def failing_after(*busy_s):
    """Each rank is busy for so long, and then calls. The first gives up after 60 s, and the late ones fail at once."""
    job = after_two_steps(len(busy_s))
    for rank, own_s in zip(job.ranks, busy_s, strict=True):
        if own_s:
            rank.stall(for_s=own_s * 0.6, source="save.py:4")
        rank.time_s += own_s
        call = rank.issue("all_reduce")
        is_late = own_s > min(busy_s) + 60
        rank.time_s += 0 if is_late else min(busy_s) + 60 - own_s
        error = "RuntimeError: Connection closed by peer" if is_late else "RuntimeError: Timed out"
        rank.complete(call, error)
        rank.end("raised", error=error, source=f"train.py:{2 + is_late}", traceback=f"the stack of {rank.number}")
    return job


@pytest.mark.parametrize("busy_s", [(0, 0, 90), (20, 20, 200)])
def test_a_rank_that_comes_only_after_its_peers_have_timed_out_is_named(busy_s):
    finding = only_finding(failing_after(*busy_s))
    assert summary(finding) == ("hang", "error", 2, [2]) and finding.source == "save.py:4"
    errors = [(error["ranks"], error["error"], error["traceback"]) for error in finding.evidence["errors"]]
    assert errors == [
        ([0, 1], "RuntimeError: Timed out", "the stack of 0"),
        ([2], "RuntimeError: Connection closed by peer", "the stack of 2"),
    ]


def test_a_slow_rank_that_came_in_time_is_not_blamed_for_a_timeout():
    assert {finding.kind for finding in failing_after(0, 0, 55).open().findings} == {"crash"}
