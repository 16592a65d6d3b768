"""Replicas that no optimizer updates, and those that are made equal only after the update."""

import pytest
import torch
import torch.distributed as dist
from jobs import Net, average_gradients, loop, rank, seeded
from silent_jobs import adam, alarms, at_each_level, fit, loss_of, only_alarm
from torch.nn.parallel import DistributedDataParallel


def where_and_when(finding):
    return finding.kind, finding.severity, finding.step, finding.ranks, finding.where


@at_each_level
def test_a_working_copy_that_one_rank_stops_refreshing(record_ranks, level):
    def train(faulty):
        model = seeded()
        masters = [parameter.detach().clone() for parameter in model.parameters()]
        optimizer = torch.optim.Adam(masters)
        for step in range(6):
            model.zero_grad()
            loss_of(model, step).backward()
            average_gradients(model.parameters())
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad
            optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                if not (faulty and rank() == 1 and step >= 3 and parameter is model.fc2.weight):
                    parameter.data.copy_(master)

    finding = only_alarm(record_ranks, train, 3, level=level)
    assert where_and_when(finding) == ("divergence", "error", 4, [1], "Net.fc2.weight")


def test_pipeline_stages_whose_buffers_agree_by_chance_are_no_replicas(record_ranks):
    def train(faulty):
        stage, column = divmod(rank(), 2)
        peer = (rank() + 2) % 4
        model = seeded()
        # As a router's bias, which moves by a fixed amount.
        model.register_buffer("balance", torch.zeros(4))

        def before(step):
            (dist.recv if stage else dist.send)(torch.ones(6, 8), peer)
            has_turned = (stage == 1 and step >= 3) or (faulty and column == 1 and stage == 0 and step == 5)
            model.balance += torch.tensor([1e-3, 1e-3, -1e-3, -1e-3 if has_turned else 1e-3])

        torch.manual_seed(stage)
        model.fc1.reset_parameters()
        model.fc2.reset_parameters()
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        loop(model, 6, before=before, after_backward=lambda step: average_gradients(model.parameters(), groups[stage]))

    finding = only_alarm(record_ranks, train, 4, level="auto")
    assert where_and_when(finding) == ("divergence", "error", 5, [0, 1], "Net.balance")


def test_a_buffer_that_was_kept_equal(record_ranks):
    class Centred(Net):
        def __init__(self):
            super().__init__()
            for name in ("centre", "local_mean", "count"):
                self.register_buffer(name, torch.zeros(8))

        def forward(self, x):
            self.local_mean.lerp_(x.mean(0), 0.1)
            self.count += 1 + (rank() == 1 and self.count[0] > 2)
            mean = x.mean(0)
            dist.all_reduce(mean)
            self.centre.lerp_(x.mean(0) if self.is_local else mean, 0.1)
            return super().forward(x - self.centre)

    def train(faulty):
        model = seeded(Centred)
        wrapper = DistributedDataParallel(model, forward_sync_buffers=False)
        loop(wrapper, 5, before=lambda step: setattr(model, "is_local", faulty and step == 3 and rank() == 2))

    finding = only_alarm(record_ranks, train, 3, level="auto")
    assert where_and_when(finding) == ("divergence", "error", 3, [2], "Centred.centre")


@at_each_level
def test_owners_that_send_their_weights_after_the_update(record_ranks, level):
    def train(faulty):
        model = DistributedDataParallel(seeded())
        layers = [model.module.fc1, model.module.fc2]

        def share(step):
            model.zero_grad()
            for owner, layer in enumerate(layers):
                for parameter in layer.parameters():
                    if not (faulty and step == 2 and owner == 0):
                        dist.broadcast(parameter.data, src=owner)

        fit(model, adam(layers[rank()]), 5, after_update=share)

    finding = only_alarm(record_ranks, train, 2, level=level)
    assert (finding.kind, finding.step, finding.ranks) == ("divergence", 3, [1]) and "owner" in finding.advice


@pytest.mark.parametrize("level", ["auto", "module"])
def test_weights_that_are_averaged_after_each_update_are_healthy(record_ranks, level):
    def train():
        model = seeded()

        def average(_):
            for parameter in model.parameters():
                dist.all_reduce(parameter.data, dist.ReduceOp.AVG)

        fit(model, adam(model), 5, after_update=average)

    assert alarms(record_ranks(train, 2, level=level)) == []
