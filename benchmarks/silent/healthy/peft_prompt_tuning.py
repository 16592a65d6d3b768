"""PEFT: P-tuning of a frozen RoBERTa, with a new classification head, in a hand-written loop.

Returns the held-out accuracy, of which chance is 1/2.
"""

import huggingface_hub.constants
import torch
from peft import PromptEncoderConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import RobertaConfig, RobertaForSequenceClassification, get_linear_schedule_with_warmup, set_seed

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None
EPOCHS = 6


def make_examples(count):
    examples = []
    for label in torch.randint(2, (count,)).tolist():
        cues = torch.randint(3, 6, (12,)) + 3 * label
        ids = torch.where(torch.rand(12) < 0.6, cues, torch.randint(3, 40, (12,)))
        mask = torch.arange(12) < torch.randint(7, 13, ())
        examples.append({"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long(), "labels": label})
    return examples


def train(faulty=False):
    set_seed(0)
    config = RobertaConfig(
        vocab_size=40,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        initializer_range=0.15,
    )
    tuning = PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=4, encoder_hidden_size=32)
    model = get_peft_model(RobertaForSequenceClassification(config), tuning)
    train_loader = DataLoader(make_examples(320), batch_size=16, shuffle=True)
    eval_loader = DataLoader(make_examples(96), batch_size=32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = get_linear_schedule_with_warmup(optimizer, 7, EPOCHS * len(train_loader))
    for _ in range(EPOCHS):
        model.train()
        for batch in train_loader:
            model(**batch).loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            hits = [model(**batch).logits.argmax(-1) == batch["labels"] for batch in eval_loader]
    return torch.cat(hits).float().mean().item()
