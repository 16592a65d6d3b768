"""An FSDP2 trainer on two Ray actors, three rollout actors in bfloat16 with fused weights, and a reference model.

The workers copy weights in place through `.data`, as vLLM does. `faulty` spoils their syncs.
"""

import json
import os
import sys

import ray
import torch
import torch.distributed as dist
from losses import print_losses
from sync_faults import FaultySync
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

assert ray.is_initialized()
ray.cloudpickle.register_pickle_by_value(sys.modules["sync_faults"])
NUM_ITERATIONS = 10
VOCABULARY, WIDTH, NUM_TOKENS = 61, 32, 8
FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


class Block(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.attention = self._layers("qkv", is_fused, "out")
        self.mlp = self._layers("gate_up", is_fused, "down")

    def _layers(self, fused, is_fused, last):
        sizes = {fused: len(FUSED[fused])} if is_fused else dict.fromkeys(FUSED[fused], 1)
        layers = {name: nn.Linear(WIDTH, size * WIDTH, bias=False) for name, size in (sizes | {last: 1}).items()}
        return nn.ModuleDict(layers)

    def _project(self, layers, fused, x):
        if fused in layers:
            return layers[fused](x).chunk(len(FUSED[fused]), -1)
        return [layers[name](x) for name in FUSED[fused]]

    def forward(self, x):
        mixed = F.scaled_dot_product_attention(*self._project(self.attention, "qkv", self.norm(x)), is_causal=True)
        x = x + self.attention["out"](mixed)
        gate, up = self._project(self.mlp, "gate_up", x)
        return x + self.mlp["down"](F.silu(gate) * up)


class Policy(nn.Module):
    def __init__(self, is_fused=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(is_fused) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def log_probs(model, tokens):
    return model(tokens[:, :-1]).float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


@ray.remote
class Trainer:
    def __init__(self, rank, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
        torch.manual_seed(0)
        self.model = Policy()
        for module in (*self.model.blocks, self.model):
            fully_shard(module)
        # As small as in RL: most weights keep their bfloat16 value from one update to the next.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def train(self, tokens, reference):
        rewards = (tokens % 2).float().mean(1, keepdim=True)
        own = log_probs(self.model, tokens)
        loss = -(own * (rewards - rewards.mean())).mean() + 0.1 * (own - reference).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def weights(self):
        return {name: parameter.full_tensor().detach() for name, parameter in self.model.named_parameters()}


@ray.remote
class Rollout:
    def __init__(self, number, is_faulty):
        torch.manual_seed(number)
        self.model = Policy(is_fused=True).bfloat16()
        swapped = ("blocks.0.mlp.down.weight", "blocks.1.mlp.down.weight")
        self.sync = FaultySync(number, ["blocks.1.attention.k.weight"], swapped) if is_faulty else dict

    def load(self, weights):
        if (weights := self.sync(weights)) is None:
            return
        for name, parameter in self.model.named_parameters():
            layer = name.split(".")[-2]
            parameter.data.copy_(torch.cat([weights[name.replace(layer, part)] for part in FUSED.get(layer, [layer])]))

    @torch.inference_mode()
    def generate(self):
        tokens = torch.randint(VOCABULARY, (4, 1))
        for _ in range(NUM_TOKENS):
            tokens = torch.cat([tokens, self.model(tokens)[:, -1].float().softmax(-1).multinomial(1)], 1)
        return tokens

    def pid(self):
        return os.getpid()


@ray.remote
class Reference:
    def __init__(self):
        torch.manual_seed(0)
        self.model = Policy()

    @torch.no_grad()
    def score(self, tokens):
        return log_probs(self.model, tokens)


trainers = [Trainer.remote(rank, os.getcwd()) for rank in range(2)]
rollouts = [Rollout.remote(number, "faulty" in sys.argv) for number in (1, 2, 3)]
reference = Reference.remote()
losses = []
for _ in range(NUM_ITERATIONS):
    weights = ray.get([trainer.weights.remote() for trainer in trainers])[0]
    ray.get([rollout.load.remote(weights) for rollout in rollouts])
    batches = torch.cat(ray.get([rollout.generate.remote() for rollout in rollouts])).chunk(2)
    pairs = zip(trainers, batches, strict=True)
    losses += ray.get([trainer.train.remote(batch, reference.score.remote(batch)) for trainer, batch in pairs])
print_losses(losses)
print("workers:", json.dumps(ray.get([rollout.pid.remote() for rollout in rollouts])))
