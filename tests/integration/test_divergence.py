"""Replicas that diverge, why they did, and look-alikes that are meant to differ."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from jobs import Net, average_gradients, batch, loop, only_error, rank, seeded, verdict
from recording import slow
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP


def flip_a_bit(tensor):
    tensor.detach().view(-1).view(torch.int32)[0] ^= 1


def ddp_job(fault):
    def train():
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        wrapped = DDP(model)
        for step in range(4):
            strikes = (rank(), step) == (1, 2)
            if strikes and fault == "outside":
                flip_a_bit(model.fc2.weight)
            if strikes and fault == "hyperparameter":
                optimizer.param_groups[0]["lr"] = 0.01
            if strikes and fault == "optimizer":
                optimizer.state.clear()
            optimizer.zero_grad()
            wrapped(batch(step)).square().mean().backward()
            if strikes and fault == "gradient":
                model.fc1.bias.grad.mul_(0.5)
            if not (strikes and fault == "skip"):
                optimizer.step()

    return train


@pytest.mark.parametrize("cause", ["outside", "hyperparameter", slow("optimizer"), slow("gradient"), "skip"])
def test_the_odd_rank_and_the_cause(record_ranks, cause):
    run = record_ranks(ddp_job(cause), 3, level="step")
    assert verdict(run) == ("divergence", 2, [1])
    evidence = run.findings[0].evidence
    assert evidence["cause"] == cause
    assert evidence["replicas"][0]["versions"] == [[0, 2], [1]]
    assert [distance["step"] for distance in evidence["distances"]] == [2, 3]


@pytest.mark.slow
def test_of_two_ranks_the_one_that_changed_is_named(record_ranks):
    assert verdict(record_ranks(ddp_job("outside"), 2)) == ("divergence", 2, [1])


def test_the_distance_is_near_the_true_one(record_ranks):
    def train():
        model = seeded(lambda: nn.Linear(8, 64, bias=False))
        loop(
            DDP(model),
            before=lambda step: model.weight.data.add_(torch.randn(64, 8), alpha=0.01 * rank() * (step == 1)),
        )
        return model.weight.detach()

    run = record_ranks(train, 2)
    true = ((run.results[0] - run.results[1]).norm() / run.results[0].norm()).item()
    assert only_error(run).evidence["distances"][-1]["relative_distance"] == pytest.approx(true, rel=0.45)


def test_a_loss_scale_of_its_own(record_ranks):
    def train():
        model = DDP(seeded())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0 if rank() == 2 else 16.0)
        scaler.scale(model(batch(0)).sum()).backward()
        scaler.step(optimizer)

    run = record_ranks(train, 3)
    assert verdict(run) == ("divergence", 0, [2])
    assert run.findings[0].evidence["cause"] == "loss scale"


def test_hsdp_compares_shard_with_shard(record_ranks):
    def train():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = torch.distributed.fsdp.fully_shard(seeded(), mesh=mesh)
        loop(
            model, before=lambda step: flip_a_bit(model.fc1.weight._local_tensor) if (rank(), step) == (3, 1) else None
        )

    run = record_ranks(train, 4)
    assert verdict(run) == ("divergence", 1, [3])
    assert run.findings[0].evidence["replicas"][0]["versions"] == [[1], [3]]


def test_one_parameter_left_out_of_a_hand_written_average(record_ranks):
    def train():
        model = seeded()
        loop(model, after_backward=lambda step: average_gradients(list(model.parameters())[:-1]))

    run = record_ranks(train, 3)
    assert verdict(run) == ("divergence", 0, [0, 1, 2])
    assert run.findings[0].where == "Net.fc2.bias"


@pytest.mark.slow
def test_no_synchronisation_at_all_is_a_doubt_until_declared(record_ranks):
    def train():
        loop()

    assert [(finding.kind, finding.severity) for finding in record_ranks(train, 2).findings] == [
        ("divergence", "warning")
    ]
    assert verdict(record_ranks(train, 2, replicas="fc1")) == ("divergence", 0, [0, 1])
    assert record_ranks(train, 2, not_replicas="*").findings == []


def test_declared_replicas_may_be_tied_across_names(record_ranks):
    def train():
        torch.manual_seed(rank())
        loop(nn.Sequential(*[nn.Identity()] * rank(), nn.Linear(8, 8, bias=False)))

    assert record_ranks(train, 3).findings == []
    run = record_ranks(train, 3, replicas=[{"names": ["0.weight", "2.weight"], "ranks": [0, 2], "tied": True}])
    assert verdict(run) == ("divergence", 0, [0, 2])


def test_local_sgd_is_no_error(record_ranks):
    def train():
        model = seeded()

        def average(step):
            for parameter in model.parameters() if step % 2 == 0 else ():
                dist.all_reduce(parameter.data)
                parameter.data /= 2

        loop(model, 6, before=average)

    assert record_ranks(train, 2).ok
    assert record_ranks(train, 2, not_replicas="Net").findings == []


class SequenceParallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 4), nn.Linear(4, 8, bias=False)

    def forward(self, x):
        whole = torch.cat(differentiable.all_gather(self.norm(x)))
        return differentiable.all_reduce(self.down(self.up(whole).relu())).chunk(dist.get_world_size())[rank()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_reduced", [True, False])
def test_sequence_parallel_norms(record_ranks, is_reduced):
    def train():
        torch.manual_seed(rank())
        model = SequenceParallel()
        loop(model, after_backward=lambda step: average_gradients(model.norm.parameters() if is_reduced else ()))

    run = record_ranks(train, 2)
    if is_reduced:
        assert run.findings == []
    else:
        assert verdict(run) == ("divergence", 0, [0, 1]) and "norm" in run.findings[0].where


class Experts(nn.Module):
    """Each rank's expert is cloned from one layer, and then learns from other tokens."""

    def __init__(self, is_routed):
        super().__init__()
        self.stem, self.expert, self.head, self.is_routed = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2), is_routed

    def forward(self, x):
        x = self.stem(x)
        if self.is_routed:
            x = self.expert(differentiable.all_to_all_single(torch.empty_like(x), x))
            return self.head(differentiable.all_to_all_single(torch.empty_like(x), x))
        x = torch.cat(differentiable.all_gather(x))
        chosen = (torch.arange(len(x)) % dist.get_world_size() == rank()).unsqueeze(1)
        return self.head(differentiable.all_reduce(self.expert(x) * chosen).chunk(dist.get_world_size())[rank()])


