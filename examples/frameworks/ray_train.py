"""A Ray Train job, on the cluster that you have started. probe takes one line, inside the training function:

    RAY_ADDRESS=head:6379 python examples/frameworks/ray_train.py /shared/runs/a --fault
    probe check /shared/runs/a

With --fault, rank 2 reduces a metric with MAX where the others use SUM, once three steps are done.
"""

import argparse
import os

import ray
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import probe


def train(config):
    with probe.attach(config["output"]):
        torch.manual_seed(0)
        model = ray.train.torch.prepare_model(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)))
        data = TensorDataset(torch.randn(48, 16), torch.randn(48, 1))
        loader = ray.train.torch.prepare_data_loader(DataLoader(data, batch_size=8))
        optimizer, num_steps = torch.optim.SGD(model.parameters(), 0.1), 0
        for _ in range(2):
            for inputs, targets in loader:
                loss = nn.functional.mse_loss(model(inputs), targets)
                optimizer.zero_grad()
                loss.backward()
                is_odd = config["fault"] and (dist.get_rank(), num_steps) == (2, 3)
                dist.all_reduce(total := loss.detach(), dist.ReduceOp.MAX if is_odd else dist.ReduceOp.SUM)
                optimizer.step()
                num_steps += 1
            ray.train.report({"loss": total.item(), "steps": num_steps})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=os.path.abspath)
    parser.add_argument("--fault", action="store_true")
    options = parser.parse_args()
    ray.init("auto", ignore_reinit_error=True)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=vars(options),
        scaling_config=ray.train.ScalingConfig(num_workers=3, resources_per_worker={"CPU": 0.5}),
        run_config=ray.train.RunConfig(storage_path=f"{options.output}-ray"),
    ).fit()
