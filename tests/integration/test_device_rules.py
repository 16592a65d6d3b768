"""Jobs under NCCL's and HCCL's rules, on the double of a device."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import device_double
import fault_injection
import pytest
import stop_injection
import torch
import torch.distributed as dist
from forked import run_ranks
from jobs import batch, loop, only_error, rank, rows, seeded, verdict
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP

import probe

pytestmark = pytest.mark.slow
on_each_back_end = pytest.mark.parametrize("manner", device_double.MANNERS)


def test_the_double_keeps_the_rules():
    def train():
        host_group = dist.new_group(backend="gloo")
        dist.barrier()
        values = torch.ones(2)
        if rank() == 1:
            dist.barrier(host_group)
            dist.all_reduce(values)
            dist.send(values, 0, tag=1)
            # A process that ends takes its unfinished sends along.
            return dist.barrier()
        work = dist.all_reduce(values, async_op=True)
        seen = [work.get_future().done(), work.wait(), work.is_completed(), values.tolist()]
        dist.barrier(host_group)
        dist.recv(values, 1, tag=2)
        dist.barrier()
        return [*seen, values.sum().item()]

    assert run_ranks(train, 2, manner="nccl")[0] == [True, True, False, [1, 1], 4]


def ways_to_wait():
    values = batch(0)
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, batch(1), 1 - rank()), dist.P2POp(dist.irecv, values, 1 - rank())]
    )
    for work in works:
        work.wait()
    dist.all_reduce(values, async_op=True).get_future().wait()
    dist.all_reduce(values)
    model, works = seeded(), []
    model.fc1.weight.register_post_accumulate_grad_hook(lambda p: works.append(dist.all_reduce(p.grad, async_op=True)))
    loop(model, 2, after_backward=lambda step: works.pop().wait())
    loop(DDP(seeded()), 2)
    hooked = DDP(seeded())
    hooked.register_comm_hook(None, default_hooks.allreduce_hook)
    loop(hooked, 2)


@on_each_back_end
def test_results_are_read_only_once_they_are_there(record_ranks, manner):
    query = """SELECT rank, name, hash FROM records
        WHERE kind = 'collective' AND role = 'output' AND name <> 'broadcast' AND dtype = 'float32'
        ORDER BY rank, call"""
    run = record_ranks(ways_to_wait, 2, manner=manner)
    assert rows(run, query) == rows(record_ranks(ways_to_wait, 2), query)
    assert rows(run, "SELECT op FROM aligned WHERE completed_ns IS NULL") == []


def test_a_stall_is_reported_while_the_launch_queue_is_full(record_ranks):
    def train():
        model = seeded()
        dist.barrier()
        if rank() == 0:
            dist.all_reduce(torch.ones(2))
            loop(model, 1000)

    run = record_ranks(train, 2, may_fail=True, manner="nccl", replay=False)
    assert verdict(run) == ("hang", 0, [0, 1])
    assert only_error(run).evidence["waits"][0]["in"] == "all_reduce #2 on group 0"


def test_a_device_that_waits_for_a_slow_host_is_no_deadlock(record_ranks):
    def train():
        host_group = dist.new_group(backend="gloo")
        dist.barrier()
        if rank() == 0:
            dist.all_reduce(torch.ones(2))
            time.sleep(5)
        dist.barrier(host_group)
        if rank() == 1:
            dist.all_reduce(torch.ones(2))
        probe.step()
        return "done"

    run = record_ranks(train, 2, may_fail=True, manner="nccl")
    assert (run.results, run.findings) == (["done", "done"], [])


def corpus():
    """The first plan for each fault, and for each layout without one. The two back ends take turns."""
    plans = {}
    for plan in map(fault_injection.make_plan, range(400)):
        if plan.level == "module":
            plans.setdefault(plan.fault or plan.layout, plan)
    return [
        pytest.param(plan, device_double.MANNERS[index % 2], id=name)
        for index, (name, plan) in enumerate(plans.items())
    ]


@pytest.mark.parametrize(("plan", "manner"), corpus())
def test_a_fault_of_the_accuracy_benchmark(tmp_path, plan, manner):
    wrong, run = fault_injection.judge(plan, tmp_path / "run", manner)
    assert wrong is None, f"{plan}\n{run}"


# The verdict on a slow rank depends on the machine's load, so that is left to the benchmark.
STOPS = [fault for fault, expected in stop_injection.FAULTS.items() if expected.kind != "straggler"]


@pytest.fixture(scope="module")
def stops():
    """They run side by side, since their ranks mostly sleep."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        results = {}
        for seed, fault in enumerate(STOPS):
            for manner in device_double.MANNERS:
                plan = replace(stop_injection.make_plan(seed, fault), manner=manner)
                results[fault, manner] = pool.submit(stop_injection.judge, plan, tempfile.mkdtemp(dir=folder))
        yield results


@on_each_back_end
@pytest.mark.parametrize("fault", STOPS)
def test_a_hang_or_a_kill(stops, fault, manner):
    wrong, _, run = stops[fault, manner].result()
    assert wrong is None, str(run)


@pytest.mark.parametrize("manner", [None, "nccl"])
def test_a_steps_times(record_ranks, manner):
    def load(step):
        time.sleep(0.5 * rank())
        return torch.ones(6 + rank(), 8)

    def train():
        loop(DDP(seeded()), 4, data=load)

    run = record_ranks(train, 2, manner=manner, level="auto")
    query = """SELECT waited_s > 0 AS waited, between_passes_s >= 0.45 AS loaded, gc_s >= 0 AS collected, input_numel
        FROM timings WHERE step = 2 ORDER BY rank"""
    early, late = rows(run, query)
    assert (early[0], early[3], late[1:]) == (True, 48, (True, True, 56))
