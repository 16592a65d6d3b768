"""Hugging Face Trainer: GPT-2 is stopped in the middle of an epoch, and a new Trainer resumes from the checkpoint.

Returns the held-out loss, which starts near 3.8.
"""

import tempfile

import huggingface_hub.constants
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None


class TimeLimit(TrainerCallback):
    """Stands in for the end of a cluster allocation."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 50:
            control.should_save = True
            control.should_training_stop = True


def make_blocks(count):
    steps = torch.randint(1, 4, (count, 24))
    blocks = (torch.randint(50, (count, 1)) + steps.cumsum(1)) % 50
    return [{"input_ids": block, "labels": block} for block in blocks]


def make_trainer(folder, callbacks=None):
    set_seed(42)
    config = GPT2Config(vocab_size=50, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    args = TrainingArguments(
        folder,
        num_train_epochs=4,
        per_device_train_batch_size=8,
        learning_rate=5e-3,
        lr_scheduler_type="cosine",
        warmup_steps=10,
        eval_strategy="steps",
        eval_steps=20,
        save_steps=20,
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = GPT2LMHeadModel(config)
    return Trainer(model, args, train_dataset=make_blocks(240), eval_dataset=make_blocks(32), callbacks=callbacks)


def train(faulty=False):
    with tempfile.TemporaryDirectory() as folder:
        make_trainer(folder, [TimeLimit()]).train()
        trainer = make_trainer(folder)
        trainer.train(resume_from_checkpoint=True)
        return trainer.evaluate()["eval_loss"]
