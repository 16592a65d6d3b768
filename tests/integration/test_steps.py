"""Where steps end, in the loops that people write."""

import json

import pytest
import torch
from jobs import Net, batch, column, loop, rows, seeded
from torch import nn

import probe

ENDS = "SELECT ended_by FROM steps WHERE ended_by <> 'exit' ORDER BY step"
FORWARDS = "SELECT step, microbatch FROM calls WHERE name = 'Net' ORDER BY seq"


def model_and_optimizer():
    model = seeded()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def test_accumulated_microbatches_share_a_step(record):
    def train():
        model, optimizer = model_and_optimizer()
        for index in range(6):
            model(batch(index)).sum().backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    assert rows(record(train), FORWARDS) == [(step, microbatch) for step in range(2) for microbatch in range(3)]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clears_before_forward", [True, False])
def test_discarded_gradients_end_a_step(record, set_to_none, clears_before_forward):
    def train():
        model, optimizer = model_and_optimizer()
        for step in range(4):
            if clears_before_forward:
                optimizer.zero_grad(set_to_none)
            loss = model(batch(step)).sum()
            if not clears_before_forward:
                optimizer.zero_grad(set_to_none)
            loss.backward()
            if step != 1:
                optimizer.step()

    run = record(train)
    assert column(run, ENDS) == ["update", "discard", "update", "update"]
    assert [step for step, _ in rows(run, FORWARDS)] == [0, 1, 2, 3]


def test_a_step_ends_at_the_last_of_several_optimizers(record):
    def train():
        generator, critic = seeded(), nn.Linear(4, 1)
        optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
        for step in range(3):
            for optimizer in optimizers:
                optimizer.zero_grad()
                critic(generator(batch(step))).mean().backward()
                optimizer.step()

    assert column(record(train), "SELECT step FROM calls WHERE kind = 'update' ORDER BY seq") == [0, 0, 1, 1, 2, 2]


def test_an_optimizer_that_never_steps_does_not_hold_steps_open(record):
    def train():
        model = seeded()
        unused = torch.optim.Adam(model.parameters())
        return loop(model, 4), unused

    assert [step for step, _ in rows(record(train), FORWARDS)] == [0, 1, 2, 3]


def test_a_closure_gives_its_gradients(record):
    def train():
        model = seeded()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = model(batch(0)).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)

    run = record(train)
    assert column(run, ENDS) == ["update", "update"]
    assert column(run, "SELECT DISTINCT step FROM records WHERE role = 'grad' ORDER BY 1") == [0, 1]
    assert column(run, "SELECT DISTINCT phase FROM calls WHERE name = 'Net'") == ["forward"]


def test_an_update_that_raises_does_not_swallow_later_ones(record):
    def train():
        model, optimizer = model_and_optimizer()
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        loop(model, optimizer=optimizer)

    assert column(record(train), ENDS) == ["update"] * 3


def test_updates_by_hand_end_steps(record):
    def train():
        model = seeded()
        for step in range(3):
            model(batch(step)).sum().backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
            model.zero_grad()
        return model

    run = record(train)
    assert column(run, ENDS) == ["update"] * 3
    assert column(run, "SELECT count(DISTINCT hash) FROM records WHERE role = 'updated'") == [12]


def test_backward_passes_without_an_update_earn_a_warning(record):
    def train():
        model = seeded()
        for step in range(3):
            model(batch(step)).sum().backward()

    (finding,) = record(train).findings
    assert (finding.severity, finding.where) == ("warning", "updates")


@pytest.mark.parametrize("count", [3, 40])
def test_each_pass_of_an_inference_job_is_a_step(record, count):
    def infer():
        model = seeded()
        with torch.no_grad():
            for step in range(count):
                model(batch(step))

    assert rows(record(infer), FORWARDS) == [(step, 0) for step in range(count)]
    assert rows(record(infer, steps=[1]), FORWARDS) == [(1, 0)]


