"""A rule of your own: the job logs its policy's entropy, and a check finds the rank on which that collapses."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import probe


def train():
    torch.manual_seed(0)
    policy = DistributedDataParallel(nn.Linear(16, 8))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    for step in range(8):
        observations = torch.randn(32, 16)
        if step >= 5 and dist.get_rank() == 1:
            observations *= 255  # the fault: this rank's observations are no longer normalised
        actions = torch.distributions.Categorical(logits=policy(observations))
        loss = -actions.log_prob(actions.sample()).mean()
        probe.log(entropy=actions.entropy().mean(), loss=loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


class EntropyCollapse(probe.Check):
    def __init__(self, share):
        self.share = share
        self.first = {}
        self.reported = set()

    def update(self, step):
        for row in step.scalars().to_pylist():
            rank, value = row["rank"], row["value"]
            if row["name"] != "entropy" or rank in self.reported:
                continue
            first = self.first.setdefault(rank, value)
            if value < self.share * first:
                self.reported.add(rank)
                yield probe.Finding.create(
                    "entropy_collapse",
                    "error",
                    f"the policy's entropy collapsed at step {step.number} on rank {rank}",
                    details=[f"it is {value:.2g} nats, and began at {first:.2g}"],
                    advice="check how that rank's observations are scaled",
                    step=step.number,
                    ranks=[rank],
                    where="entropy",
                )


if __name__ == "__main__":
    print(probe.ray.launch(train, num_ranks=2, checks=[EntropyCollapse(share=0.1)]))
