"""Each gradient is applied once, at one scale."""

import pytest
import torch
import torch.distributed as dist
from jobs import Net, batch, column, seeded
from silent_jobs import adam, alarms, at_each_level, facts, fit, loss_of, only_alarm
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def clear_through_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


@at_each_level
@pytest.mark.parametrize("clear", [nn.Module.zero_grad, clear_through_data])
def test_gradients_that_are_never_cleared(record, level, clear):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for step in range(5):
            if not faulty:
                clear(model)
            loss_of(model, step).backward()
            optimizer.step()

    assert facts(only_alarm(record, train, level=level)) == ("gradient_not_cleared", 1, "AdamW.step")


def test_a_part_of_the_gradients_that_is_not_cleared_in_a_closure(record):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for step in range(5):

            def closure(step=step):
                (model.fc1 if faulty else model).zero_grad()
                loss_of(model, step).backward()

            optimizer.step(closure)

    assert only_alarm(record, train, level="auto").evidence["names"] == ["Net.fc2.weight", "Net.fc2.bias"]


def test_a_generators_pass_through_its_critic(record):
    def train(faulty):
        generator, critic = seeded(lambda: nn.Linear(8, 8)), Net()
        for_generator, for_critic = adam(generator), adam(critic)
        for step in range(6):
            fake = generator(batch(step))
            if not faulty:
                for_critic.zero_grad()
            critic(batch(100 + step)).mean().backward()
            (-critic(fake.detach()).mean()).backward()
            for_critic.step()
            for_generator.zero_grad()
            critic(fake).mean().backward()
            for_generator.step()

    assert only_alarm(record, train, level="auto").evidence["names"][0] == "Net.fc1.weight"


@at_each_level
def test_gradients_that_are_cleared_between_microbatches(record, level):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for index in range(12):
            if faulty or index % 3 == 0:
                optimizer.zero_grad()
            loss_of(model, index).backward()
            if index % 3 == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()

    finding = only_alarm(record, train, level=level)
    assert facts(finding) == ("microbatches_dropped", 0, "Net") and finding.evidence["num_microbatches"] == 3


@pytest.mark.parametrize(("fault", "factor"), [("sums", 2), ("divides", 0.5)])
def test_an_accumulated_gradient_that_is_reduced_at_each_microbatch(record_ranks, fault, factor):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for step in range(4):
            totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
            for index in range(3):
                loss_of(model, 3 * step + index).backward()
                for total, parameter in zip(totals, model.parameters(), strict=True):
                    dist.all_reduce(parameter.grad)
                    if faulty and fault == "sums":
                        dist.all_reduce(total)
                    elif faulty:
                        total /= 2
                    total += parameter.grad
                model.zero_grad()
            for total, parameter in zip(totals, model.parameters(), strict=True):
                parameter.grad = total
            optimizer.step()
            optimizer.zero_grad()

    finding = only_alarm(record_ranks, train, 2, level="auto")
    assert (finding.kind, finding.step, finding.ranks) == ("microbatches_rescaled", 0, [0, 1])
    assert finding.evidence["factor"] == factor


def test_accumulation_under_ddp_with_and_without_no_sync_is_healthy(record_ranks):
    def train():
        model = DistributedDataParallel(seeded())
        optimizer = adam(model)
        for step in range(4):
            with model.no_sync():
                loss_of(model, 3 * step).backward()
            for index in (1, 2):
                loss_of(model, 3 * step + index).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert alarms(record_ranks(train, 2, level="auto")) == []


@pytest.mark.parametrize("how", ["replaced", "copied"])
def test_a_loop_that_moves_gradients_into_its_own_buffers_has_one_step_for_each_update(record, how):
    def train():
        model = seeded()
        optimizer = adam(model)
        for step in range(3):
            totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
            for index in range(3):
                loss_of(model, 3 * step + index).backward()
                torch._foreach_add_(totals, [parameter.grad for parameter in model.parameters()])
                optimizer.zero_grad(set_to_none=how == "replaced")
            for total, parameter in zip(totals, model.parameters(), strict=True):
                parameter.grad = total if how == "replaced" else parameter.grad.copy_(total)
            optimizer.step()
            optimizer.zero_grad()

    run = record(train, level="auto")
    assert column(run, "SELECT ended_by FROM steps ORDER BY step") == ["update"] * 3 + ["exit"]
    assert alarms(run) == []


def test_passes_that_are_really_discarded_before_the_first_update_stay_steps(record):
    def train():
        model = seeded()
        optimizer = adam(model)
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            if step >= 2:
                optimizer.step()

    run = record(train)
    assert column(run, "SELECT ended_by FROM steps ORDER BY step") == ["discard"] * 2 + ["update"] * 2 + ["exit"]
    assert column(run, "SELECT step FROM records WHERE role = 'loss' ORDER BY seq") == [0, 1, 2, 3]


def test_adversarial_and_sharpness_aware_passes_are_healthy(record):
    def train():
        model = seeded()
        optimizer = adam(model)
        for step in range(5):
            x = batch(step).requires_grad_()
            for _ in range(2):
                model(x).square().mean().backward()
                optimizer.zero_grad()
            for sign in (1, -1):
                optimizer.zero_grad()
                loss_of(model, step).backward()
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter += sign * 0.01
            optimizer.step()
            optimizer.zero_grad()

    assert alarms(record(train, level="auto")) == []


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("fix", ["unscale", "scale the limit"])
def test_a_clip_before_the_gradients_are_unscaled(record, clip, fix):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if not faulty and fix == "unscale":
                scaler.unscale_(optimizer)
            clip(model.parameters(), 1.0 if faulty or fix == "unscale" else scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()

    assert facts(only_alarm(record, train, level="auto")) == ("clipped_while_scaled", 1, clip.__name__)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_an_optimizer_lists_twice(record):
    def train(faulty):
        model = seeded()
        fit(model, torch.optim.SGD([*model.parameters(), *[model.fc1.weight] * faulty], 0.1), 2)

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("gradient_applied_twice", 0, "SGD.step") and "Net.fc1.weight" in finding.message


def test_a_parameter_in_two_optimizers(record):
    def train(faulty):
        model = seeded()
        first = torch.optim.SGD([*model.fc1.parameters(), *[model.fc2.bias] * faulty], 0.1)
        second = adam(model.fc2)
        for step in range(4):
            model.zero_grad()
            loss_of(model, step).backward()
            first.step()
            second.step()

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("gradient_applied_twice", 0, "AdamW.step") and finding.evidence["names"] == [
        "Net.fc2.bias"
    ]
