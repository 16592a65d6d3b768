"""A bad step is run again in place. The verdict has its operator, samples and cause, and the job notices nothing."""

import gc
import json
import os
import time
from dataclasses import replace

import numpy as np
import overflow_injection
import pytest
import torch
import torch.nn.functional as F
from jobs import batch, column, fingerprint, llama, loop, only_error, rank, seeded
from overflow_injection import Plan
from recording import events_of, slow
from torch import nn

from probe._replay import replay
from probe.worker_hooks.torch.step_replay import peers, replayer


def replays_of(run):
    return [json.loads(event["data"]) for event in events_of(run) if event["kind"] == "replay"]


@pytest.mark.parametrize("level", ["auto", slow("module")])
@pytest.mark.parametrize("fault", [fault for fault in overflow_injection.FAULTS if fault != "miscompiled"])
def test_each_cause_in_one_process(record, fault, level):
    plan = Plan(0, fault=fault, num_microbatches=2, microbatch=1)
    run = record(lambda: overflow_injection.train(plan), level=level)
    assert overflow_injection.score(plan, run) == (True, True), str(run)
    assert run.results == [overflow_injection.train(plan)]
    found = run.findings[0].evidence["replay"]
    assert found["microbatch"] == 1
    assert found["samples"] == ([] if fault.startswith("transient") else [plan.sample])
    assert run.batch()["input.1"][plan.sample].min() == min(1, overflow_injection.FAULTS[fault][0])


PLANS = [
    Plan(0, "fsdp2", "derivative", rank=1, num_microbatches=2),
    slow(Plan(0, "ddp", "log", rank=1, compiled="whole")),
    slow(Plan(0, "ddp", "transient in backward", rank=1, compiled="whole")),
    slow(Plan(0, "ddp", "miscompiled", rank=1, compiled="blocks")),
    slow(Plan(0, "ddp", "derivative", rank=1, checkpoints="reentrant", autocast=True)),
    slow(Plan(0, "fsdp2", "loss", checkpoints="plain")),
    slow(Plan(0, "fsdp2", "float16", compiled="blocks")),
    slow(Plan(0, "tensor parallel", "division", rank=1)),
    slow(Plan(0, "tensor parallel", "transient in backward", rank=1)),
    slow(Plan(0, "pipeline", "transient", rank=1, num_microbatches=3, microbatch=2)),
    slow(Plan(0, "pipeline", "derivative", rank=1, num_microbatches=3)),
]


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.layout}, {plan.fault}")
def test_a_parallel_job_carries_on_with_the_same_bits_and_graphs(record_ranks, plan):
    run = record_ranks(lambda: overflow_injection.train(plan), plan.num_ranks, level="auto")
    assert overflow_injection.score(plan, run) == (True, True), str(run)
    assert run.results == overflow_injection.run_plan(plan)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["log", "transient in backward"])
def test_the_culprit_is_found_when_no_collective_is_read(record_ranks, fault):
    plan = Plan(0, "ddp", fault, rank=1, drops=False)

    def train():
        from probe.worker_hooks.capture import cheap_tier

        cheap_tier.MAX_COLLECTIVE_TENSORS = 0
        overflow_injection.train(plan)

    run = record_ranks(train, 2, level="auto")
    assert overflow_injection.score(plan, run) == (True, True), str(run)
    assert "reached rank 0 through all_reduce" in run.findings[0].message


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["lags", "fails", "dies"])
def test_a_peer_that_does_not_replay_hangs_nobody(record_ranks, peer):
    plan = Plan(0, "fsdp2", "derivative")

    def train():
        peers.DEADLINE_S = 0.5
        gate = peers.Peers.gate
        calls = []

        def gate_of_peer(*args):
            calls.append(args)
            if len(calls) == 2:
                {"lags": lambda: time.sleep(2), "fails": lambda: 1 / 0, "dies": lambda: os._exit(1)}[peer]()
            gate(*args)

        if rank() == 1:
            peers.Peers.gate = gate_of_peer
        return overflow_injection.train(plan)

    run = record_ranks(train, 2, level="auto", may_fail=peer == "dies")
    assert "a peer did not replay it too" in replays_of(run)[0]["reason"] + replays_of(run)[-1]["reason"]
    if peer != "dies":
        assert run.results == overflow_injection.run_plan(plan)
        assert overflow_injection.score(plan, run) == (True, False)


