"""Seeded jobs on the double of a device's back end, with a hang, a kill or a slow rank planted at random.

A supervisor treats the ranks as torchrun would: once one has failed, the others get SIGTERM.
"""

import ctypes
import gc
import os
import random
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import device_double
import torch
import torch.distributed as dist
from forked import PATIENCE_S, started_ranks
from torch import nn

import probe

WIDTH = 8
WATCHDOG_S = 14
TIME_LIMIT_S = 13
# Of a job with a slow rank, whose layers sleep so that ranks can share cores.
STEP_S = 0.4
NUM_TIMED_STEPS = 36
NUM_ROWS = 20

_DATA_PARALLEL = ("ddp", "fsdp2", "overlapped")
_ALL = (*_DATA_PARALLEL, "tensor parallel", "pipeline")


def stuck():
    threading.Event().wait()


def next_batch(batches):
    return next(batches)


def call_alone(group):
    dist.all_reduce(torch.ones(2), group=group)


def reduce_on(group):
    dist.all_reduce(torch.ones(2), group=group)


def transfer(operation, tensor, peer):
    (work,) = dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)])
    work.wait()


def fail():
    raise torch.OutOfMemoryError("CUDA out of memory")


def hoard(held):
    held.append(torch.ones(10_000_000, device="cpu")), time.sleep(0.3)


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


class Expected(NamedTuple):
    layouts: tuple[str, ...]
    kind: str
    # Words of the verdict, and the function whose first line it must name.
    cause: str
    function: object = None
    is_deadlock: bool = False


FAULTS = {
    "stuck, then the watchdog": Expected(_ALL, "hang", "watchdog", stuck),
    "stuck, then the time limit": Expected(_ALL, "hang", "SIGTERM", stuck),
    "stuck before a barrier": Expected(_ALL, "hang", "awaited in barrier", stuck),
    "stuck loader": Expected(_DATA_PARALLEL, "hang", "DataLoader", next_batch),
    "call on another group": Expected(_ALL, "hang", "deadlock", call_alone, is_deadlock=True),
    "groups in another order": Expected(_ALL, "hang", "deadlock", reduce_on, is_deadlock=True),
    "missing send": Expected(("pipeline",), "hang", "deadlock", transfer, is_deadlock=True),
    "wrong peer": Expected(("pipeline",), "hang", "fits nobody", transfer, is_deadlock=True),
    "caught exception": Expected(("ddp", "overlapped"), "hang", "caught OutOfMemoryError", fail, is_deadlock=True),
    "memory kill": Expected(_ALL, "crash", "host memory rose", hoard),
    "segfault": Expected(_ALL, "crash", "SIGSEGV", segfault),
    "abort": Expected(_ALL, "crash", "SIGABRT", abort),
    "exception": Expected(_ALL, "crash", "raised OutOfMemoryError", fail),
    **{
        f"{how} {cause}": Expected(_DATA_PARALLEL, "straggler", cause)
        for how in ("steady", "rotating")
        for cause in ("data loading", "compute", "garbage collection", "longer inputs")
    },
}


@dataclass(frozen=True)
class Plan:
    seed: int
    # None for a healthy job.
    fault: str | None
    layout: str
    manner: str
    level: str
    num_ranks: int
    rank: int
    step: int

    @property
    def is_timed(self):
        return self.fault is None or FAULTS[self.fault].kind == "straggler"

    @property
    def rotates(self):
        return (self.fault or "").startswith("rotating")


def make_plan(seed, fault):
    choose = random.Random(seed)
    layout = choose.choice(FAULTS[fault].layouts if fault else _ALL)
    num_ranks = 4 if layout in ("pipeline", "tensor parallel") else 3
    last_sender = {"missing send": num_ranks - 2, "wrong peer": num_ranks - 3}.get(fault, num_ranks - 1)
    level = "auto" if fault is None or FAULTS[fault].kind == "straggler" else choose.choice(("auto", "module"))
    manner = device_double.MANNERS[seed % 2]
    return Plan(seed, fault, layout, manner, level, num_ranks, choose.randint(0, last_sender), choose.randint(1, 3))


