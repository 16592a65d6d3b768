"""What is trainable and runs must move, and what is frozen must not."""

import copy

import pytest
import torch
from jobs import Net, batch, seeded
from silent_jobs import adam, alarms, at_each_level, facts, fit, loss_of, only_alarm
from torch import nn
from torch.utils.checkpoint import checkpoint


@at_each_level
def test_a_layer_that_is_replaced_after_the_optimizer_is_built(record, level):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        model.fc2 = nn.Linear(16, 4)
        fit(model, optimizer if faulty else adam(model), 5)

    finding = only_alarm(record, train, level=level)
    assert facts(finding) == ("untrained", 0, "Net.fc2")
    assert "in no optimizer" in finding.message and "replaced" in finding.message


def test_a_layer_that_is_replaced_in_the_middle_of_the_run(record):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        fit(model, optimizer, 5)
        model.fc2.weight = nn.Parameter(model.fc2.weight.detach().clone())
        fit(model, optimizer if faulty else adam(model, lr=0.01), range(5, 35))

    finding = only_alarm(record, train, level="auto")
    assert (finding.kind, finding.where) == ("stalled", "Net.fc2.weight") and 5 <= finding.step <= 9


def test_an_optimizer_of_another_copy_of_the_model(record):
    def train(faulty):
        model = seeded()
        fit(model, adam(copy.deepcopy(model) if faulty else model), 5)

    assert facts(only_alarm(record, train, level="auto")) == ("untrained", 0, "Net")


@at_each_level
def test_a_reentrant_checkpoint_whose_input_needs_no_gradient(record, level):
    class Checkpointed(Net):
        def forward(self, x):
            return self.fc2(checkpoint(self.fc1, x, use_reentrant=self.is_reentrant))

    def train(faulty):
        model = seeded(Checkpointed)
        model.is_reentrant = faulty
        fit(model, adam(model), 5)

    with pytest.warns(UserWarning, match="None of the inputs"):
        finding = only_alarm(record, train, level=level)
    assert facts(finding) == ("untrained", 0, "Checkpointed.fc1") and finding.evidence["cause"] == "no gradient"


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_are_cleared_just_before_the_update(record, set_to_none):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for step in range(21):
            loss_of(model, step).backward()
            if not faulty:
                optimizer.step()
            optimizer.zero_grad(set_to_none)
            if faulty:
                optimizer.step()

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("untrained", 0, "Net") and "zero_grad" in finding.advice


@pytest.mark.parametrize("clears", ["optimizer", "model"])
def test_an_optimizer_that_is_never_stepped(record, clears):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for step in range(20):
            (optimizer if clears == "optimizer" else model).zero_grad()
            loss_of(model, step).backward()
            if not faulty:
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter -= 0.1 * parameter.grad

    run = record(lambda: train(True), level="auto")
    assert [facts(finding) for finding in alarms(run)] == [("untrained", 0, "AdamW.step")]
    assert "untrained" not in str(record(lambda: train(False), level="auto"))


@at_each_level
def test_updates_that_bfloat16_rounds_away(record, level):
    def train(faulty):
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4)))
        model.to(torch.bfloat16 if faulty else torch.float32)
        optimizer = adam(model, lr=1e-3)
        for step in range(21):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss_of(model, step).backward()
            optimizer.step()

    assert facts(only_alarm(record, train, level=level)) == ("untrained", 0, "Sequential.1.weight")


@pytest.mark.parametrize("is_declared", [True, False])
def test_master_weights_that_are_never_copied_back(record, is_declared):
    def train(faulty):
        model = seeded()
        masters = [parameter.detach().clone() for parameter in model.parameters()]
        optimizer = torch.optim.Adam(masters)
        for step in range(6):
            model.zero_grad()
            loss_of(model, step).backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad.clone()
                if is_declared:
                    parameter.main_param = master
            optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                if not faulty:
                    parameter.data.copy_(master)

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("untrained", 0, "Net") and "master" in finding.message


