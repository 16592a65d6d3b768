"""Hugging Face Seq2SeqTrainer: T5 with gradient checkpointing and Adafactor, keeping the best epoch's weights.

Returns the held-out loss, which starts above 3.
"""

import tempfile

import huggingface_hub.constants
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration, set_seed

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None


def make_pairs(count):
    end = torch.tensor([1])
    sources = [torch.randint(2, 20, (length,)) for length in torch.randint(3, 8, (count,)).tolist()]
    return [{"input_ids": torch.cat([s, end]), "labels": torch.cat([s.sort().values, end])} for s in sources]


def collate(pairs):
    ids = pad_sequence([p["input_ids"] for p in pairs], batch_first=True)
    labels = pad_sequence([p["labels"] for p in pairs], batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def train(faulty=False):
    set_seed(7)
    config = T5Config(vocab_size=20, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        args = Seq2SeqTrainingArguments(
            folder,
            num_train_epochs=4,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=32,
            gradient_checkpointing=True,
            optim="adafactor",
            learning_rate=1e-2,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Seq2SeqTrainer(
            T5ForConditionalGeneration(config),
            args,
            data_collator=collate,
            train_dataset=make_pairs(288),
            eval_dataset=make_pairs(64),
        )
        trainer.train()
        return trainer.evaluate()["eval_loss"]
