"""Megatron-Core's GPT with its distributed optimizer, on the CPU. The arguments name the jobs to run."""

import os
import sys

# Megatron compiles its fused operators, which would take minutes.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import cuda_on_cpu
import torch
import torch.distributed as dist
from forked_jobs import run_jobs
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

VOCABULARY = 32
LENGTH = 8
BATCH_SIZE = 4
NUM_MICROBATCHES = 2


class Trainer:
    """One rank. Ranks count through tensor, then data, then pipeline parallelism."""

    def __init__(self, *, tp=1, pp=1, dtype=torch.bfloat16, lr=1e-2, dropout=0.1):
        parallel_state.initialize_model_parallel(tp, pp)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
        config = TransformerConfig(
            num_layers=2,
            hidden_size=16,
            num_attention_heads=2,
            hidden_dropout=dropout,
            attention_dropout=dropout,
            use_cpu_initialization=True,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            pipeline_dtype=dtype,
            deallocate_pipeline_outputs=True,
            finalize_model_grads_func=finalize_model_grads,
            **precision,
        )
        self.gpt = GPTModel(
            config,
            get_gpt_layer_local_spec(),
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=True,
        )
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(config, ddp_config, Float16Module(config, self.gpt))
        optimizer_config = OptimizerConfig(
            lr=lr, use_distributed_optimizer=True, initial_loss_scale=2.0**20, hysteresis=1, **precision
        )
        self.optimizer = get_megatron_optimizer(optimizer_config, [self.model])
        config.grad_scale_func = self.optimizer.scale_loss
        self.generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
        self.loss_weight = 1.0
        self.losses = []

    def train(self, num_steps):
        for _ in range(num_steps):
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            batches = torch.randint(VOCABULARY, (NUM_MICROBATCHES, BATCH_SIZE, LENGTH + 1), generator=self.generator)
            get_forward_backward_func()(
                forward_step_func=self._forward_step,
                data_iterator=iter(batches),
                model=self.model,
                num_microbatches=NUM_MICROBATCHES,
                seq_length=LENGTH,
                micro_batch_size=BATCH_SIZE,
            )
            self.optimizer.step()
        return self.losses

    def _forward_step(self, batches, model):
        tokens = next(batches)
        positions = torch.arange(LENGTH).expand(BATCH_SIZE, LENGTH)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous()), self._loss

    def _loss(self, token_losses):
        loss = token_losses.float().mean() * self.loss_weight
        self.losses.append(loss.item())
        return loss, {}


def healthy():
    """Without dropout, both stages give their last biases the same first update."""
    return Trainer(tp=2, pp=2, dropout=0.0).train(4)


def slow_learning():
    """The norms' weights keep their 16 bits all along. A leap in the loss has a pass with dropout replayed."""
    trainer = Trainer(lr=1e-5)
    trainer.train(20)
    trainer.loss_weight = 50.0
    trainer.train(1)
    trainer.loss_weight = 1.0
    return trainer.train(2)


def float16():
    """The loss scaler skips the first updates."""
    return Trainer(dtype=torch.float16).train(6)


def overflow_on_next_input(layer):
    """That is the first of the step's microbatches, so a replay must be given that one's input and masks."""
    inputs = []

    def hook(module, args, results):
        inputs[:] = inputs or [args[0].detach().clone()]
        output, bias = results
        return (output * torch.inf if torch.equal(args[0], inputs[0]) else output), bias

    layer.register_forward_hook(hook)


def overflow():
    trainer = Trainer(tp=2, pp=2)
    trainer.train(2)
    if dist.get_rank() == 3:
        overflow_on_next_input(trainer.gpt.decoder.layers[0].mlp.linear_fc1)
    return trainer.train(2)


def drifting_norm():
    trainer = Trainer(tp=2)
    trainer.train(2)
    for _ in range(2):
        if dist.get_rank() == 1:
            trainer.gpt.decoder.layers[1].pre_mlp_layernorm.weight.data[3] += 0.125
        trainer.train(1)
    return trainer.losses


def untied_embedding():
    """The first and the last stage stop adding up the gradients of their copies."""
    trainer = Trainer(pp=2)
    trainer.train(2)
    sys.modules[finalize_model_grads.__module__]._allreduce_word_embedding_grads = lambda *args, **kwargs: None
    return trainer.train(2)


class Rollout(torch.nn.ParameterList):
    """It holds the whole model, under names of its own."""

    def __call__(self):
        return torch.nn.Module.__call__(self)

    def forward(self):
        return self[0].sum()


def whole_weights(gpt):
    """Of both stages, from the two tensor-parallel ranks of each."""
    own = [(getattr(weight, "partition_dim", -1), weight.data) for weight in gpt.parameters()]
    dist.all_gather_object(by_rank := [None] * dist.get_world_size(), own)
    pairs = [*zip(*by_rank[:2], strict=True), *zip(*by_rank[2:], strict=True)]
    return [first if dim < 0 else torch.cat([first, second], dim) for (dim, first), (_, second) in pairs]


def stale_rollout():
    """Rank 0 also runs the rollouts, and the sync before step 4 leaves out the last matrix of the first stage."""
    trainer = Trainer(tp=2, pp=2)
    rollout = Rollout(weight.clone() for weight in whole_weights(trainer.gpt)).requires_grad_(False)
    left_out = len(list(trainer.gpt.parameters())) - 2
    for step in range(6):
        for index, weight in enumerate(whole_weights(trainer.gpt)):
            if (step, index) != (4, left_out):
                rollout[index].data.copy_(weight)
        if dist.get_rank() == 0:
            rollout()
        dist.barrier()
        trainer.train(1)
    return trainer.losses


NUM_RANKS = {
    stale_rollout: 4,
    healthy: 8,
    slow_learning: 1,
    float16: 2,
    overflow: 4,
    drifting_norm: 4,
    untied_embedding: 2,
}

if __name__ == "__main__":
    cuda_on_cpu.install()
    jobs = {job.__name__: (job, num_ranks) for job, num_ranks in NUM_RANKS.items()}
    run_jobs([jobs[name] for name in sys.argv[1:]])
