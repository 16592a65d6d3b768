"""Mismatched collectives, deadlocks and crashes in real jobs, judged from their files while they hang."""

import faulthandler
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from forked import run_ranks
from jobs import loop, only_error, rank, rows, seeded, verdict
from recording import slow
from torch.nn.parallel import DistributedDataParallel as DDP

import probe
from probe.worker_hooks.torch.hooks.collectives import OPERATORS


@pytest.fixture
def stuck(record_ranks):
    def stuck(each_step, num_ranks=3, **capture):
        def train():
            for step in range(4):
                each_step(step)
                probe.step()

        return record_ranks(train, num_ranks, may_fail=True, **capture)

    return stuck


DISAGREEMENTS = {
    "operation": lambda odd: dist.barrier() if odd else dist.all_reduce(torch.ones(4)),
    "size": lambda odd: dist.all_reduce(torch.ones(400 if odd else 4)),
    "dtype": lambda odd: dist.all_reduce(torch.ones(4, dtype=torch.int32 if odd else torch.float32)),
    "reduce op": lambda odd: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
    "root": lambda odd: dist.broadcast(torch.ones(4), 2 if odd else 0),
    "splits": lambda odd: dist.all_to_all_single(torch.empty(6), torch.ones(6), [2] * 3, [3, 2, 1] if odd else [2] * 3),
}


@pytest.mark.parametrize("aspect", ["operation", "size", "reduce op", slow("dtype"), slow("root"), slow("splits")])
def test_the_rank_whose_call_differs(stuck, aspect):
    run = stuck(lambda step: DISAGREEMENTS[aspect]((rank(), step) == (1, 2)))
    assert verdict(run) == ("collective_mismatch", 2, [1])
    assert run.findings[0].evidence["differs_in"] == aspect
    assert run.findings[0].source.startswith(__file__)


@pytest.mark.parametrize("level", ["module", slow("op")])
def test_a_wait_inside_ddps_native_code_is_seen(record_ranks, level):
    def train():
        model = DDP(seeded(lambda: torch.nn.BatchNorm1d(8)))
        other = dist.new_group()
        loop(model, before=lambda step: dist.barrier(other) if rank() and step == 1 else None)

    assert verdict(record_ranks(train, 3, may_fail=True, level=level)) == ("hang", 1, [0])


@pytest.mark.parametrize("at_step", [slow(0), 2])
def test_a_missing_send_blames_the_sender_and_not_the_rank_that_waits_alone(stuck, at_step):
    def pass_along(step):
        if rank() > 0:
            dist.recv(torch.empty(2), rank() - 1)
        if rank() < 3 and (rank(), step) != (2, at_step):
            dist.send(torch.ones(2), rank() + 1)
        dist.barrier()

    assert verdict(stuck(pass_along, 4)) == ("hang", at_step, [2])


@pytest.mark.slow
def test_two_ranks_that_both_receive_first(stuck):
    run = stuck(lambda step: dist.recv(torch.empty(2), 1 - rank()) if step == 1 else None, 2)
    assert verdict(run) == ("hang", 1, [0, 1])
    assert [wait["for"] for wait in run.findings[0].evidence["waits"]] == [[1], [0]]


def test_a_group_that_one_member_never_makes(stuck):
    def each_step(step):
        if step == 1 and rank() != 1:
            dist.new_group([0, 1, 2])
        dist.barrier()

    assert verdict(stuck(each_step)) == ("hang", 1, [1])


def test_a_skipped_call_is_dated_from_where_the_ranks_slipped(stuck):
    run = stuck(lambda step: None if (rank(), step) == (2, 1) else dist.all_reduce(torch.ones(1)))
    assert verdict(run) == ("hang", 1, [2])
    assert "fell out of step" in run.findings[0].message


@pytest.mark.slow
def test_a_call_that_only_one_rank_makes_at_the_end(stuck):
    run = stuck(lambda step: dist.barrier() if (rank(), step) == (0, 3) else None)
    assert verdict(run) == ("hang", 3, [0])


def test_a_thread_that_will_answer_voids_the_proof(record_ranks):
    def train():
        def answer():
            time.sleep(3)
            dist.send(torch.ones(1), 1 - rank())

        thread = threading.Thread(target=answer)
        thread.start()
        dist.recv(torch.empty(1), 1 - rank())
        thread.join()
        return "done"

    run = record_ranks(train, 2, may_fail=True)
    assert (run.results, run.findings) == (["done", "done"], [])


