"""TRL's DPOTrainer with a frozen copy of the policy as its reference.

Returns the held-out loss, which starts at 0.69.
"""

import copy
import random
import tempfile

import huggingface_hub.constants
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None
POLITE = ["please", "thanks", "gladly", "sure"]
RUDE = ["no", "never", "ugh", "whatever"]
NEUTRAL = [f"word{i}" for i in range(16)]
WORDS = ["<pad>", "<eos>", "<unk>", *POLITE, *RUDE, *NEUTRAL]


def make_model():
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    return LlamaForCausalLM(config)


def make_tokenizer():
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def sentence(words):
    return " " + " ".join(random.choices(words, k=random.randint(3, 8)))


def make_dataset(count):
    rows = [
        {
            "prompt": sentence(NEUTRAL),
            "chosen": sentence(POLITE * 3 + NEUTRAL),
            "rejected": sentence(RUDE * 3 + NEUTRAL),
        }
        for _ in range(count)
    ]
    return Dataset.from_list(rows)


def train(faulty=False):
    set_seed(0)
    model = make_model()
    with tempfile.TemporaryDirectory() as folder:
        args = DPOConfig(
            folder,
            num_train_epochs=3,
            per_device_train_batch_size=8,
            learning_rate=2e-3,
            beta=0.1,
            eval_strategy="epoch",
            save_strategy="no",
            bf16=False,
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = DPOTrainer(
            model,
            ref_model=copy.deepcopy(model),
            args=args,
            train_dataset=make_dataset(192),
            eval_dataset=make_dataset(32),
            processing_class=make_tokenizer(),
        )
        trainer.train()
        return trainer.evaluate()["eval_loss"]
