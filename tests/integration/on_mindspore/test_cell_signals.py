"""Coverage and `probe.log` with MindSpore."""

import contextlib
import math

import mindspore as ms
import pytest
from cell_jobs import Net, batch, loop, rows
from mindspore import nn

import probe
from probe.storage.signals import SIGNALS
from probe.worker_hooks.mindspore import device_reader

FORWARD = {"activations", "modules", "operators"}


@pytest.mark.parametrize(
    ("paused", "lost"),
    [
        ("data", set()),
        ("evaluation", FORWARD),
        ("passes", FORWARD | {"activation_gradients", "loss", "gradients"}),
        ("update", {"weights", "gradients", "optimizer_state", "buffers", "operators"}),
    ],
)
def test_a_pause_takes_away_what_it_covers(record, paused, lost):
    def part(name, step):
        return probe.pause() if (name, step) == (paused, 1) else contextlib.nullcontext()

    def train():
        model = Net()
        optimizer = nn.SGD(model.trainable_params(), 0.05)
        gradients_of = ms.value_and_grad(lambda x: model(x).square().mean(), None, optimizer.parameters)
        for step in range(3):
            with part("data", step):
                x = batch(step) * 2
            with part("evaluation", step):
                model(x)
            with part("passes", step):
                _, gradients = gradients_of(x)
            with part("update", step):
                optimizer(gradients)

    taken = rows(record(train), "SELECT signals FROM coverage WHERE step < 3 ORDER BY step")
    assert [set(SIGNALS) - set(signals) for (signals,) in taken] == [{"operators"}, lost | {"operators"}, {"operators"}]


@pytest.mark.parametrize("measured_in_place", [(), ("cpu",)])
def test_log_takes_tensors(record, monkeypatch, measured_in_place):
    monkeypatch.setattr(device_reader, "MEASURED_IN_PLACE", measured_in_place)

    def log(step):
        probe.log(count=ms.Tensor([step]) + 1, wide=ms.Tensor(0.5, ms.float64), bad=ms.Tensor(-math.inf, ms.float32))

    run = record(lambda: loop(num_steps=2, before=log), steps=5)
    expected = [(step, value) for step in range(2) for value in (step + 1, 0.5, -math.inf)]
    assert rows(run, "SELECT step, value FROM scalars ORDER BY seq") == expected
