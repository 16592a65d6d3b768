"""GRPO on verl's worker group: two colocated actor and reference workers with its FSDP engine, and a rollout server.

verl's own trainer needs vLLM or SGLang to start, so the loop is here. It calls that trainer's methods for each phase.
"""

import verl_on_cpu  # noqa: F401

# isort: split
import argparse
import os
import socket
from pathlib import Path

import numpy as np
import ray
import rollout_server
import torch
import verl
from hydra import compose, initialize_config_dir
from losses import print_losses
from tiny_llama import LETTERS, NUMBERS, WORDS, make_model, make_tokenizer
from verl.single_controller.ray import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    create_colocated_worker_cls,
)
from verl.trainer.ppo.ray_trainer import RayPPOTrainer, compute_advantage
from verl_workers import PlantingWorker

PROMPTS = 4
GROUP = 4


def configure(path, strategy):
    settings = {
        "model.path": path,
        "model.use_remove_padding": False,
        "actor.strategy": strategy,
        "actor.ppo_mini_batch_size": PROMPTS // 2,
        "actor.ppo_micro_batch_size_per_gpu": 2,
        "actor.use_kl_loss": True,
        "actor.use_torch_compile": False,
        "actor.fsdp_config.use_torch_compile": False,
        "actor.optim.lr": 2e-3,
        "ref.strategy": strategy,
        "ref.fsdp_config.use_torch_compile": False,
        "ref.log_prob_micro_batch_size_per_gpu": 8,
        "rollout.name": "transformers",
        "rollout.n": GROUP,
        "rollout.tensor_model_parallel_size": 1,
        "rollout.log_prob_micro_batch_size_per_gpu": 8,
    }
    overrides = [f"actor_rollout_ref.{name}={value}" for name, value in settings.items()]
    overrides.append("+actor_rollout_ref.model.override_config.attn_implementation=sdpa")
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        return compose("ppo_trainer", overrides)


def start_workers(config):
    # verl itself would look for a free port on every interface.
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    worker = RayClassWithInitArgs(ray.remote(PlantingWorker), config=config.actor_rollout_ref, role="actor_rollout_ref")
    group = RayWorkerGroup(
        RayResourcePool([2], use_gpu=False, max_colocate_count=1),
        create_colocated_worker_cls({"actor_rollout_ref": worker}),
        use_gpu=False,
        device_name="cpu",
        master_addr="127.0.0.1",
        master_port=str(port),
        worker_env={"VERL_USE_EXTERNAL_MODULES": "verl_on_cpu"},
    )
    workers = group.spawn(["actor_rollout_ref"])["actor_rollout_ref"]
    workers.init_model()
    return workers


def make_trainer(config, workers):
    trainer = RayPPOTrainer.__new__(RayPPOTrainer)
    trainer.config = config
    trainer.actor_rollout_wg = trainer.ref_policy_wg = workers
    trainer.ref_in_actor = False
    return trainer


def roll_out(server):
    """The reward is the share of numbers in a response."""
    prompts = torch.randint(3, 3 + len(LETTERS), (PROMPTS, 3)).repeat_interleave(GROUP, 0)
    responses, log_probs = ray.get(server.generate.remote(prompts, 4))
    is_end = responses == WORDS.index("<eos>")
    response_mask = (is_end.cumsum(1) - is_end.long() == 0).long()
    attention_mask = torch.cat([torch.ones_like(prompts), response_mask], 1)
    tensors = {
        "prompts": prompts,
        "responses": responses,
        "input_ids": torch.cat([prompts, responses], 1),
        "attention_mask": attention_mask,
        "position_ids": attention_mask.cumsum(1) - 1,
        "response_mask": response_mask,
        "rollout_log_probs": log_probs,
        "token_level_rewards": (responses >= WORDS.index(NUMBERS[0])) * response_mask / 4,
    }
    groups = np.arange(PROMPTS).repeat(GROUP).astype(object)
    facts = {"temperature": 1.0, "global_token_num": attention_mask.sum(1).tolist()}
    return verl.DataProto.from_dict(tensors, {"uid": groups}, meta_info=facts)


parser = argparse.ArgumentParser()
parser.add_argument("--strategy", default="fsdp", choices=("fsdp", "fsdp2"))
parser.add_argument("--iterations", type=int, default=12, help="each has two updates")
parser.add_argument("--fault")
parser.add_argument("--leave-out", nargs=2, metavar=("ITERATION", "PARAMETER"), default=(-1, None))
options = parser.parse_args()

torch.manual_seed(0)
path = os.path.abspath("model")
make_model().save_pretrained(path)
make_tokenizer().save_pretrained(path)
server = rollout_server.RolloutServer.options(name=rollout_server.NAME).remote(path)
config = configure(path, options.strategy)
workers = start_workers(config)
trainer = make_trainer(config, workers)
if options.fault:
    workers.plant(options.fault)

losses = []
for iteration in range(options.iterations):
    if iteration == int(options.leave_out[0]):
        ray.get(server.leave_out.remote(options.leave_out[1]))
    ray.get(workers.update_weights(global_steps=iteration))
    batch = roll_out(server)
    batch = batch.union(trainer._compute_old_log_prob(batch)[0])
    batch = batch.union(trainer._compute_ref_log_prob(batch))
    batch = compute_advantage(batch, "grpo")
    losses += trainer._update_actor(batch).meta_info["metrics"]["actor/loss"]
print_losses(losses)
