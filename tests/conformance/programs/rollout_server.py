"""Stands where vLLM would: a process that samples from a bfloat16 copy of the policy, and loads weights in place."""

import ray
import torch
from transformers import AutoModelForCausalLM

NAME = "rollout server"


@ray.remote
class RolloutServer:
    def __init__(self, path):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        self.left_out = None
        torch.manual_seed(0)

    def leave_out(self, name):
        """A fault: from now on, syncs miss this parameter."""
        self.left_out = name

    def load_weights(self, weights):
        for name, weight in weights:
            if name != self.left_out:
                self.model.get_parameter(name).data.copy_(weight)

    def generate(self, prompts, length):
        """Returns the responses, and the log-probability of each of their tokens."""
        output = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            max_new_tokens=length,
            return_dict_in_generate=True,
            output_scores=True,
        )
        log_probs = self.model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
        return output.sequences[:, prompts.shape[1] :], log_probs
