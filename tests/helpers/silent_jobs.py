"""What the tests of silent errors share: small jobs that take `faulty`, and a look at both of their twins."""

import functools

import pytest
import torch
import torch.nn.functional as F
from jobs import batch
from recording import slow

at_each_level = pytest.mark.parametrize("level", ["auto", slow("module"), slow("op")])


def loss_of(model, step):
    x = batch(step)
    return F.mse_loss(model(x).float(), x[:, :4] - x[:, 4:])


def fit(model, optimizer, steps, *, after_update=None):
    """`steps` is their number, or a range."""
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        if after_update:
            after_update(step)


def adam(model, lr=0.02):
    return torch.optim.AdamW(model.parameters(), lr=lr)


def alarms(run):
    """A busy machine earns the warnings about time."""
    return [found for found in run.findings if found.severity != "info" and found.kind not in ("hang", "straggler")]


def only_alarm(record, train, *args, **options):
    """Of the faulty twin. The fixed one must have none."""
    healthy = record(functools.partial(train, False), *args, **options)
    assert alarms(healthy) == [], str(healthy)
    run = record(functools.partial(train, True), *args, **options)
    assert len(alarms(run)) == 1, str(run)
    return alarms(run)[0]


def facts(finding):
    return finding.kind, finding.step, finding.where
