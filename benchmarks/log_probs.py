"""How far a model's log-probabilities move by rounding alone, and by real faults: `python benchmarks/log_probs.py`.

The rollout samples with a cache of keys and values. The trainer scores the same tokens in one pass.
"""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from probe.worker_hooks.torch.weights import log_probs

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "The quickest way to find a fault in a long computation is"
NUM_SAMPLES, NUM_TOKENS = 8, 48


def roll_out(model, prompt):
    """The tokens, and the log-probabilities of those that were sampled."""
    tokens, new, cache, sampled = prompt, prompt, None, []
    for _ in range(NUM_TOKENS):
        output = model(new, past_key_values=cache, use_cache=True)
        scores = output.logits[:, -1].float().log_softmax(-1)
        new, cache = scores.exp().multinomial(1), output.past_key_values
        sampled.append(scores.gather(1, new))
        tokens = torch.cat([tokens, new], 1)
    return tokens, torch.cat(sampled, 1)


def score(model, tokens, temperature=1.0):
    logits = model(tokens[:, :-1]).logits[:, -NUM_TOKENS:].float() / temperature
    return logits.log_softmax(-1).gather(2, tokens[:, -NUM_TOKENS:, None])[..., 0]


@torch.inference_mode()
def main():
    for name in MODELS:
        torch.manual_seed(0)
        prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids.repeat(NUM_SAMPLES, 1)
        wide = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        narrow = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        damaged = copy.deepcopy(wide)
        [weight for weight in damaged.parameters() if weight.dim() == 2][-1].zero_()
        wide_tokens, of_wide = roll_out(wide, prompt)
        tokens, of_narrow = roll_out(narrow, prompt)
        pairs = {
            "both float32": (score(wide, wide_tokens), of_wide),
            "both bfloat16": (score(narrow, tokens), of_narrow),
            "rollout in bfloat16": (score(wide, tokens), of_narrow),
            "temperature 0.9 on one side": (score(wide, wide_tokens, 0.9), of_wide),
            "temperature 0.7 on one side": (score(wide, wide_tokens, 0.7), of_wide),
            "last matrix zeroed": (score(damaged, wide_tokens), of_wide),
        }
        for label, (trainer, rollout) in pairs.items():
            entry = log_probs.entry(log_probs.summary(trainer, rollout, None).tolist(), 0, None)
            print(f"{name:40} {label:30} mean gap {entry.mean_gap:.2g}, KL {entry.kl:.2g}")


if __name__ == "__main__":
    main()
