"""A script written for msprobe: `msprobe_job.py FOLDER CASE...` dumps each case of each level, as in `nan:L1`."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from msprobe.pytorch import PrecisionDebugger, seed_all
from torch import nn

NUM_RANKS, NUM_STEPS, FAULTY_RANK, FAULTY_STEP = 3, 3, 2, 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.twist = None

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        return x + self.down(self.twist(hidden) if self.twist else hidden)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(16, 4)

    def forward(self, x):
        scores = (x @ x.T).masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), -torch.inf)
        return self.head(self.blocks(scores.softmax(-1) @ x))


TWISTS = {
    "nan": lambda x: torch.log(x),
    "inf": lambda x: torch.exp(x * 1000),
    "backward": lambda x: x + torch.sqrt(x * 0),
    "scaled": lambda x: x * 1.05,
}


def train(rank, folder, case):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}.store", world_size=NUM_RANKS, rank=rank)
    seed_all(7)
    debugger = PrecisionDebugger(config_path=f"{folder}.json")
    net = Net().bfloat16() if case == "bf16" else Net()
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    is_half = case in ("fp16", "skip")
    scaler = torch.amp.GradScaler("cpu", 2.0 ** (20 if case == "skip" else 10), 2, 2.0**-10, enabled=is_half)
    for step in range(NUM_STEPS):
        is_now = (rank, step) == (FAULTY_RANK, FAULTY_STEP)
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(10 * rank + step)).to(net.head.weight.dtype)
        net.blocks[1].twist = TWISTS.get(case) if is_now else None
        if is_now and case == "data":
            x[2, 3] = torch.nan
        if is_now and case == "weight":
            net.blocks[0].up.weight.data[0, 0] += 0.01
        debugger.start(model)
        with torch.autocast("cpu", torch.float16, enabled=is_half):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        dist.all_reduce(loss.detach().clone(), dist.ReduceOp.MAX if is_now and case == "max" else dist.ReduceOp.SUM)
        debugger.stop()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        debugger.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo

    for name in sys.argv[2:]:
        case, level, *rest = name.split(":")
        folder = Path(sys.argv[1], name.replace(":", "-")).absolute()
        section = {"summary_mode": "md5"} if rest == ["md5"] else {}
        task = "tensor" if rest == ["tensor"] else "statistics"
        config = {"task": task, "level": level, "dump_path": str(folder), "rank": [], "step": [], task: section}
        Path(f"{folder}.json").write_text(json.dumps(config))
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=train, args=(rank, folder, case)) for rank in range(NUM_RANKS)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert not any(process.exitcode for process in processes), name
