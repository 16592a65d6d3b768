import ctypes
import functools
import random
import subprocess
import sys
from pathlib import Path

import custom_ops
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import fingerprint, loop, seeded
from recording import slow
from text_data import learn, passages, small_llama
from torch import nn

import probe
from probe import _replay


def suspects(run):
    return [(finding.evidence["check"], finding.where) for finding in run.findings if "check" in finding.evidence]


def with_activation(function):
    model = seeded()
    model.act.forward = function
    return fingerprint(loop(model), [])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_a_healthy_llama_is_clean_and_unchanged(record, precision):
    def train():
        model = small_llama(attention_dropout=0.1 * (precision == "float32"), num_hidden_layers=1)
        model = model.bfloat16() if precision == "bfloat16" else model
        autocast = torch.bfloat16 if precision == "autocast" else None
        return fingerprint(model, learn(model, 3, autocast=autocast, data=lambda step: passages(step, shape=(2, 32))))

    expected, run = train(), record(train, task="self_check", steps=2)
    assert run.results == [expected] and {finding.severity for finding in run.findings} == {"info"}, str(run)
    assert int(str(run).partition("self-check ran ")[2].split()[0]) > 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_bad_conditioning_and_ties_are_no_alarm(record, dtype):
    def compute():
        torch.manual_seed(0)
        x = torch.randn(4096).to(dtype)
        torch.cat([x, -x]).sum(), (x * 0).argmax(), x.round().topk(9), x.sort(), (x * 1e-6).square(), x.cumsum(0)
        (x * 100).sin(), (x * 30).exp(), x.div(0.1, rounding_mode="floor"), x.remainder(0.3), F.threshold(x, 0.1, 9)
        F.layer_norm(x * 1e-3 + 1, (4096,)), x.view(64, 64).softmax(-1), x.view(64, 64) @ x.view(64, 64), x.log()
        (
            x.new_zeros(4).index_add_(0, torch.arange(64) % 4, x[:64]),
            F.dropout(x),
            torch.rand_like(x),
            x.clone().normal_(),
        )

    assert suspects(record(compute, task="self_check")) == []


@pytest.mark.parametrize(
    ("function", "check", "name"),
    [
        (custom_ops.flaky, "repeat", "custom.flaky"),
        (custom_ops.cube, "gradient", "custom.cube"),
        (custom_ops.wrong_silu, "gradient", "function.WrongSilu"),
    ],
)
def test_a_faulty_operator_is_found_and_replayed(record, function, check, name):
    run = record(lambda: with_activation(function), task="self_check", include="Net.act")
    ((own_check, where),) = suspects(run)
    assert own_check == check and where.startswith(f"{name} (Net.act") and not run.ok, str(run)
    assert check == "repeat" or run.results == [with_activation(function)]
    assert _replay.replay(run).blame == "operator"


@pytest.mark.parametrize("name", ["softsign", "StraightThrough", "Reversed", "Noisy"])
def test_what_is_meant_is_no_alarm(record, name):
    function = getattr(getattr(custom_ops, name), "apply", getattr(custom_ops, name))
    run = record(lambda: with_activation(function), task="self_check", include="Net.act")
    assert suspects(run) == [] and run.results == [with_activation(function)], str(run)


def checked_calls(record, function, inputs):
    """The run of one custom operator, which gets each input in a step of its own."""

    def compute():
        operator = torch.library.custom_op("custom::own", function, mutates_args=(), schema="(Tensor x) -> Tensor")
        for x in inputs:
            operator(x)
            probe.step()

    return record(compute, task="self_check", include="custom.*")


def normal_inputs(dtype):
    return torch.randn(6, 8, 32, generator=torch.Generator().manual_seed(0)).to(dtype).unbind()


