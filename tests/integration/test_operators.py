"""Level `op`."""

import inspect
import json

import pytest
import torch
from jobs import batch, column, loop, rows, seeded
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import probe


@torch.library.custom_op("probe_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_autograd(lambda context, gradient: gradient * 3)


class Scale(nn.Module):
    def forward(self, x):
        return triple(x).sqrt()


def test_each_operator_has_its_module_phase_and_line(record):
    def train():
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 4), nn.Sigmoid(), Scale()))
        loop(model, 1, after_backward=lambda step: nn.utils.clip_grad_norm_(model.parameters(), 1.0))

    run = record(train, level="op")
    calls = "calls c LEFT JOIN stacks s USING (stack)"
    found = rows(
        run, f"SELECT name, phase, source FROM {calls} WHERE module = 'Sequential.2' AND kind = 'op' ORDER BY c.seq"
    )
    line = f"{__file__}:{inspect.getsourcelines(Scale.forward)[1] + 1}"
    assert found[:2] == [("probe_tests.triple", "forward", line), ("aten.sqrt", "forward", line)]
    assert {("aten.div", "backward", line), ("aten.mul", "backward", line)} <= set(found)
    query = """SELECT b.arguments, f.name FROM calls b JOIN calls f ON b.forward_call = f.seq
               WHERE b.name = 'aten.div' AND b.module IS NOT NULL"""
    ((arguments, forward),) = rows(run, query)
    assert (json.loads(arguments)["node"], forward) == ("SqrtBackward0", "aten.sqrt")
    assert set(column(run, "SELECT phase FROM calls WHERE kind = 'op'")) == {
        "user",
        "forward",
        "backward",
        "clip",
        "optimizer",
    }
    assert column(run, "SELECT count(*) FROM records WHERE role = 'total_norm'") == [1]


def test_stacks_are_stored_once(record):
    run = record(lambda: loop(num_steps=5), level="op")
    assert column(run, "SELECT max(step) FROM stacks") == [1]


def test_an_in_place_operator_keeps_its_input_as_it_was(record):
    x = torch.ones(3)
    run = record(lambda: x.mul_(5), level="op", task="tensor")
    assert rows(run, "SELECT role, max FROM records ORDER BY seq") == [("input", 1.0), ("output", 5.0)]
    assert run.tensor("aten.mul_", role="input").tolist() == [1, 1, 1]


def test_operators_that_return_nothing_show_what_they_wrote(record):
    tensors = [torch.ones(2), torch.zeros(3)]
    run = record(lambda: torch._foreach_add_(tensors, 2), level="op")
    assert rows(run, "SELECT slot, max FROM records WHERE role = 'output' ORDER BY seq") == [("0.0", 3.0), ("0.1", 2.0)]


def test_uninitialised_memory_is_not_read(record):
    source = torch.ones(2, 2)
    run = record(lambda: torch.empty(4).view(2, 2).copy_(source).sum(), level="op")
    assert rows(run, "SELECT name, role, unread IS NULL FROM records ORDER BY seq") == [
        ("aten.empty", "output", False),
        ("aten.view", "input", False),
        ("aten.view", "output", False),
        ("aten.copy_", "overwritten", False),
        ("aten.copy_", "input", True),
        ("aten.copy_", "output", True),
        ("aten.sum", "input", True),
        ("aten.sum", "output", True),
    ]


def test_workspaces_are_not_read(record):
    def train():
        scores = nn.LSTM(8, 5)(batch(0).unsqueeze(1))[0].log_softmax(-1)
        nn.functional.ctc_loss(scores, torch.tensor([[1, 2]]), [6], [2]).backward()

    run = record(train, level="op")
    workspaces = set(column(run, "SELECT name FROM records WHERE unread = 'workspace'"))
    assert workspaces >= {"aten._ctc_loss", "aten._ctc_loss_backward"}
    assert run.findings == []


def test_a_users_own_mode_sees_the_same_operators(tmp_path):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    model, seen = seeded(), []
    with Listing():
        model(batch(0))
        expected, seen = seen, []
        with probe.attach(tmp_path / "run", level="op", task="tensor"):
            model(batch(0))
    assert seen == expected
    assert "aten.tanh" in column(probe.open(tmp_path / "run"), "SELECT name FROM calls")


@pytest.mark.filterwarnings("ignore")
def test_higher_order_operators_pass(record):
    def job():
        return torch.cond(torch.tensor(True), lambda x: x + 1, lambda x: x - 1, (torch.ones(2),)).tolist()

    assert record(job, level="op").results == [[2, 2]]


def test_an_error_names_its_operator_and_module(record):
    run = record(lambda: seeded()(torch.ones(2, 7)), level="op", raises=RuntimeError)
    assert (run.findings[0].kind, run.findings[0].where.partition(" (")[0]) == ("crash", "aten.addmm")
    assert "Net.fc1" in run.findings[0].where
