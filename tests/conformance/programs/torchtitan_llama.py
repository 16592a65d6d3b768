"""torchtitan's trainer on a small Llama 3, with its own plan: FSDP2, tensor and sequence parallelism, selective
checkpointing, bfloat16, compiled blocks and a loss in chunks."""

import torchtitan_on_cpu  # noqa: F401

# isort: split
import argparse
import json
import os
import random
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist
from losses import print_losses
from module_faults import Fault
from tiny_llama import WORDS, make_tokenizer
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.models import llama3
from torchtitan.models.common import ComplexRoPE
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel

DIM = 32
HEADS = 4


def shrink(model):
    rope = ComplexRoPE.Config(dim=DIM // HEADS, max_seq_len=64)
    layers = llama3._build_llama3_layers(
        n_layers=2, dim=DIM, n_heads=HEADS, hidden_dim=64, rope=rope, attn_backend="flex"
    )
    for layer in layers:
        # FlexAttention has no backward pass on the CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return replace(
        model,
        dim=DIM,
        vocab_size=len(WORDS),
        layers=layers,
        tok_embeddings=replace(model.tok_embeddings, num_embeddings=len(WORDS), embedding_dim=DIM),
        norm=replace(model.norm, normalized_shape=DIM),
        lm_head=replace(model.lm_head, in_features=DIM, out_features=len(WORDS)),
    )


def write_assets(folder):
    """A tokenizer, and texts that run through the vocabulary."""
    tokenizer = make_tokenizer()
    tokenizer.bos_token = "<pad>"
    tokenizer.save_pretrained(folder / "tokenizer")
    random.seed(0)
    texts = [" ".join(WORDS[random.randint(3, 25) :][: random.randint(3, 12)]) for _ in range(1000)]
    (folder / "texts").mkdir()
    (folder / "texts" / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def configure(options, assets):
    config = llama3_debugmodel()
    config.model_spec.model = shrink(config.model_spec.model)
    config.hf_assets_path = str(assets / "tokenizer")
    config.dataloader.dataset_path = str(assets / "texts")
    config.loss = replace(config.loss, num_chunks=2, loss_fn=CrossEntropyLoss.Config(global_vocab_size=len(WORDS)))
    config.training = replace(config.training, local_batch_size=4, seq_len=16, steps=options.steps)
    config.training.disable_cuda_graphs = True
    config.parallelism.tensor_parallel_degree = options.tensor_parallel
    # Its default needs a newer torch.
    config.parallelism.spmd_backend = "partial_dtensor"
    config.compile.enable = True
    config.compile.backend = options.backend
    config.debug.seed = 0
    if options.tensor_parallel > 1:
        # torch 2.13 can't compile a checkpoint around DTensors.
        config.activation_checkpoint = None
    return config


def plant(fault, config):
    """Into the model as it is built, so that the fault is compiled with it."""
    parallelize = config.model_spec.parallelize_fn

    def plant_and_parallelize(model, **plan):
        fault.plant(model)
        return parallelize(model, **plan)

    config.model_spec.parallelize_fn = plant_and_parallelize


def train(config, fault):
    trainer = config.build()
    train_step = trainer.train_step
    log = trainer.metrics_processor.log
    losses = []

    def step_with_fault(batches):
        fault.begin_step(trainer.step - 1)
        train_step(batches)

    def log_and_keep(step, loss, *metrics, **more):
        losses.append(loss)
        log(step, loss, *metrics, **more)

    if fault:
        trainer.train_step = step_with_fault
    trainer.metrics_processor.log = log_and_keep
    trainer.train()
    trainer.close()
    return losses


parser = argparse.ArgumentParser()
parser.add_argument("--tensor-parallel", type=int, default=1)
parser.add_argument("--backend", default="aot_eager", help="inductor takes a minute more")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--fault", type=Fault)
options = parser.parse_args()

assets = Path(f"assets-{os.environ['RANK']}")
write_assets(assets)
config = configure(options, assets)
if options.fault:
    plant(options.fault, config)
print_losses(train(config, options.fault), dist.get_rank())
dist.destroy_process_group()
