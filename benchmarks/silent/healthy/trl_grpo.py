"""TRL's GRPOTrainer, which samples groups of completions and rewards the share of digits in each.

Returns the last logged reward, which starts near 0.3.
"""

import random
import tempfile

import huggingface_hub.constants
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

# The environment is read only at the first import, which another case may have made.
huggingface_hub.constants.HF_HUB_OFFLINE = True
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

NUM_RANKS = 1
EXPECT = None
LETTERS = list("abcdefghijklmn")
WORDS = ["<pad>", "<eos>", "<unk>", *LETTERS, *map(str, range(10))]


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


def digit_reward(completions, **kwargs):
    return [sum(word.isdigit() for word in text.split()) / 6 for text in completions]


def train(faulty=False):
    set_seed(0)
    prompts = [" ".join(random.choices(LETTERS, k=random.randint(2, 5))) for _ in range(80)]
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            num_train_epochs=3,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            num_generations=4,
            max_completion_length=6,
            learning_rate=2e-3,
            logging_steps=10,
            save_strategy="no",
            bf16=False,
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = GRPOTrainer(
            make_model(),
            reward_funcs=digit_reward,
            args=args,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=make_tokenizer(),
        )
        trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry][-1]
