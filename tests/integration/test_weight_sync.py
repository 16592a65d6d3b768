"""A trainer and a rollout worker in worlds of their own, which pass weights and batches through files."""

import contextlib
import copy
import os
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from forked import run_ranks
from jobs import batch, column, rank, seeded
from recording import slow
from test_deepspeed import build_engine, run_microbatch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import probe
from probe._automatic import start_up
from probe.worker_hooks.torch.weights import budget, fingerprint

NUM_ITERATIONS = 6
NUM_TOKENS = 50


def tensor_parallel(model):
    plan = {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def fsdp1(**options):
    return lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def whole_weights(model):
    """Not through `state_dict`, which would be a hint."""
    is_flat = isinstance(model, FullyShardedDataParallel)
    with FullyShardedDataParallel.summon_full_params(model) if is_flat else contextlib.nullcontext():
        whole = {name: own.full_tensor() if isinstance(own, DTensor) else own for name, own in model.named_parameters()}
        return {name.removeprefix("module."): tensor.detach().clone() for name, tensor in whole.items()}


def trainer(exchange, wrap, spoil_gradient_at=None, num_updates=1):
    model = wrap(seeded())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(NUM_ITERATIONS):
        exchange.set(f"weights {step}", pickle.dumps(whole_weights(model)))
        targets = pickle.loads(exchange.get(f"batch {step}"))
        for _ in range(num_updates):
            (model(batch(step)) - targets).square().mean().backward()
            if step == spoil_gradient_at:
                next(model.parameters()).grad.fill_(torch.nan)
            optimizer.step()
            optimizer.zero_grad()


def worker(exchange, skipped=None, nan_at=None):
    """At the sync `skipped`, it does not take its last layer."""
    model = None
    for step in range(NUM_ITERATIONS):
        weights = pickle.loads(exchange.get(f"weights {step}"))
        model = model or seeded().bfloat16()
        for name, parameter in model.named_parameters():
            if (step, name) != (skipped, "fc2.weight"):
                parameter.data.copy_(weights[name])
        inputs = [batch(token).bfloat16() for token in range(NUM_TOKENS)]
        if step == nan_at:
            inputs[-1][0] = torch.nan
        with torch.inference_mode():
            outputs = [model(own) for own in inputs]
        exchange.set(f"batch {step}", pickle.dumps(outputs[-1].float().clone()))


def rl_job(folder, train, roll_out, *, num_trainers=2, is_automatic=False, manner=None, **capture):
    """The last process is the worker. With `is_automatic`, `PROBE_OUTPUT` records it."""

    def process():
        number = rank()
        backend = dist.get_backend()
        dist.destroy_process_group()
        exchange = dist.FileStore(str(folder / "exchange"), -1)
        if number < num_trainers:
            dist.init_process_group(backend, f"file://{folder}/store", world_size=num_trainers, rank=number)
            with probe.attach(folder / "run", world="trainer", **{"live": False, "level": "auto"} | capture):
                return train(exchange)
        if is_automatic:
            os.environ["PROBE_OUTPUT"] = str(folder / "run")
            start_up.arm()
            return roll_out(exchange)
        with probe.attach(folder / "run", world="rollout", live=False):
            return roll_out(exchange)

    results = run_ranks(process, num_trainers + 1, manner=manner)
    run = probe.open(folder / "run")
    run.results = results
    return run


def warnings(run):
    return [(own.kind, own.step, own.where) for own in run.findings if own.severity != "info"]


@pytest.mark.parametrize(
    ("wrap", "is_automatic"),
    [
        (fully_shard, False),
        (DistributedDataParallel, True),
        (tensor_parallel, True),
        slow(fsdp1(), True),
        slow(fsdp1(use_orig_params=True), True),
    ],
)
def test_a_layer_that_one_sync_leaves_out(tmp_path, wrap, is_automatic):
    run = rl_job(tmp_path, lambda own: trainer(own, wrap), lambda own: worker(own, 3), is_automatic=is_automatic)
    assert warnings(run) == [("stale_weights", 3, "Net.fc2.weight")]
    [told] = [own for own in run.findings if own.kind == "weight_sync"]
    assert (told.evidence["num_syncs"], told.evidence["not_compared"]) == (NUM_ITERATIONS - 1, {})
    assert list(run._stored.worlds) == ["trainer"] if is_automatic else ["rollout", "trainer"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_trainer_under_zero(tmp_path, stage):
    def train(exchange):
        engine = build_engine(stage)
        for step in range(NUM_ITERATIONS):
            with sys.modules["deepspeed"].zero.GatheredParameters(list(engine.module.parameters())):
                exchange.set(f"weights {step}", pickle.dumps(whole_weights(engine.module)))
            exchange.get(f"batch {step}")
            for index in range(2):
                run_microbatch(engine, batch(2 * step + index))

    run = rl_job(tmp_path, train, lambda own: worker(own, 3), is_automatic=True)
    assert warnings(run) == [("stale_weights", 3, "Net.fc2.weight")]
    assert "stale by 1 update" in run.findings[0].headline and run.findings[1].evidence["not_compared"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("manner", ["nccl", "hccl"])
def test_on_a_device(tmp_path, manner):
    run = rl_job(tmp_path, lambda own: trainer(own, fully_shard), lambda own: worker(own, 3), manner=manner)
    assert warnings(run) == [("stale_weights", 3, "Net.fc2.weight")]


class EngineParameter(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def engine(exchange, how):
    """As vLLM, it starts on random weights. Then it runs compiled, or a graph that calls only a part of the model."""
    model = nn.ModuleDict({"net": seeded(), "logits": nn.Identity()})
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, EngineParameter(torch.full_like(parameter, torch.nan), requires_grad=False))
    counter = CompileCounter()
    forward = torch.compile(model["net"], backend=counter, fullgraph=True) if how == "compiled" else model["logits"]
    pickle.loads(exchange.get("weights 0"))
    model.eval()["net"](batch(0))
    for step in range(NUM_ITERATIONS):
        weights = pickle.loads(exchange.get(f"weights {step}"))
        for name, parameter in model["net"].named_parameters() if step != 3 else ():
            parameter.data.copy_(weights[name])
        for token in range(NUM_TOKENS):
            forward(batch(token))
        exchange.set(f"batch {step}", pickle.dumps(0.0))
    return counter.frame_count


@pytest.mark.parametrize("how", ["graph", slow("compiled")])
def test_an_engine_that_seldom_calls_its_model(tmp_path, how):
    run = rl_job(tmp_path, lambda own: trainer(own, fully_shard), lambda own: engine(own, how), is_automatic=True)
    assert warnings(run) == [("stale_weights", 3, "ModuleDict")] and run.results[-1] == (how == "compiled")


@pytest.mark.parametrize("habit", ["clamp", "two optimizers", "rollback", "pause", "some steps"])
def test_a_trainer_whose_weights_change_in_other_ways(tmp_path, habit):
    def train(exchange):
        model = seeded()
        start = copy.deepcopy(model.state_dict())
        parts = [model.fc1, model.fc2] if habit == "two optimizers" else [model]
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in parts]
        for step in range(NUM_ITERATIONS):
            model.state_dict()
            if (habit, step) == ("rollback", 3):
                model.load_state_dict(start)
            exchange.set(f"weights {step}", pickle.dumps(whole_weights(model)))
            exchange.get(f"batch {step}")
            with probe.pause() if (habit, step) == ("pause", 2) else contextlib.nullcontext():
                model(batch(step)).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            if habit == "clamp":
                model.fc2.weight.data.clamp_(-0.1, 0.1)

    options = {"steps": "0-1,4-"} if habit == "some steps" else {}
    run = rl_job(tmp_path, train, worker, num_trainers=1, **options)
    assert [own for own in warnings(run) if own[0] in ("stale_weights", "wrong_weights")] == []
    versions = column(run, "SELECT max(version) FROM weight_versions WHERE role = 'copy'")
    assert versions == [NUM_ITERATIONS - 1 + (habit == "rollback")]


def test_the_watcher_tells_of_it_while_the_job_runs(tmp_path):
    told = tmp_path / "told.txt"

    def train(exchange):
        trainer(exchange, lambda model: model)
        exchange.wait(["told"])

    def tell(finding):
        told.write_text(finding.headline)
        dist.FileStore(str(tmp_path / "exchange"), -1).set("told", "")

    rl_job(tmp_path, train, lambda own: worker(own, 2), num_trainers=1, live=True, on_finding=tell)
    assert told.read_text().startswith("weight sync before step 2: Net.fc2.weight is stale by 1 update")


def test_a_rollouts_own_steps_line_up_with_the_trainers(tmp_path):
    run = rl_job(tmp_path, lambda own: trainer(own, lambda model: model, num_updates=3), worker, num_trainers=1)
    assert warnings(run) == []
    query = "SELECT {} FROM weight_versions WHERE world = 'rollout' ORDER BY time_ns"
    assert column(run, query.format("step")) == [NUM_TOKENS * step for step in range(NUM_ITERATIONS)]
    assert column(run, query.format("trainer_step")) == [3 * step for step in range(NUM_ITERATIONS)]


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_nan_is_followed_from_a_worker_into_the_trainer(tmp_path, is_automatic):
    run = rl_job(
        tmp_path,
        lambda own: trainer(own, DistributedDataParallel),
        lambda own: worker(own, nan_at=2),
        is_automatic=is_automatic,
    )
    [finding] = [own for own in run.findings if own.severity != "info"]
    assert finding.kind == "overflow" and "then it showed in the outputs of" in finding.message
    if is_automatic:
        assert "at step 2: a NaN first appeared in or before the output of Net on a worker" in finding.headline
    else:
        assert (finding.evidence["world"], finding.evidence["trainer_step"]) == ("rollout", 2)
        assert "then: world trainer: overflow at step 2" in finding.message


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_nan_of_the_trainers_own_is_not_blamed_on_the_workers_that_it_reaches(tmp_path, is_automatic):
    def train(exchange):
        trainer(exchange, lambda model: model, spoil_gradient_at=2)

    run = rl_job(tmp_path, train, worker, num_trainers=1, is_automatic=is_automatic)
    [finding] = [own for own in run.findings if own.severity != "info"]
    assert (finding.kind, finding.step) == ("overflow", 2) and "origin" not in finding.evidence
    assert finding.evidence.get("world", "trainer") == "trainer" and "then it showed" in finding.message


def test_once_the_budget_is_spent_nothing_is_made_up(tmp_path):
    def sparingly(function):
        def run(exchange):
            budget.Budget.allows = lambda self, is_likely_sync: next(answers)
            answers = iter(np.random.default_rng(0).random(1000) < 0.6)
            function(exchange)

        return run

    train = sparingly(lambda own: trainer(own, lambda model: model, num_updates=2))
    assert warnings(rl_job(tmp_path, train, sparingly(worker), num_trainers=1)) == []


def beside_the_trainer(sync):
    model = seeded()
    other = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(12):
        sync(step, other, model.state_dict())
        targets = other(batch(step + 1))
        probe.log_probs(trainer=model(batch(step + 1)).detach(), rollout=targets)
        (model(batch(step)) - targets + 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_rollout_in_the_trainers_own_process(record):
    run = record(lambda: beside_the_trainer(lambda step, other, weights: step == 6 or other.load_state_dict(weights)))
    assert warnings(run) == [("stale_weights", 6, "Net"), ("log_probs_differ", 6, "log-probabilities")]
    assert run.findings[1].evidence["cause"] == "weights" and "test_weight_sync.py" in run.findings[1].source


def test_a_job_with_a_teacher_or_with_the_option_off_has_no_weight_log(record):
    def distil():
        model, teacher = seeded(), seeded().requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(10):
            (model(batch(step)) - teacher(batch(step)) + 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert not (record(distil).path / "weights").exists()
    run = record(
        lambda: beside_the_trainer(lambda _, other, weights: other.load_state_dict(weights)), weight_sync=False
    )
    assert not (run.path / "weights").exists()


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"trainer": torch.zeros(2, 3), "rollout": torch.zeros(2, 4)}, "rollout has the shape (2, 4)"),
        ({"trainer": [[0.0], [0.0, 0.0]], "rollout": [0.0]}, "Pad sequences"),
        ({"trainer": torch.zeros(3), "rollout": None}, "rollout is no tensor"),
        ({"trainer": torch.zeros(0), "rollout": torch.zeros(0)}, "trainer is empty"),
    ],
)
def test_bad_arguments_of_log_probs_are_a_warning(record, caplog, arguments, told):
    record(lambda: probe.log_probs(**arguments))
    assert told in caplog.text