class Stateful(nn.Module):
    """Its forward pass changes all that it can."""

    def __init__(self, outside):
        super().__init__()
        self.table = nn.Embedding(8, 8, max_norm=0.5)
        self.norm = nn.BatchNorm1d(8)
        self.generator = torch.Generator().manual_seed(0)
        self.total = torch.zeros(())
        self.sizes = []
        self.num_calls = 0
        self.add_outside = outside.add_

    def forward(self, x):
        self.num_calls += 1
        self.sizes.append(len(x))
        self.total += 1
        self.add_outside(1)
        noise = torch.rand(8, generator=self.generator) + np.random.rand()
        return (self.norm(self.table(x.argmax(-1)) + noise) * x).abs().sqrt()


def test_a_replay_undoes_what_the_forward_pass_changes(record):
    def train():
        np.random.seed(0)
        outside = torch.zeros(1)
        model = seeded(lambda: Stateful(outside))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            model(batch(step) * (step != 2)).sum().backward()
            if step != 2:
                optimizer.step()
            optimizer.zero_grad()
        tensors = [*model.buffers(), model.total, outside, model.generator.get_state()]
        versions = [tensor._version for tensor in (*model.parameters(), outside)]
        return fingerprint(model, tensors), versions, model.sizes, model.num_calls, np.random.rand()

    run = record(train)
    assert run.results == [train()]
    (warning,) = run.findings
    assert (warning.severity, warning.step, warning.evidence["dropped_steps"]) == ("warning", 2, [2])
    assert "SqrtBackward0" in warning.where and "dropped 1 of 4 updates" in warning.message


class FailsAtThirdCall(nn.Linear):
    num_calls = 0

    def forward(self, x):
        self.num_calls += 1
        return super().forward(x) / (self.num_calls != 3)


def test_a_model_with_state_of_its_own_does_not_put_the_blame_on_the_hardware(record):
    error = only_error(record(lambda: loop(FailsAtThirdCall(8, 4))))
    assert error.evidence["replay"]["cause"] is None
    assert "proves nothing here: the model keeps state" in error.message


@pytest.mark.parametrize(
    ("failure", "reason"),
    [(torch.OutOfMemoryError("out of memory"), "it ran out of memory"), (KeyError(3), "KeyError")],
)
def test_a_replay_that_fails_says_why_and_saves_the_batch(record, failure, reason):
    class Fragile(nn.Linear):
        def forward(self, x):
            if not torch.is_grad_enabled():
                raise failure
            return super().forward(x.log())

    run = record(
        lambda: loop(nn.Sequential(Fragile(8, 8), nn.Linear(8, 4)), data=lambda step: batch(step).abs() - step)
    )
    error = only_error(run)
    assert "Sequential.0" in error.where and "it was not replayed" in error.message and reason in error.message
    assert run.batch()["input.0"].shape == (6, 8)


def test_replays_are_bounded_and_a_scalers_skips_get_none(record):
    def train(uses_scaler):
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", enabled=uses_scaler)
        model.fc1.weight.register_hook(lambda gradient: gradient / (step % 2))
        for step in range(16):
            scaler.scale(model(batch(step)).sum()).backward()
            if uses_scaler or step % 2:
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()

    dropping = record(lambda: train(False), level="auto")
    assert len(replays_of(dropping)) == replayer.MAX_REPLAYS
    assert [finding.evidence["num_dropped"] for finding in dropping.findings] == [8]
    scaling = record(lambda: train(True), level="auto")
    assert replays_of(scaling) == [] and scaling.findings == []
    assert replays_of(record(lambda: train(False), replay=False)) == []


