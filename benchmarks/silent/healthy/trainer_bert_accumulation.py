"""Hugging Face Trainer: a BERT classifier with gradient accumulation, warmup and an evaluation in every epoch.

Returns the held-out accuracy, of which chance is 1/3.
"""

import random
import tempfile

import huggingface_hub.constants
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None


def make_examples(count):
    examples = []
    for _ in range(count):
        label = random.randrange(3)
        topic = range(2 + 10 * label, 12 + 10 * label)
        words = [random.choice(topic if random.random() < 0.4 else range(2, 64)) for _ in range(random.randint(6, 20))]
        examples.append({"input_ids": [1, *words], "label": label})
    return examples


def collate(examples):
    ids = pad_sequence([torch.tensor(e["input_ids"]) for e in examples], batch_first=True)
    labels = torch.tensor([e["label"] for e in examples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def compute_metrics(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


def train(faulty=False):
    set_seed(42)
    config = BertConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64, num_labels=3
    )
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=4,
            per_device_train_batch_size=8,
            per_device_eval_batch_size=32,
            gradient_accumulation_steps=2,
            learning_rate=3e-3,
            weight_decay=0.01,
            warmup_steps=8,
            eval_strategy="epoch",
            save_strategy="no",
            logging_steps=20,
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Trainer(
            BertForSequenceClassification(config),
            args,
            data_collator=collate,
            train_dataset=make_examples(325),
            eval_dataset=make_examples(96),
            compute_metrics=compute_metrics,
        )
        trainer.train()
        return float(trainer.evaluate()["eval_accuracy"])
