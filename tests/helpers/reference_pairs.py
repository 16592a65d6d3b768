"""One Llama job in many forms: precisions, parallel layouts and injected faults. All should compute the same."""

import contextlib

import torch
import torch.distributed as dist
from jobs import llama, rank
from torch import nn

# The module that most faults are injected into.
ACT = "model.layers.1.mlp.act_fn"
COLUMN_PARALLEL = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROW_PARALLEL = ("self_attn.o_proj", "mlp.down_proj")


def tokens_of(step, seed=0, size=(4, 16), vocabulary=64):
    return torch.randint(0, vocabulary, size, generator=torch.Generator().manual_seed(1000 * seed + step))


def train(*changes, num_steps=3, autocast=None, shard=(0, 1), num_microbatches=1, seed=0, lr=1e-3, clip=None, **sizes):
    """Each of `changes` takes the model, and may return a wrapper. `shard` is this rank's index, and of how many."""
    shard_index, num_shards = shard
    model = llama(**sizes)
    for change in changes:
        changed = change(model)
        if isinstance(changed, nn.Module):
            model = changed
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    for step in range(num_steps):
        batch = tokens_of(step, seed).chunk(num_shards)[shard_index]
        for tokens in batch.chunk(num_microbatches):
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                loss = model(input_ids=tokens, labels=tokens).loss
            (loss / num_microbatches).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()


def own_shard():
    return rank(), dist.get_world_size()


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model, mesh=None):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def tensor_parallel(model, mesh=None, **styles):
    from torch.distributed.tensor import parallel

    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {f"model.layers.*.{name}": parallel.ColwiseParallel() for name in COLUMN_PARALLEL}
    plan |= {f"model.layers.*.{name}": parallel.RowwiseParallel() for name in ROW_PARALLEL}
    parallel.parallelize_module(model, mesh, plan | styles)


class AllReduce(torch.autograd.Function):
    """Adds up over the ranks, in forward or else in backward."""

    @staticmethod
    def forward(context, x, in_forward):
        context.in_forward = in_forward
        return _summed(x) if in_forward else x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient if context.in_forward else _summed(gradient), None


def _summed(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def by_hand(model, *, without=None, wrong_slice=None):
    """Tensor parallelism of the MLPs, with plain tensors. `without` names a module whose all-reduce is left out."""
    for number, layer in enumerate(model.model.layers):
        for name, dim in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
            linear = getattr(layer.mlp, name)
            index = rank()
            if wrong_slice and wrong_slice[0] == f"{number}.{name}":
                index = wrong_slice[1](index)
            linear.weight = nn.Parameter(linear.weight.detach().chunk(dist.get_world_size(), dim)[index].clone())
        if without != f"{number}.input":
            layer.mlp.register_forward_pre_hook(lambda _, args: AllReduce.apply(args[0], False))
        if without != f"{number}.down_proj":
            layer.mlp.register_forward_hook(lambda _, args, output: AllReduce.apply(output, True))


class InBackward(torch.autograd.Function):
    """Passes its input on, and corrupts the gradient."""

    @staticmethod
    def forward(context, x, corrupt):
        context.corrupt = corrupt
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.corrupt(gradient), None


def inject(name, corrupt, *, in_backward=False):
    """A fault in a module: in its output, or in the gradient that it passes down."""

    def change(model):
        module = model.get_submodule(name)
        if in_backward:
            module.register_forward_pre_hook(lambda _, args: InBackward.apply(args[0], corrupt))
        else:
            module.register_forward_hook(lambda _, args, output: corrupt(output))

    return change
