"""The table `coverage`, from real training."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from jobs import Net, batch, column, loop, rows, seeded
from torch import nn

import probe
from probe.storage.signals import SIGNALS
from probe.worker_hooks import session

FORWARD = {"activations", "modules", "operators"}
UPDATE = {"weights", "gradients", "optimizer_state", "buffers"}


def missing(run, rank=0):
    """By step, without the one that the exit ends."""
    taken = column(run, f"SELECT signals FROM coverage WHERE rank = {rank} ORDER BY step")
    return [set(SIGNALS) - set(signals) for signals in taken[:-1]]


def train_with_pause(paused):
    """The part that is named is paused in step 1 of 3."""

    def part(name):
        return probe.pause() if (name, step) == (paused, 1) else contextlib.nullcontext()

    class Pausing(Net):
        def forward(self, x):
            with part("inner module"):
                x = self.fc1(x)
            return self.fc2(x)

    model = seeded(Pausing)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        with part("nothing"):
            pass
        with part("data"):
            x = batch(step)
        with part("evaluation"), torch.no_grad():
            model(x)
        with part("forward"):
            y = model(x)
        with part("loss"):
            loss = y.square().mean()
        with part("backward"):
            loss.backward()
        if dist.is_initialized():
            with part("collective"):
                dist.all_reduce(loss.detach())
        with part("update"):
            optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("paused", "lost"),
    [
        ("nothing", set()),
        ("data", set()),
        ("evaluation", FORWARD),
        ("forward", FORWARD | {"activation_gradients"}),
        ("inner module", FORWARD | {"activation_gradients"}),
        ("loss", {"operators"}),
        ("backward", {"loss", "activation_gradients", "operators"}),
        ("update", UPDATE | {"operators"}),
    ],
)
def test_a_pause_takes_away_what_it_covers(record, paused, lost):
    assert missing(record(lambda: train_with_pause(paused), level="op")) == [set(), lost, set()]


@pytest.mark.parametrize(
    ("paused", "lost"),
    [("collective", {"collective_values"}), ("backward", {"loss", "activation_gradients", "gradients"})],
)
def test_a_pause_on_several_ranks(record_ranks, paused, lost):
    run = record_ranks(lambda: train_with_pause(paused), 2, ranks=0)
    assert missing(run) == [{"operators"}, lost | {"operators"}, {"operators"}]
    assert missing(run, rank=1) == [set(SIGNALS)] * 3


def test_each_step_has_one_row_whatever_is_selected(record):
    run = record(loop, steps=1, level="step")
    query = "SELECT step, seq FROM {} ORDER BY step"
    assert rows(run, query.format("coverage")) == rows(run, query.format("steps"))
    assert missing(run) == [set(SIGNALS), {"modules", "operators"}, set(SIGNALS)]


def test_a_step_that_began_unselected_does_not_claim_its_forward_pass(record):
    def train():
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            loss = model(batch(step)).sum()
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()

    run = record(train, steps=1)
    assert column(run, "SELECT ended_by FROM steps ORDER BY step") == ["discard", "update", "exit"]
    assert missing(run)[1] == FORWARD | {"activation_gradients"}


def test_buffers_are_read_at_the_last_update(record):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    first, last = (torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model)

    def train():
        model(batch(0)).sum().backward()
        with probe.pause():
            first.step()
        last.step()

    assert missing(record(train)) == [UPDATE - {"buffers"} | {"operators"}]


def test_held_calls_take_away_the_forward_pass(record):
    run = record(lambda: loop(before=lambda step: session.current.recorder.policy.hold_calls(step == 1)))
    assert missing(run) == [{"operators"}, FORWARD | {"activation_gradients"}, {"operators"}]


def test_the_level_can_change_between_steps(record):
    def set_next_level(step):
        session.current.recorder.policy.set_level(["step", "module", "op", "op"][step])

    run = record(lambda: loop(num_steps=4, before=set_next_level), level="op")
    assert missing(run) == [set(), {"modules", "operators"}, {"operators"}, set()]
    assert column(run, "SELECT DISTINCT step FROM calls WHERE kind = 'op' ORDER BY step") == [0, 3]
    assert column(run, "SELECT DISTINCT step FROM calls WHERE name = 'Net.fc1' ORDER BY step") == [0, 2, 3]


def test_a_failed_hook_takes_away_its_signals_at_each_failure(tmp_path, monkeypatch):
    def break_updates(step):
        monkeypatch.undo()
        if step != 1:
            monkeypatch.setattr("probe.worker_hooks.torch.hooks.optimizers.Optimizers._record_state", None)

    with probe.attach(tmp_path / "run", level="op"):
        loop(before=break_updates)
    assert missing(probe.open(tmp_path / "run")) == [UPDATE, set(), UPDATE]
