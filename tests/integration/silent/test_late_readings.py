"""On a device, the statistics that an observer asks for arrive after its hook has returned."""

import pytest
import torch
from jobs import Net, batch, seeded
from silent_jobs import adam, alarms
from torch.nn.parallel import DistributedDataParallel


@pytest.mark.slow
@pytest.mark.parametrize("level", ["auto", "step"])
def test_three_silent_errors_on_the_double_of_nccl(record_ranks, level):
    def train():
        net = seeded()
        net.load_state_dict(Net().state_dict())
        torch.nn.init.normal_(net.fc1.weight)
        model = DistributedDataParallel(net)
        optimizer = adam(model)
        for step in range(6):
            model(batch(step, seed=0)).square().mean().backward()
            optimizer.step()

    run = record_ranks(train, 2, manner="nccl", level=level)
    expected = {("weights_overwritten", 0), ("same_batches", 0), ("gradient_not_cleared", 1)}
    assert {(finding.kind, finding.step) for finding in alarms(run)} == expected
