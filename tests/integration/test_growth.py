"""Work and bytes grow no faster than the job. They are counted, since tests measure no time."""

import sys

import pytest
import torch
from jobs import batch, column, loop, rows, seeded
from torch import nn

from probe.storage.journal import dictionary, writer
from probe.worker_hooks import session
from probe.worker_hooks.capture import pytree


def calls_into_python(function):
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


class MakesModules(nn.Linear):
    def forward(self, x):
        return nn.Tanh()(super().forward(x))


def with_modules_made_in_forward(num_layers):
    loop(nn.Sequential(*(MakesModules(8, 8) for _ in range(num_layers))), 2)


def with_an_optimizer_for_each_parameter(num_layers):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(num_layers)))
    optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
    for step in range(2):
        model(batch(step)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("job", [with_modules_made_in_forward, with_an_optimizer_for_each_parameter])
def test_ten_times_the_layers_are_ten_times_the_work(record, job):
    (small,) = record(lambda: calls_into_python(lambda: job(10))).results
    (large,) = record(lambda: calls_into_python(lambda: job(100))).results
    assert large < 11 * small


class Captioned(nn.Linear):
    def forward(self, x, caption):
        return super().forward(x)


def test_a_step_writes_only_its_own_rates_shapes_and_texts(record, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(dictionary, "MAX_VALUES", 8)

    def train():
        model = Captioned(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        journal = session.current.recorder.journal
        sizes = []
        for step in range(100, 160):
            model(torch.ones(step, 8), f"caption {step}").mean().backward()
            optimizer.step()
            schedule.step()
            sizes.append(journal.uncommitted_bytes)
        return sizes, journal.segment, len(journal.arguments)

    run = record(train)
    ((sizes, num_segments, num_held),) = run.results
    assert num_segments > 5 and num_held <= 10
    assert max(sizes[-20:]) < 1.2 * max(sizes[:20])
    query = "SELECT r.shape[1], c.arguments FROM records r JOIN calls c ON r.call = c.seq WHERE r.role = 'input'"
    found = rows(run, f"{query} ORDER BY r.seq")
    assert [size for size, _ in found] == list(range(100, 160))
    assert all(f"caption {size}" in arguments for size, arguments in found)


def test_an_expanded_tensor_is_read_once(record):
    mask = torch.tensor([0.0, -torch.inf, 2.0]).expand(1 << 20, 1 << 10, 3)
    run = record(lambda: nn.Identity()(mask) is None)
    query = "SELECT num_inf, num_zero, max, sketch FROM records WHERE role = 'input'"
    assert rows(run, query) == [(1 << 30, 1 << 30, 2.0, None)]


@pytest.mark.parametrize(("last", "expected"), [(torch.tensor(torch.nan), ["nested values"]), (1.0, [])])
def test_a_tensor_past_the_limit_of_a_list_is_said_to_be_unread(record, last, expected):
    def train():
        nn.Identity()([0.0] * pytree.MAX_ITEMS + [last])
        loop(seeded())

    run = record(train)
    assert [finding.where for finding in run.findings] == expected
    assert column(run, "SELECT count(*) FROM records WHERE name = 'Identity'") == [0]
