"""A small language model under DeepSpeed's ZeRO-3, on its CPU accelerator. The arguments name the jobs to run."""

import os
import sys
import warnings

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed.comm.torch
import torch
import torch.distributed as dist
from forked_jobs import run_jobs
from torch import nn

# Odd, so that the last rank's partitions are padded.
WIDTH = 15
VOCABULARY = 31
NUM_MICROBATCHES = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 33)
        self.down = nn.Linear(33, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        # The second rank holds nothing of it.
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.temperature


def build_engine():
    torch.manual_seed(0)
    model = Model()
    model.blocks[0].up.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.dim() > 1]},
        {"params": [parameter for parameter in trained if parameter.dim() == 1], "weight_decay": 0.0},
    ]
    zero = {"stage": 3, "reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 20, "sub_group_size": 1000}
    # Without prefetching, a step has more collectives than level auto reads, as a large model's has.
    zero["stage3_prefetch_bucket_size"] = zero["stage3_max_reuse_distance"] = 0
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": NUM_MICROBATCHES,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }
    optimizer = torch.optim.AdamW(groups, lr=1e-5)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]


def train(num_steps, before_pass=lambda engine, step, microbatch: None):
    """`before_pass` is called on rank 1 only."""
    engine = build_engine()
    generator = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for step in range(num_steps):
        for microbatch in range(NUM_MICROBATCHES):
            if dist.get_rank() == 1:
                before_pass(engine, step, microbatch)
            tokens = torch.randint(VOCABULARY, (4, 7), generator=generator)
            logits = engine(tokens[:, :-1]).float()
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    return losses


def spoil_shard(engine, step, microbatch):
    if (step, microbatch) == (2, 1):
        engine.module.blocks[1].up.weight.ds_tensor[3] = torch.nan


def once_in_output(layer, change):
    def hook(module, args, output):
        handle.remove()
        return change(output)

    handle = layer.register_forward_hook(hook)


def with_nan_gradient(tensor):
    tensor.register_hook(lambda gradient: gradient * torch.nan)


def spoil_passes(engine, step, microbatch):
    """The engine drops both updates, and goes on."""
    if (step, microbatch) == (1, 0):
        once_in_output(engine.module.blocks[1].up, with_nan_gradient)
    if (step, microbatch) == (4, 1):
        once_in_output(engine.module.blocks[0].down, lambda output: output * torch.inf)


JOBS = {
    "healthy": lambda: train(22),
    "shard": lambda: train(3, spoil_shard),
    "passes": lambda: train(5, spoil_passes),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    # Its shared-memory all-reduce would take a minute to compile. Without it, collectives go through gloo.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    run_jobs([(JOBS[name], 2) for name in sys.argv[1:]])
