"""Data is fresh: on each rank, in each epoch, and from each worker."""

import pytest
import torch
import torch.distributed as dist
from jobs import Net, average_gradients, batch, loop, seeded
from recording import slow
from silent_jobs import adam, alarms, at_each_level, facts, only_alarm
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info


def samples():
    return torch.randn(24, 8, generator=torch.Generator().manual_seed(1))


def train_on(batches, model=None):
    model = model or seeded()
    optimizer = adam(model)
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", ["ddp", slow("fsdp"), slow("by hand")])
def test_data_parallel_ranks_with_the_same_batches(record_ranks, kind):
    def train(faulty):
        model = {"ddp": DistributedDataParallel, "fsdp": fully_shard, "by hand": lambda model: model}[kind](seeded())
        reduce = (lambda _: average_gradients(model.parameters())) if kind == "by hand" else None
        loop(model, 5, data=lambda step: batch(step, seed=0 if faulty else None), after_backward=reduce)

    finding = only_alarm(record_ranks, train, 2, level="auto")
    assert facts(finding) == ("same_batches", 0, "the input of Net") and finding.ranks == [0, 1]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_ranks_that_gather_a_batch_and_each_take_a_part_are_healthy(record_ranks, dropout):
    def train():
        model = DistributedDataParallel(seeded(lambda: nn.Sequential(Net(), nn.Dropout(dropout))))
        torch.manual_seed(dist.get_rank())
        optimizer = adam(model)
        for step in range(5):
            parts = [torch.empty(6, 8) for _ in range(2)]
            dist.all_gather(parts, batch(step))
            optimizer.zero_grad()
            model(torch.cat(parts)).chunk(2)[dist.get_rank()].square().mean().backward()
            optimizer.step()

    assert alarms(record_ranks(train, 2, level="auto")) == []


def test_only_the_data_parallel_ranks_of_a_mesh_need_their_own_batches(record_ranks):
    def train(faulty):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = parallelize_module(seeded(), mesh["tp"], {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        loop(model, 5, data=lambda step: batch(step, seed=0 if faulty else dist.get_rank() // 2))

    assert only_alarm(record_ranks, train, 4, level="auto").kind == "same_batches"


@at_each_level
def test_a_sampler_that_is_not_told_the_epoch(record, level):
    def train(faulty):
        sampler = DistributedSampler(samples(), num_replicas=1, rank=0)
        loader = DataLoader(samples(), batch_size=6, sampler=sampler)

        def batches():
            for epoch in range(3):
                sampler.set_epoch(0 if faulty else epoch)
                yield from loader

        train_on(batches())

    finding = only_alarm(record, train, level=level)
    assert facts(finding) == ("repeated_batches", 4, "the input of Net") and "set_epoch" in finding.advice


def test_a_generator_that_is_seeded_again_in_each_epoch(record):
    def batches(faulty):
        generator = torch.Generator()
        for epoch in range(3):
            generator.manual_seed(0 if faulty else epoch)
            for indices in torch.randperm(24, generator=generator).split(6):
                yield samples()[indices]

    finding = only_alarm(record, lambda faulty: train_on(batches(faulty)), level="auto")
    assert facts(finding) == ("repeated_batches", 4, "the input of Net") and finding.evidence["period"] == 4


@pytest.mark.parametrize("draws", ["model", "loop"])
def test_random_numbers_that_repeat_after_each_evaluation(record, draws):
    def batches(faulty):
        for step in range(16):
            yield batch(step) + (torch.randn(8) if draws == "loop" else 0)
            if faulty and step % 4 == 3:
                torch.manual_seed(7)

    def train(faulty):
        train_on(batches(faulty), seeded(lambda: nn.Sequential(Net(), nn.Dropout(0.5 if draws == "model" else 0))))

    assert facts(only_alarm(record, train, level="auto")) == ("repeated_randomness", 8, "Sequential")


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        first = 100 * get_worker_info().id if self.is_split else 0
        return (batch(first + index, seed=0) for index in range(6))


def test_loader_workers_that_repeat_each_other(record_ranks):
    def train(faulty):
        train_on(DataLoader(Stream(not faulty), batch_size=None, num_workers=2, multiprocessing_context="fork"))

    finding = only_alarm(record_ranks, train, 1, level="auto")
    assert facts(finding) == ("repeated_batches", 1, "the input of Net") and finding.evidence["cause"] == "workers"


@pytest.mark.parametrize("order", ["loader", "slices", "list", "full batch", "rollouts"])
def test_an_order_that_is_fixed_on_purpose_is_healthy(record, order):
    data = samples()
    kept = [batch(index) for index in range(4)]
    epochs = {
        "loader": lambda _: DataLoader(data, batch_size=6),
        "slices": lambda _: data.split(6),
        "list": lambda _: kept,
        "full batch": lambda _: [data.clone() for _ in range(4)],
        "rollouts": lambda epoch: [batch(100 * epoch + index) for _ in range(3) for index in range(4)],
    }
    run = record(lambda: train_on(x for epoch in range(4) for x in epochs[order](epoch)), level="auto")
    assert alarms(run) == []