@pytest.mark.parametrize("level", ["step", "module"])
@pytest.mark.parametrize("is_routed", [True, False])
def test_cloned_experts_are_no_replicas(record_ranks, is_routed, level):
    def train():
        model = seeded(lambda: Experts(is_routed))
        loop(model, after_backward=lambda step: average_gradients([*model.stem.parameters(), *model.head.parameters()]))

    run = record_ranks(train, 2, level=level)
    assert run.ok and (level == "step" or run.findings == [])


def test_parameters_that_ddp_ignores_are_local(record_ranks):
    def train():
        model = seeded()
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["fc2.weight", "fc2.bias"])
        loop(DDP(model))

    assert record_ranks(train, 2).findings == []


def test_join_shifts_step_numbers_and_raises_no_alarm(record_ranks):
    def train():
        model = DDP(seeded())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for first in (0, 10, 20):
            with model.join():
                loop(model, 2 + rank(), optimizer=optimizer, data=lambda step, first=first: batch(first + step))

    assert record_ranks(train, 3).findings == []


def test_a_private_loop_on_one_rank_raises_no_alarm(record_ranks):
    def train():
        model = DDP(seeded())

        def fit_a_copy(step):
            if (rank(), step) == (0, 2):
                loop(copy.deepcopy(model.module), 3)

        loop(model, 5, before=fit_a_copy)

    assert record_ranks(train, 2).findings == []


def test_two_biases_with_one_gradient_are_no_replicas(record_ranks):
    class Recurrent(Net):
        def __init__(self):
            super().__init__()
            self.cell = nn.RNNCell(4, 4)

        def forward(self, x):
            return self.cell(super().forward(x))

    assert record_ranks(lambda: loop(DDP(seeded(Recurrent))) and None, 2).findings == []


class SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(context, x, in_backward):
        context.in_backward = in_backward
        return x.clone() if in_backward else SumOfShards.summed(x)

    @staticmethod
    def backward(context, gradient):
        return SumOfShards.summed(gradient) if context.in_backward else gradient, None

    @staticmethod
    def summed(tensor):
        dist.all_reduce(tensor := tensor.contiguous().clone())
        return tensor


class TensorParallel(SequenceParallel):
    def __init__(self):
        super().__init__()
        self.dropout, self.inner = nn.Dropout(0.5), nn.LayerNorm(4)

    def forward(self, x):
        x = SumOfShards.apply(self.norm(self.dropout(x)), True)
        return SumOfShards.apply(self.down(self.inner(self.up(x))), False)


@pytest.mark.parametrize("is_seeded_alike", [True, False])
def test_dropout_outside_the_sharded_region_needs_one_seed(record_ranks, is_seeded_alike):
    def train():
        torch.manual_seed(rank())
        model = TensorParallel()
        torch.manual_seed(0 if is_seeded_alike else rank())
        loop(model, data=lambda step: batch(step, seed=0))

    run = record_ranks(train, 2)
    if is_seeded_alike:
        assert run.ok
    else:
        assert verdict(run) == ("divergence", 0, [0, 1])
        assert run.findings[0].where == "TensorParallel.norm.weight (TensorParallel.dropout)"
        assert run.findings[0].evidence["cause"] == "random state"


def test_no_cause_is_claimed_for_a_weight_that_was_not_read_the_step_before(record_ranks):
    def train():
        model = seeded()

        def write(step):
            if (step, rank()) == (1, 1):
                model.fc2.bias.data[0] += 1e-3

        loop(torch.nn.parallel.DistributedDataParallel(model), 4, before=write)

    finding = only_error(record_ranks(train, 2, level="auto", steps=[0, 3]))
    assert (finding.kind, finding.step, finding.evidence["cause"]) == ("divergence", 3, "unrecorded")
