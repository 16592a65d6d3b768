"""A thread never reads the tensors of a model that another one trains, and never ends another's step."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from jobs import Net, batch, column, fingerprint, loop, rows, seeded, verdict
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

STEPS = "SELECT ended_by FROM steps WHERE ended_by <> 'exit' ORDER BY step"


class Other(Net):
    pass


def on_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_a_model_on_another_thread_reads_no_gradient_and_ends_no_step(record, monkeypatch):
    readers = set()

    class Watched(nn.Parameter):
        @property
        def grad(self):
            readers.add(threading.get_ident())
            return super().grad

        @grad.setter
        def grad(self, value):
            torch.Tensor.grad.__set__(self, value)

    def train():
        model, other = seeded(), Other()
        model.fc1.weight = Watched(model.fc1.weight.data)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            model(batch(step)).sum().backward()
            on_thread(other, batch(step))
            on_thread(model, batch(step))
            optimizer.step()
            optimizer.zero_grad()
            on_thread(other, batch(step))

    run = record(train)
    assert readers == {threading.get_ident()}
    assert column(run, STEPS) == ["update"] * 3
    assert column(run, "SELECT count(*) FROM calls WHERE name = 'Other'") == [6]
    assert run.findings == []


def test_two_trainers_are_both_recorded_and_the_first_ends_the_steps(record):
    def train():
        model, other = seeded(), Other()
        optimizer = torch.optim.SGD(other.parameters(), 0.1)
        with ThreadPoolExecutor(1) as pool:
            loop(model, 4, after_backward=lambda _: pool.submit(loop, other, 2, optimizer=optimizer).result())
        return fingerprint(model, []), fingerprint(other, [])

    run = record(train)
    assert run.results == [train()]
    assert column(run, STEPS) == ["update"] * 4
    updates = (
        "SELECT name, count(*) FROM records WHERE role = 'updated' AND name LIKE '%fc1.bias' GROUP BY 1 ORDER BY 1"
    )
    assert rows(run, updates) == [("Net.fc1.bias", 4), ("Other.fc1.bias", 8)]
    assert run.findings == []


def test_the_steps_follow_the_training_to_another_thread(record):
    run = record(lambda: on_thread(lambda: loop(num_steps=4, data=lambda step: batch(step) / (step != 2))))
    assert column(run, STEPS) == ["update"] * 4
    assert verdict(run) == ("overflow", 2, [0])


def test_level_op_says_that_it_misses_the_operators_of_another_trainer(record):
    run = record(lambda: on_thread(loop), level="op")
    assert [finding.where for finding in run.findings] == ["operators: threads"]


def test_stacks_are_sampled_safely_while_garbage_is_collected():
    program = """
import gc, sys, threading, time
from probe.worker_hooks import kernels
from probe.worker_hooks.capture import stacks

class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        time.sleep(0)

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def work():
    while True:
        descend(300)
        descend(3)

worker = threading.Thread(target=work, daemon=True)
worker.start()
gc.set_threshold(20)
deadline = time.monotonic() + 2
while time.monotonic() < deadline:
    Cycle()
    frames = stacks.walk(kernels.current_frames().get(worker.ident))
    assert frames[0].f_code.co_name == "_bootstrap"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_pass_that_ran_while_another_thread_had_the_steps_is_not_taken_for_loss_code(record):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **kwargs or {})

    def train():
        model, other = seeded(), seeded()
        seeded()(batch(0))
        side = threading.Thread(target=lambda: (other(batch(0)).sum().backward(), has_trained.set(), may_end.wait()))
        side.start(), has_trained.wait()
        loss = model(batch(0)).sum()
        may_end.set(), side.join()
        with Names():
            loss.backward()

    names, has_trained, may_end = [], threading.Event(), threading.Event()
    record(train, level="auto")
    assert "aten.mm.default" in names and "aten.copy_.default" not in names