@pytest.mark.parametrize("fault", ["stale", "left out"])
def test_one_weight_that_stands_still_beside_one_that_rounds_its_moves_away(record, fault):
    def train(faulty):
        model = seeded(lambda: torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4))).bfloat16()
        norm, bias = model[0].weight, model[1].bias
        trained = [weight for weight in model.parameters() if not (faulty and fault == "left out" and weight is bias)]
        for weight in trained:
            weight.main_param = weight.detach().float()
        rates = [{"params": [weight.main_param], "lr": 1e-5 if weight is norm else 0.02} for weight in trained]
        optimizer = torch.optim.Adam(rates)
        for step in range(24):
            model.zero_grad()
            loss_of(lambda x: model(x.bfloat16()), step).backward()
            for weight in trained:
                weight.main_param.grad = weight.grad.float()
            optimizer.step()
            for weight in trained:
                if not (faulty and weight is bias):
                    weight.data.copy_(weight.main_param)
        assert (norm == 1).all()

    assert facts(only_alarm(record, train, level="auto")) == ("untrained", 0, "Sequential.1.bias")


@at_each_level
@pytest.mark.parametrize("clears", ["to zero", "the others"])
def test_a_frozen_weight_that_keeps_its_gradient(record, level, clears):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        for step in range(10):
            if step == 4:
                model.fc1.requires_grad_(False)
            if clears == "to zero" or step < 4 or not faulty:
                optimizer.zero_grad(set_to_none=not faulty)
            else:
                model.fc2.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()

    finding = only_alarm(record, train, level=level)
    assert (finding.kind, finding.where) == ("frozen_weight_moves", "Net.fc1.weight, Net.fc1.bias")
    assert finding.step in (4, 5)


def test_a_learning_rate_that_is_stuck_at_zero(record):
    def train(faulty):
        model = seeded()
        optimizer = adam(model)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 30))
        fit(model, optimizer, 30, after_update=lambda _: [scheduler.step() for _ in range(6 if faulty else 1)])

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("zero_learning_rate", 5, "AdamW.step")
    assert "LambdaLR has been stepped 72 times in 12 updates" in finding.message


def test_a_rate_that_is_zero_for_a_while_or_for_one_group_is_healthy(record):
    def train():
        model = seeded().bfloat16()
        groups = [{"params": model.fc1.parameters(), "lr": 0.0}, {"params": model.fc2.parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.05)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step >= 12))
        with torch.autocast("cpu", cache_enabled=False):
            fit(model, optimizer, 40, after_update=lambda _: scheduler.step())

    assert alarms(record(train, level="auto")) == []


@at_each_level
def test_idle_experts_targets_teachers_and_unused_parameters_are_healthy(record, level):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(3))
            self.mask_token = nn.Parameter(torch.ones(8))
            self.report = nn.Linear(4, 1)

        def forward(self, x, expert=0):
            output = self.experts[expert](x) + self.experts[2](x[:0]).sum()
            return output if self.training else self.report(output)

    def train():
        model = seeded(Mixture)
        target = Net()
        teacher = Net().eval()
        optimizer = adam(model)
        for step in range(26):
            x = batch(step)
            with torch.no_grad():
                model.eval()(x)
                wanted = target(x)
            optimizer.zero_grad()
            (model.train()(x, int(step == 1)) - wanted - teacher(x)).square().mean().backward()
            optimizer.step()

    assert alarms(record(train, level=level)) == []


def test_a_float32_weight_that_its_optimizer_fails_to_write(record):
    def train(faulty):
        # The first bias gets a gradient that is only rounding.
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)))
        model[0].bias.data.fill_(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        start = model[2].weight.detach().clone()
        if faulty:
            optimizer.register_step_post_hook(lambda *_: model[2].weight.data.copy_(start))
        fit(model, optimizer, 21)

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("untrained", 0, "Sequential.2.weight") and finding.evidence["cause"] == "no change"
