"""TRL's SFTTrainer on prompts and completions of uneven length, with the loss on the completions only.

Returns the held-out loss, which starts at 3.1.
"""

import random
import tempfile

import huggingface_hub.constants
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None
WORDS = ["<pad>", "<eos>", "<unk>", "count", "from", "to", *map(str, range(16))]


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


def make_dataset(count):
    rows = []
    for _ in range(count):
        first, last = sorted(random.sample(range(16), 2))
        answer = " ".join(map(str, range(first, last + 1)))
        rows.append({"prompt": f"count from {first} to {last}", "completion": f" {answer}"})
    return Dataset.from_list(rows)


def train(faulty=False):
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(
            folder,
            num_train_epochs=3,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=5e-3,
            warmup_steps=5,
            max_length=32,
            eval_strategy="epoch",
            save_strategy="no",
            bf16=False,
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = SFTTrainer(
            make_model(),
            args=args,
            train_dataset=make_dataset(176),
            eval_dataset=make_dataset(32),
            processing_class=make_tokenizer(),
        )
        trainer.train()
        return trainer.evaluate()["eval_loss"]
