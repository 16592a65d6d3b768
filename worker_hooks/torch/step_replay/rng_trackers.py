"""The random states that Megatron and DeepSpeed keep beside torch's, for dropout in tensor-parallel layers."""

import sys
from typing import Any, NamedTuple

import torch

_MODULES = ("megatron.core.tensor_parallel.random", "deepspeed.runtime.activation_checkpointing.checkpointing")


class TrackedState(NamedTuple):
    """One named state of a tracker. A tensor is replaced after each use, and a generator changes in place."""

    tracker: Any
    name: str
    state: torch.Tensor

    def restore(self) -> None:
        present = self.tracker.states_.get(self.name)
        if isinstance(present, torch.Generator):
            present.set_state(self.state)
        else:
            self.tracker.states_[self.name] = self.state


def tracked_states() -> list[TrackedState]:
    found = []
    for module_name in _MODULES:
        tracker = getattr(sys.modules.get(module_name), "_CUDA_RNG_STATE_TRACKER", None)
        for name, state in list(getattr(tracker, "states_", {}).items()):
            if isinstance(state, torch.Generator):
                state = state.get_state()
            found.append(TrackedState(tracker, name, state))
    return found
