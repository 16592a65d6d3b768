"""Fine-tunes distilgpt2 with Hugging Face's Trainer. It knows nothing of probe:

    probe run -n 2 examples/frameworks/hf_trainer.py --fault

With --fault, one layer's activation function breaks on rank 1 once two steps are done.
"""

import argparse
import pydoc_data.topics
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

NAME = "distilbert/distilgpt2"


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        if (args.process_index, state.global_step) == (1, 2):
            model.transformer.h[3].mlp.act.register_forward_hook(lambda _, inputs, output: output.sqrt())


parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(NAME)(pydoc_data.topics.topics["assignment"][:3000])["input_ids"]
rows = [{"input_ids": tokens[at : at + 16], "labels": tokens[at : at + 16]} for at in range(0, 400, 16)]
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        warmup_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=True,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        ddp_backend=None if torch.cuda.is_available() else "gloo",
        ddp_find_unused_parameters=False,
    )
    model = AutoModelForCausalLM.from_pretrained(NAME)
    callbacks = [Fault()] if options.fault else []
    trainer = Trainer(model, settings, train_dataset=rows[4:], eval_dataset=rows[:4], callbacks=callbacks)
    trainer.train()
print(f"steps done: {trainer.state.global_step}")