# Each takes a number from 0 to 1 that differs at every call, as one from a clock does.
UNREPEATABLE = {
    "scaled": lambda x, noise: x * (1 + noise),
    "shifted": lambda x, noise: x + noise,
    "whole numbers": lambda x, noise: (x * 100 * (1 + noise)).long(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", UNREPEATABLE)
def test_an_operators_own_noise_does_not_widen_its_tolerance(record, name, dtype):
    generator = random.Random(0)
    run = checked_calls(record, lambda x: UNREPEATABLE[name](x, generator.random()), normal_inputs(dtype)[:1])
    assert [check for check, _ in suspects(run)] == ["repeat"] and not run.ok, str(run)


def shuffled(x, generator):
    order = torch.tensor(generator.sample(range(x.numel()), x.numel()))
    return order, x.flatten()[order]


def sum_in_any_order(x, generator):
    """As atomic additions in float32 give it, whatever the dtype."""
    _, values = shuffled(x, generator)
    return torch.tensor(values.float().numpy().cumsum()[-1]).to(x.dtype)


def any_argmax(x, generator):
    order, values = shuffled(x, generator)
    return order[values.argmax()]


# The operator, and what is done to its input first.
REPEATABLE_ENOUGH = {
    "a sum that cancels": (sum_in_any_order, lambda x: torch.cat([x, -x])),
    "ties": (any_argmax, torch.round),
    "ties of its own": (lambda x, generator: any_argmax(x.round(), generator), torch.clone),
    "Python's generator": (lambda x, _: x * (1 + random.random()), torch.clone),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", REPEATABLE_ENOUGH)
def test_what_differs_by_order_or_by_design_is_no_alarm(record, name, dtype):
    function, prepare = REPEATABLE_ENOUGH[name]
    generator = random.Random(0)
    run = checked_calls(record, lambda x: function(x, generator), map(prepare, normal_inputs(dtype)))
    assert suspects(run) == [], str(run)
    assert ("custom.own" in str(run)) == (name in ("ties of its own", "Python's generator"))


def test_an_operator_that_fails_only_nearby_is_unstable(record):
    run = record(lambda: custom_ops.variance(torch.full((8, 64), 1024.0) + torch.arange(64) % 2), task="self_check")
    assert [check for check, _ in suspects(run)] == ["perturbed"] and run.ok, str(run)


def pooled(mean, dtype):
    """The last loss of learning a mean of 100 rows. After the first, the others are too small for a float16 sum."""
    weight, target = nn.Parameter(torch.full((8,), 0.5)), torch.full((8,), 2.0)
    rows, optimizer = torch.ones(100, 8), torch.optim.SGD([weight], 4.0)
    rows[0] = 4096
    for _ in range(2):
        optimizer.zero_grad()
        loss = F.mse_loss(mean((rows * weight).to(dtype)).float() / rows.mean(0), target)
        loss.backward()
        optimizer.step()
    return loss.item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mean", "dtype"),
    [
        ("custom.running_mean", custom_ops.running_mean, torch.float16),
        ("custom.half_mean", custom_ops.half_mean, torch.float32),
        slow("function.HalfMean", custom_ops.HalfMean.apply, torch.float32),
    ],
)
def test_a_float16_sum_is_found_and_fix_mode_restores_the_loss(record, name, mean, dtype):
    train = functools.partial(pooled, mean, dtype)
    run = record(train, task="self_check", steps=0, self_check={"perturb": False}, include=name)
    assert [check for check, _ in suspects(run)] == ["oracle"] and run.results == [train()], str(run)
    assert _replay.replay(run).blame == "operator"
    fixed = record(train, task="self_check", steps=99, self_check={"fix": name})
    assert fixed.results[0] < 1e-5 < 1e-3 < train() and "this run was altered" in str(fixed)


def by_a_kernel_of_its_own(x):
    half, result = x.half(), torch.zeros_like(x, dtype=torch.float16)
    ctypes.memmove(result.data_ptr(), half.data_ptr(), 2 * x.numel())
    return result * 3


LOW_PRECISION_ON_PURPOSE = {
    "cast": lambda x: x.bfloat16(),
    "product": lambda x: (x.bfloat16() @ x.bfloat16().T).relu(),
    "autocast": torch.autocast("cpu")(lambda x: F.linear(F.gelu(F.linear(x, x)), x)),
    "long formula": lambda x: functools.reduce(lambda y, _: (y * 0.9).tanh(), range(10), x.half()),
    "wide sum": lambda x: sum(x.half().float()),
    "quantised": lambda x: (x.half() * 16).round() / 16,
    "residue": lambda x: x - x.half(),
    "bits": lambda x: (x.half().view(torch.int16) & 0x7FFF).view(torch.float16),
    "in place": lambda x: torch.mul(x.half().t_().add_(1), 2, out=torch.empty(0, dtype=torch.float16)),
    "kernel": by_a_kernel_of_its_own,
}


@pytest.mark.parametrize("name", LOW_PRECISION_ON_PURPOSE)
def test_low_precision_on_purpose_is_no_alarm(record, name):
    def compute():
        low_precision = lambda x: LOW_PRECISION_ON_PURPOSE[name](x).to(x.dtype)  # noqa: E731
        operator = torch.library.custom_op(
            "custom::low_precision", low_precision, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        return operator(torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).tolist()

    run = record(compute, task="self_check", include="custom.*")
    assert [finding.message for finding in run.findings] == ["self-check ran 1 call again"], str(run)
    assert run.results == [compute()]


@pytest.mark.slow
def test_what_has_side_effects_is_not_run_again(record_ranks):
    def train():
        count = torch.zeros(())

        class Counts(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x + count.add_(1))
            backward = staticmethod(lambda ctx, g: g)

        class ReducesInBackward(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, g: (dist.all_reduce(g := g.clone()), g)[1])

        with_activation(lambda x: ReducesInBackward.apply(Counts.apply(x)))
        return count.item()

    run = record_ranks(train, 2, task="self_check", include="Net.act")
    (finding,) = run.findings
    assert run.results == [3, 3] and list(finding.evidence["skipped"]) == [
        "function.Counts",
        "function.ReducesInBackward",
    ]
    assert run.sql("SELECT * FROM collectives").num_rows == 2 * 3


@pytest.mark.slow
def test_replay_imports_only_what_it_is_given(record):
    run = record(lambda: with_activation(custom_ops.cube), task="self_check", include="custom.*", steps=0)
    command = [sys.executable, "-m", "probe", "replay", run.path, "--import", "custom_ops"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(custom_ops.__file__).parent)
    assert done.returncode == 1 and "the operator is to blame" in done.stdout, done.stderr
