"""PEFT: LoRA on a bfloat16 causal language model under the Trainer, merged into the base at the end.

Returns the merged model's held-out loss, which starts above 3.5.
"""

import tempfile

import huggingface_hub.constants
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config, Trainer, TrainingArguments, set_seed

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None


def make_blocks(count):
    blocks = (torch.randint(32, (count, 1)) + torch.randint(1, 3, (count, 16)).cumsum(1)) % 32
    return [{"input_ids": block, "labels": block} for block in blocks]


def train(faulty=False):
    set_seed(0)
    config = Qwen2Config(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear")
    model = get_peft_model(base, lora)
    held_out = make_blocks(32)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=3,
            per_device_train_batch_size=8,
            learning_rate=5e-3,
            lr_scheduler_type="cosine",
            warmup_steps=5,
            gradient_checkpointing=True,
            eval_strategy="epoch",
            save_strategy="epoch",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        Trainer(model, args, train_dataset=make_blocks(176), eval_dataset=held_out).train()
    merged = model.merge_and_unload().eval()
    ids = torch.stack([block["input_ids"] for block in held_out])
    with torch.no_grad():
        return merged(input_ids=ids, labels=ids).loss.item()