def test_a_job_that_raises_over_its_loss_is_still_explained(record):
    def train():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].register_forward_pre_hook(lambda _, args: args[0].log())
        assert model(batch(0)).isfinite().all()

    assert "aten.log (Sequential.1" in record(train, raises=AssertionError, level="auto").findings[0].where


def test_the_optimizers_operator_is_named(record):
    def train():
        model = nn.Embedding(8, 4).half()
        loop(model, optimizer=torch.optim.Adam(model.parameters()), data=lambda step: torch.tensor([1]))

    error = only_error(record(train, level="auto"))
    assert error.where.startswith("aten.addcdiv_ (Adam.step, Embedding.weight")
    assert error.evidence["replay"]["cause"] == "precision"


def test_a_loss_over_no_labels(record):
    def train():
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            F.cross_entropy(model(batch(step)), torch.full((6,), -100 if step == 3 else 1)).backward()
            optimizer.step()

    error = only_error(record(train, level="auto"))
    assert error.where.startswith("aten.nll_loss (train, test_replay.py") and "no elements" in error.message


@pytest.mark.parametrize("returns_loss", [True, False])
def test_a_backward_pass_is_replayed_though_the_logits_are_too_large_to_keep(record, monkeypatch, returns_loss):
    monkeypatch.setattr("probe.worker_hooks.capture.modules.MAX_ACTIVATION_NUMEL", 600)

    def train():
        model = llama()
        optimizer = torch.optim.SGD(model.parameters())
        model.model.layers[1].mlp.register_forward_hook(lambda _, args, x: (x * (step != 2)).abs().sqrt())
        for step in range(3):  # noqa: B007
            tokens = torch.randint(0, 64, (2, 8))
            output = model(input_ids=tokens, labels=tokens)
            (output.loss if returns_loss else output.logits.square().mean()).backward()
            optimizer.step()

    assert "SqrtBackward0, LlamaForCausalLM.model.layers.1.mlp" in only_error(record(train, level="auto")).where


def test_probe_replay_needs_no_option(record):
    plan = Plan(0, fault="float16")
    assert replay(record(lambda: overflow_injection.train(plan))).blame == "precision"
    assert replay(record(lambda: overflow_injection.train(replace(plan, fault="log")))).blame == "inputs"
    assert replay(record(lambda: overflow_injection.train(replace(plan, fault="transient")))).blame == "not reproduced"


def test_a_spike_names_its_sample(record):
    def data(step):
        x = batch(step)
        x[4] *= 1 + 100 * (step == 25)
        return x

    def train():
        return fingerprint(loop(seeded(lambda: nn.Linear(8, 64)), 28, data=data), [])

    run = record(train, level="auto")
    (spike,) = run.findings
    assert (spike.kind, spike.severity, spike.step, spike.evidence["samples"]) == ("spike", "warning", 25, [4])
    assert np.array_equal(run.batch()["input.0"], data(25))
    assert run.results == [train()]


def test_a_leap_after_a_rollout_is_an_info(record):
    def train():
        model = seeded(lambda: nn.Linear(8, 64))

        def roll_out(step):
            with torch.no_grad():
                return step == 25 and model(batch(99))

        loop(model, 28, data=lambda step: batch(step) * (1 + 10 * (step == 25)), before=roll_out)

    assert [(finding.kind, finding.severity) for finding in record(train, level="auto").findings] == [("spike", "info")]


def test_the_first_loss_of_a_new_model_is_no_spike(record):
    def sweep():
        for scale in (1, 10):
            loop(nn.Linear(8, 64), 20, data=lambda step, scale=scale: batch(step) * scale)
            gc.collect()

    assert record(sweep, level="auto").findings == []


@pytest.mark.slow
def test_a_spike_in_a_loss_inside_the_model(record):
    def train():
        model = llama()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(40):
            tokens = torch.arange(8).repeat(4, 1)
            if step == 38:
                tokens[1] = torch.randint(8, 64, (8,))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    run = record(train, level="auto")
    assert [(finding.step, finding.evidence["samples"]) for finding in run.findings] == [(38, [1])]
    assert column(run, "SELECT count(*) FROM steps WHERE ended_by = 'update'") == [40]
