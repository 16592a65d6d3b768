"""One of TRL's trainers with LoRA, under DDP. Gradient checkpointing and bfloat16 are on, as by default."""

import argparse
import random

import trl
from datasets import Dataset
from losses import print_losses
from module_faults import Fault
from peft import LoraConfig
from tiny_llama import LETTERS, NUMBERS, make_model, make_tokenizer
from transformers import TrainerCallback, set_seed


def sentence(words):
    return " " + " ".join(random.choices(words, k=random.randint(2, 8)))


def dataset(count, **columns):
    return Dataset.from_list([{name: sentence(words) for name, words in columns.items()} for _ in range(count)])


def sft(settings, **parts):
    """Two epochs, with completions of uneven length."""
    config = trl.SFTConfig(**settings, gradient_accumulation_steps=2, eval_strategy="epoch")
    columns = {"prompt": LETTERS, "completion": NUMBERS}
    return trl.SFTTrainer(
        args=config, train_dataset=dataset(192, **columns), eval_dataset=dataset(8, **columns), **parts
    )


def dpo(settings, **parts):
    """The reference is the same model with its adapters turned off."""
    config = trl.DPOConfig(**settings, eval_strategy="epoch")
    columns = {"prompt": LETTERS, "chosen": NUMBERS, "rejected": LETTERS}
    return trl.DPOTrainer(
        args=config, train_dataset=dataset(96, **columns), eval_dataset=dataset(8, **columns), **parts
    )


def share_of_numbers(completions, **columns):
    return [sum(word.isdigit() for word in text.split()) / 4 for text in completions]


def grpo(settings, **parts):
    """Each rollout serves two updates, with a KL penalty against the model without its adapters."""
    config = trl.GRPOConfig(**settings, num_generations=4, max_completion_length=4, num_iterations=2, beta=0.04)
    return trl.GRPOTrainer(
        args=config, reward_funcs=share_of_numbers, train_dataset=dataset(32, prompt=LETTERS), **parts
    )


class Planter(TrainerCallback):
    def __init__(self, fault):
        self.fault = fault

    def on_train_begin(self, args, state, control, model, **parts):
        self.fault.plant(model)

    def on_step_begin(self, args, state, control, **parts):
        self.fault.begin_step(state.global_step)


TRAINERS = {"sft": sft, "dpo": dpo, "grpo": grpo}
parser = argparse.ArgumentParser()
parser.add_argument("trainer", choices=TRAINERS)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--fault", type=Fault)
options = parser.parse_args()

set_seed(0)
settings = {
    "output_dir": "output",
    "max_steps": options.steps,
    "per_device_train_batch_size": 4,
    "learning_rate": 5e-3,
    "warmup_steps": 2,
    "logging_steps": 1,
    "save_steps": 10,
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "ddp_backend": "gloo",
}
trainer = TRAINERS[options.trainer](
    settings,
    model=make_model(),
    processing_class=make_tokenizer(),
    peft_config=LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM"),
    callbacks=[Planter(options.fault)] if options.fault else [],
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print_losses(losses, trainer.args.process_index)
