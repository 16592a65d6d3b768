"""A module computes one function: in a recompute, in each mode, and on each tensor-parallel rank."""

import pytest
import torch
import torch.nn.functional as F
from jobs import Net, batch, loop, rank, seeded
from silent_jobs import adam, alarms, at_each_level, facts, fit, only_alarm
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint


def with_dropout():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))


@torch.no_grad()
def evaluate(model):
    return model.eval()(batch(99))


@at_each_level
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recompute_that_draws_a_new_mask(record, level, is_reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = nn.Linear(8, 8), with_dropout()

        def forward(self, x):
            return checkpoint(self.block, self.first(x), use_reentrant=is_reentrant, preserve_rng_state=self.preserves)

    def train(faulty):
        model = seeded(Checkpointed)
        model.preserves = not faulty
        fit(model, adam(model), 3)

    assert facts(only_alarm(record, train, level=level)) == ("recompute_differs", 0, "Checkpointed.block.2")


@at_each_level
def test_training_that_is_left_in_eval_mode(record, level):
    def train(faulty):
        model = seeded(with_dropout)
        optimizer = adam(model)
        fit(model, optimizer, 3)
        evaluate(model)
        fit(model.train(not faulty), optimizer, range(3, 7))

    finding = only_alarm(record, train, level=level)
    assert facts(finding) == ("training_in_eval_mode", 3, "Sequential")
    assert finding.evidence["names"] == ["Sequential.1", "Sequential.2"]


@pytest.mark.parametrize("why", ["frozen statistics", "one part", "no such layers"])
def test_eval_mode_that_is_meant_or_harmless_is_healthy(record, why):
    def train():
        model = seeded(Net if why == "no such layers" else with_dropout)
        optimizer = adam(model)
        fit(model, optimizer, 3)
        if why != "frozen statistics":
            evaluate(model)
        if why == "one part":
            model.train()[1].eval()
        else:
            model.eval()
        fit(model, optimizer, range(3, 8))

    assert alarms(record(train, level="auto")) == []


@at_each_level
@pytest.mark.parametrize("function", ["dropout", "scaled_dot_product_attention"])
def test_dropout_that_stays_on_in_eval_mode(record, level, function):
    class Mixer(nn.Module):
        def forward(self, x):
            rate = 0.5 if self.training or self.ignores_mode else 0.0
            # Sampling in eval mode is no fault.
            x = x + torch.randn_like(x)
            if function == "dropout":
                return F.dropout(x, rate)
            return F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=rate)[0]

    def train(faulty):
        model = seeded(lambda: nn.Sequential(Net(), Mixer()))
        model[1].ignores_mode = faulty
        fit(model, adam(model), 4, after_update=lambda step: step % 2 and (evaluate(model), model.train()))

    finding = only_alarm(record, train, level=level)
    assert facts(finding) == ("random_in_eval_mode", 2, "Sequential.1") and finding.source.startswith(__file__)


@pytest.mark.parametrize("has_replicas", [True, False])
def test_tensor_parallel_ranks_that_draw_different_masks(record_ranks, has_replicas):
    def train(faulty):
        layers = [nn.Dropout(), nn.Linear(8, 16), nn.Linear(16, 4, bias=False)]
        torch.manual_seed(0)
        for layer in layers[1:]:
            layer.reset_parameters()
        model = nn.Sequential(nn.Linear(8, 8) if has_replicas else nn.Identity(), *layers)
        parallelize_module(model, init_device_mesh("cpu", (2,)), {"2": ColwiseParallel(), "3": RowwiseParallel()})
        torch.manual_seed(rank() if faulty else 0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        loop(model, 3, optimizer=optimizer, data=lambda step: batch(step, seed=0))

    finding = only_alarm(record_ranks, train, 2, level="auto")
    assert (finding.kind, finding.step) == ("divergence" if has_replicas else "masks_differ", 0)
    assert "Sequential.1" in finding.where and "seed" in finding.advice and "all-reduce" not in finding.advice