def test_evaluation_belongs_to_set_up_or_to_the_next_step(record):
    def train():
        model = seeded()

        def evaluate(count):
            with torch.no_grad():
                [model(batch(0)) for _ in range(count)]

        evaluate(3)
        loop(model, 2, before=lambda step: evaluate(20 * step))

    assert [step for step, _ in rows(record(train), FORWARDS)] == [0] * 4 + [1] * 21


def test_probe_step_takes_over(record):
    def train():
        model, optimizer = model_and_optimizer()
        for num_updates in (1, 2, 2):
            loop(model, num_updates, optimizer=optimizer)
            probe.step()

    assert [step for step, _ in rows(record(train), FORWARDS)] == [0, 1, 1, 2, 2]


def test_a_resumed_job_starts_from_its_own_number(record):
    assert rows(record(loop, first_step=100, steps="101-"), FORWARDS) == [(101, 0), (102, 0)]


def test_hyperparameters_and_loss_scale_are_recorded(record):
    def train():
        model, optimizer = model_and_optimizer()
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for step in range(2):
            optimizer.param_groups[0]["lr"] = 0.5**step
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).sum()).backward()
            model.fc1.bias.grad[0] = torch.inf if step == 0 else 0
            scaler.step(optimizer)
            scaler.update()

    run = record(train)
    assert column(run, ENDS) == ["skip", "update"]
    assert column(run, "SELECT max FROM records WHERE role = 'loss_scale' ORDER BY seq") == [8, 4]
    assert [
        json.loads(text)[0]["lr"]
        for text in column(run, "SELECT arguments FROM calls WHERE name = 'SGD.step' ORDER BY seq")
    ] == [1, 0.5]
    assert run.findings == []


def test_main_grad_and_master_weights_keep_the_models_names(record):
    def train():
        model = seeded(Net).bfloat16()
        for parameter in model.parameters():
            parameter.main_param, parameter.main_grad = parameter.detach().float(), torch.zeros(parameter.shape)
        optimizer = torch.optim.Adam([parameter.main_param for parameter in model.parameters()])
        for step in range(2):
            for microbatch in range(2):
                model(batch(step + microbatch).bfloat16()).sum().backward()
                for parameter in model.parameters():
                    parameter.main_grad += parameter.grad
                    parameter.grad = None
            for parameter in model.parameters():
                parameter.main_param.grad = parameter.main_grad
            optimizer.step()

    run = record(train)
    assert column(run, ENDS) == ["update", "update"]
    found = set(rows(run, "SELECT name, role, dtype FROM records WHERE step = 1 AND name LIKE 'Net.fc1.bias%'"))
    assert found == {
        ("Net.fc1.bias", "parameter", "bfloat16"),
        ("Net.fc1.bias", "model_grad", "float32"),
        *(("Net.fc1.bias.main_param", role, "float32") for role in ("parameter", "grad", "updated", "state")),
    }


def test_zero_nests_its_steps(record_ranks):
    def train():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = nn.parallel.DistributedDataParallel(seeded())
        loop(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))

    run = record_ranks(train, 2)
    assert run.findings == []
    assert column(run, "SELECT step FROM calls WHERE kind = 'update' AND rank = 1 ORDER BY seq") == [0, 1, 2]


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1s_flat_parameters(record_ranks, use_orig_params):
    def train():
        from torch.distributed.fsdp import FullyShardedDataParallel

        loop(FullyShardedDataParallel(seeded(), device_id=torch.device("cpu"), use_orig_params=use_orig_params))

    run = record_ranks(train, 2, level="op")
    assert run.findings == []
    names = column(run, "SELECT DISTINCT name FROM records WHERE role = 'updated' AND step = 2 ORDER BY 1")
    assert names == (
        ["Net.fc1.bias", "Net.fc1.weight", "Net.fc2.bias", "Net.fc2.weight"] if use_orig_params else ["Net._flat_param"]
    )