def test_log_probs_takes_arrays_and_a_mask_and_does_nothing_without_probe(record):
    def call():
        mask = np.array([[1, 1, 0], [1, 0, 0]])
        probe.log_probs(trainer=-torch.ones(2, 3), rollout=np.where(mask, -1.5, np.nan), mask=mask)
        probe.log_probs(trainer=[-1.0], rollout=[-9.0], mask=[False])

    call()
    [finding] = [own for own in record(call).findings if own.kind.startswith("log_probs")]
    assert (finding.evidence["num_tokens"], finding.evidence["mean_gap"]) == (3, 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_fingerprint_adds_up_whatever_the_layout(dtype, monkeypatch):
    monkeypatch.setattr(fingerprint, "CHUNK_NUMEL", 100)
    tensor = (torch.randn(37, 29, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 4, 29)).to(dtype)
    whole = fingerprint.on_host(tensor)
    assert whole == int(fingerprint.with_operators(tensor)) % 2**64 == fingerprint.on_host(tensor.bfloat16())
    assert whole == fingerprint.on_host(nn.functional.pad(tensor, (0, 3)).T)
    assert whole == sum(map(fingerprint.on_host, tensor.chunk(3, dim=1))) % 2**64


def test_the_fingerprint_is_part_of_the_format():
    assert fingerprint.on_host(torch.tensor([1.0, -2.5, 0.0, 1.00390625, 1.01171875, 1e-20])) == 5525746469