def test_a_raising_rank_is_named_and_not_its_victims(record_ranks):
    def train():
        loop(DDP(seeded()), before=lambda step: {}["key"] if (rank(), step) == (2, 1) else None)

    run = record_ranks(train, 3, may_fail=True)
    assert verdict(run) == ("crash", 1, [2])
    assert "KeyError: 'key'" in run.findings[0].message and run.findings[0].evidence["victims"] == [0, 1]


def test_a_killed_rank_loses_no_finished_step(record_ranks):
    def train():
        loop(
            DDP(seeded()),
            before=lambda step: os.kill(os.getpid(), signal.SIGKILL) if (rank(), step) == (1, 2) else None,
        )

    run = record_ranks(train, 3, may_fail=True)
    assert verdict(run) == ("crash", 2, [1])
    counts = run.sql("SELECT count(*) AS n FROM records WHERE step = 1 AND kind <> 'collective' GROUP BY rank")[
        "n"
    ].to_pylist()
    assert len(counts) == 3 and len(set(counts)) == 1


def test_a_call_that_the_back_end_refuses_is_a_crash(stuck):
    run = stuck(lambda step: dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND) if step == 1 else None)
    assert (only_error(run).kind, only_error(run).step) == ("crash", 1)


def test_a_wrapped_error_is_placed_where_it_began(record):
    def train():
        try:
            seeded()(torch.ones(3))
        except RuntimeError as error:
            raise ValueError("the stage failed") from error

    error = only_error(record(train, raises=ValueError))
    assert error.where.startswith("Net.fc1") and "raised RuntimeError" in error.message


def test_a_rank_that_leaves_a_parameter_unused_is_named_at_that_step(record_ranks):
    def train():
        model = seeded()
        whole = model.forward

        def branch(step):
            model.forward = model.fc1.forward if (rank(), step) == (1, 2) else whole

        loop(DDP(model), 5, before=branch)

    run = record_ranks(train, 3, may_fail=True)
    assert verdict(run) == ("hang", 2, [1])
    assert "find_unused_parameters" in run.findings[0].message


@pytest.mark.slow
def test_of_a_sender_and_a_receiver_the_one_that_changed_its_size(stuck):
    def transfer(step):
        dist.send(torch.ones(2 if step == 2 else 4), 1) if rank() == 0 else dist.recv(torch.empty(4), 0)

    assert verdict(stuck(transfer, 2)) == ("collective_mismatch", 2, [0])


def test_a_collective_from_a_background_thread_is_told_as_such(stuck):
    def each_step(step):
        if (rank(), step) != (1, 2):
            dist.barrier()
            return
        saver = threading.Thread(target=dist.all_reduce, args=(torch.ones(2),), name="saver")
        saver.start()
        saver.join()

    finding = only_error(stuck(each_step))
    assert (finding.kind, finding.ranks) == ("collective_mismatch", [1])
    assert "on the thread saver" in finding.where and "a process group of its own" in finding.advice


def test_no_c10d_operator_is_unknown():
    names = {name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    assert names - {name for known in OPERATORS.values() for name in known} == {"check_for_nan"}


def test_the_jobs_own_faulthandler_stays(tmp_path):
    def train():
        with probe.attach(tmp_path / "run"):
            was_armed = faulthandler.is_enabled()
        is_disarmed = not faulthandler.is_enabled()
        with probe.attach(tmp_path / "run"):
            faulthandler.enable()
        return was_armed, is_disarmed, faulthandler.is_enabled()

    assert run_ranks(train, 1) == [(True, True, True)]
    assert list(tmp_path.rglob("fatal.txt")) == []


@pytest.mark.slow
def test_a_compilers_cache_file_is_never_the_source(record_ranks):
    def train():
        from torch.distributed._functional_collectives import all_reduce

        torch.compile(lambda x: all_reduce(x + 1, "sum", dist.group.WORLD) * 2)(torch.ones(2))

    run = record_ranks(train, 1)
    ((source, frames),) = rows(run, "SELECT source, frames FROM collectives JOIN stacks USING (stack)")
    assert source.startswith(__file__) and not any("torchinductor" in frame for frame in frames)
