"""Level `auto` on an NPU. The limits are scaled down with the models."""

import pytest
import torch
import torch_npu
from jobs import llama, rows, verdict
from torch import nn

from probe.worker_hooks.torch.device import host_copies, screening

pytestmark = pytest.mark.skipif(not torch_npu.npu.utils.is_support_inf_nan(), reason="the NPU saturates")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(screening, "MIN_SCREENED_NUMEL", 100)


@pytest.mark.skipif(not torch_npu.__version__.endswith("+double"), reason="only the stand-in counts launches")
def test_what_a_step_of_a_llama_of_1b_parameters_asks_of_an_npu(record, monkeypatch):
    """Each of its matrices has a 4,096th of the real one's elements. The budget is that of a GPU."""
    monkeypatch.setattr(host_copies, "MAX_JOINED_BYTES", host_copies.MAX_JOINED_BYTES // 4096)
    state = torch_npu.device.state
    sizes = {"vocab_size": 500, "intermediate_size": 88, "num_attention_heads": 8, "num_key_value_heads": 1}

    def train(num_steps):
        model = llama(num_hidden_layers=22, **sizes).bfloat16().to("npu")
        optimizer = torch.optim.AdamW(model.parameters())
        by_step = []
        for _ in range(num_steps):
            tokens = torch.randint(0, 500, (2, 7)).to("npu")
            state.num_launches = state.num_waits = 0
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            by_step.append((state.num_launches, state.num_waits))
        return by_step[1:]

    ((bare_launches, bare_waits),) = train(2)
    run = record(lambda: train(3), level="auto")
    added = [(launches - bare_launches, waits - bare_waits) for launches, waits in run.results[0]]
    assert all(launches <= 100 and waits == 1 for launches, waits in added), added
    query = "SELECT count(*) FROM records WHERE step = 2 AND role IN ('grad', 'updated') AND num_nan = 0"
    assert rows(run, query) == [(2 * 201,)] and run.findings == [], str(run)


class Spoil(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


def train(num_steps=4, before=None, after_backward=None, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), Spoil(), nn.Linear(16, 16)).to("npu", dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(num_steps):
        optimizer.zero_grad()
        if before and step == 2:
            before(model)
        model(torch.randn(8, 16).to("npu", dtype)).square().mean().backward()
        if after_backward and step == 2:
            after_backward(model)
        optimizer.step()
    return [weight.detach().cpu().tolist() for weight in model.parameters()]


def test_large_weights_are_hashed_in_turns_and_batches_always(record):
    run = record(lambda: train(33), level="auto")
    assert run.results == [train(33)] and run.findings == [], str(run)
    query = """SELECT name, role, count(hash), count(num_nan), count(max) FROM records WHERE step BETWEEN 1 AND 32
        AND name || role IN ('Sequentialinput', 'Sequential.0output', 'Sequential.0.weightupdated',
            'Sequential.0.biasupdated') GROUP BY ALL ORDER BY ALL"""
    assert rows(run, query) == [
        ("Sequential", "input", 32, 32, 32),
        ("Sequential.0", "output", 0, 32, 32),
        ("Sequential.0.bias", "updated", 32, 32, 32),
        ("Sequential.0.weight", "updated", 1, 32, 1),
    ]
    hashes = "SELECT step, name, role, hash FROM records WHERE hash IS NOT NULL AND role IN ('grad', 'updated')"
    assert set(rows(run, hashes)) < set(rows(record(lambda: train(33), level="step"), hashes))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_in_a_screened_activation_is_replayed(record, value):
    run = record(lambda: train(before=lambda model: setattr(model[1], "factor", value)), level="auto")
    assert verdict(run) == ("overflow", 2, [0]) and "aten.mul (Sequential.1" in run.findings[0].where, str(run)


@pytest.mark.parametrize(
    ("dtype", "value", "is_found"),
    [
        (torch.bfloat16, torch.nan, True),
        (torch.float16, -torch.inf, True),
        (torch.float16, 60_000.0, False),
        (torch.float32, 1e30, False),
    ],
)
def test_a_screened_gradient_is_non_finite_only_if_an_element_is(record, dtype, value, is_found):
    run = record(lambda: train(3, None, lambda model: model[2].weight.grad[0].fill_(value), dtype), level="auto")
    query = "SELECT name, hash FROM records WHERE role = 'grad' AND num_nan + num_inf > 0"
    assert rows(run, query) == [("Sequential.2.weight", None)] * is_found