class Net(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.before = before

    def forward(self, x):
        self.before(x)
        return self.down(self.up(x).tanh())


class Batches(torch.utils.data.Dataset):
    def __init__(self, lost):
        self.lost = lost

    def __getitem__(self, index):
        if index == self.lost:
            time.sleep(PATIENCE_S)
        return index


class Job:
    """One rank."""

    def __init__(self, plan, marker):
        self.plan, self.marker, self.rank, self.step = plan, marker, dist.get_rank(), None
        torch.manual_seed(plan.seed)
        self.model = self.wrapped = Net(self.in_forward)
        self.works = []
        self.groups = [dist.new_group(), dist.new_group()]
        mesh = dist.init_device_mesh("cpu", (plan.num_ranks,))
        if plan.layout == "ddp":
            self.wrapped = nn.parallel.DistributedDataParallel(self.model)
        elif plan.layout == "fsdp2":
            torch.distributed.fsdp.fully_shard(self.model, mesh=mesh)
        elif plan.layout == "tensor parallel":
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

            parallelize_module(self.model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        elif plan.layout == "overlapped":
            for parameter in self.model.parameters():
                parameter.register_post_accumulate_grad_hook(self.reduce)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, foreach=False)

    def reduce(self, parameter):
        self.works.append(dist.all_reduce(parameter.grad, async_op=True))

    def strikes(self, *faults):
        plan = self.plan
        if plan.fault not in faults or (plan.rank, plan.step) != (self.rank, self.step):
            return False
        self.marker.touch()
        return True

    def delay_s(self, cause):
        """A steady rank is a tenth slower. Those that take turns are a fifth."""
        plan = self.plan
        if plan.fault == f"rotating {cause}":
            return 0.2 * STEP_S * (self.step % plan.num_ranks == self.rank)
        return 0.1 * STEP_S * (plan.fault == f"steady {cause}" and self.rank == plan.rank)

    def in_forward(self, x):
        if self.strikes("stuck, then the watchdog"):
            stuck()
        if self.strikes("exception", "caught exception"):
            fail()
        if self.strikes("segfault"):
            segfault()
        if self.plan.is_timed:
            share = 1 / self.plan.num_ranks if self.plan.layout == "pipeline" else 1
            time.sleep(share * STEP_S * len(x) / NUM_ROWS + self.delay_s("compute"))
        if delay_s := self.delay_s("garbage collection"):
            collect_for(delay_s)

    def load(self, batches):
        if self.strikes("stuck, then the time limit"):
            stuck()
        self.strikes("stuck loader")
        next_batch(batches)
        time.sleep(self.delay_s("data loading"))
        x = torch.randn(round(NUM_ROWS * (1 + self.delay_s("longer inputs") / STEP_S)), WIDTH)
        return x + self.rank if self.plan.layout in _DATA_PARALLEL else x

    def passes(self, x):
        if self.plan.layout != "pipeline":
            self.wrapped(x).square().mean().backward()
            while self.works:
                self.works.pop().wait()
            return
        if self.rank > 0:
            transfer(dist.irecv, x, self.rank - 1)
        y = self.model(x.requires_grad_())
        if self.rank == self.plan.num_ranks - 1:
            y.square().mean().backward()
        else:
            if not self.strikes("missing send"):
                transfer(dist.isend, y.detach(), self.rank + 1 + self.strikes("wrong peer"))
            gradient = torch.zeros_like(y)
            transfer(dist.irecv, gradient, self.rank + 1)
            y.backward(gradient)
        if self.rank > 0:
            transfer(dist.isend, x.grad, self.rank - 1)

    def after_passes(self):
        if self.strikes("abort"):
            abort()
        if self.strikes("memory kill"):
            held = []
            for _ in range(5):
                hoard(held)
            os.kill(os.getpid(), signal.SIGKILL)
        if self.strikes("call on another group"):
            call_alone(self.groups[1])
        if self.plan.fault == "groups in another order":
            for group in self.groups[:: -1 if self.strikes(self.plan.fault) else 1]:
                reduce_on(group)
        if self.strikes("stuck before a barrier"):
            stuck()
        if self.plan.fault in ("stuck before a barrier", "call on another group"):
            dist.barrier()

    def train(self):
        plan = self.plan
        for group in (None, *self.groups):
            dist.barrier(group)
        batches = iter(range(NUM_TIMED_STEPS))
        if plan.fault == "stuck loader":
            dataset = Batches(plan.step if self.rank == plan.rank else None)
            options = {"sampler": range(9), "num_workers": 1, "multiprocessing_context": "fork"}
            batches = iter(torch.utils.data.DataLoader(dataset, batch_size=None, **options))
        for self.step in range(NUM_TIMED_STEPS if plan.is_timed else 6):
            x = self.load(batches)
            self.optimizer.zero_grad()
            try:
                self.passes(x)
            except torch.OutOfMemoryError:
                if plan.fault != "caught exception":
                    raise
                continue
            self.after_passes()
            self.optimizer.step()
        dist.barrier(self.groups[0])


def collect_for(seconds):
    garbage = [[] for _ in range(20_000)]
    deadline = time.monotonic() + seconds
    while garbage and time.monotonic() < deadline:
        gc.collect()


class Result(NamedTuple):
    # None if the verdict is right.
    wrong: str | None
    # From the fault to the first verdict on a deadlock.
    delay_s: float | None
    run: probe.Run


def judge(plan, folder):
    output, marker = Path(folder, "run"), Path(folder, "struck")
    expected = FAULTS.get(plan.fault)
    has_watchdog = plan.fault in ("stuck, then the watchdog", "stuck loader")
    options = {"manner": plan.manner, "level": plan.level, "timeout_s": WATCHDOG_S if has_watchdog else PATIENCE_S}
    with started_ranks(lambda: Job(plan, marker).train(), plan.num_ranks, output, **options) as (processes, results):
        if expected is not None and expected.is_deadlock:
            run = _await_error(output, marker)
            return Result(_wrong(plan, run), time.time() - marker.stat().st_mtime, run)
        _supervise(processes, results, marker, TIME_LIMIT_S if not has_watchdog else PATIENCE_S)
    run = probe.open(output)
    return Result(_wrong(plan, run), None, run)


def _await_error(output, marker):
    deadline = time.monotonic() + PATIENCE_S
    while not marker.exists():
        assert time.monotonic() < deadline, "the job never got to its fault"
        time.sleep(0.1)
    while True:
        time.sleep(1)
        run = probe.open(output)
        if not run.ok or time.time() > marker.stat().st_mtime + TIME_LIMIT_S:
            return run


def _supervise(processes, results, marker, time_limit_s):
    """A rank that has raised leaves a result while its peers have none."""
    deadline = time.monotonic() + PATIENCE_S
    while any(process.is_alive() for process in processes):
        assert time.monotonic() < deadline, "the job never ended"
        is_due = marker.exists() and time.time() > marker.stat().st_mtime + time_limit_s
        has_raised = marker.exists() and any(path.exists() for path in results)
        if is_due or has_raised or any(process.exitcode for process in processes):
            for process in processes:
                process.terminate()
            for process in processes:
                process.join(5)
            return
        time.sleep(0.1)


def _wrong(plan, run):
    alarms = [finding for finding in run.findings if finding.severity != "info"]
    if plan.fault is None:
        return "false alarm" if alarms else None
    if not alarms:
        return "missed"
    expected, first = FAULTS[plan.fault], alarms[0]
    culprits = list(range(plan.num_ranks)) if plan.rotates else [plan.rank]
    if (first.kind, first.ranks) != (expected.kind, culprits):
        return "wrong kind or rank"
    if expected.kind == "straggler":
        is_right = (first.evidence["cause"], first.evidence["rotates"]) == (expected.cause, plan.rotates)
        return None if is_right else "wrong cause"
    if (first.severity, first.step) != ("error", plan.step):
        return "wrong severity or step"
    if first.source != f"{__file__}:{expected.function.__code__.co_firstlineno + 1}":
        return "wrong line"
    return None if expected.cause in f"{first.where} {first.message}" else "wrong cause"
