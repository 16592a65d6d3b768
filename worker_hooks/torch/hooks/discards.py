"""Reads gradients that `zero_grad` is about to clear although no update has used them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.optimizers import Optimizers
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.step_replay.replayer import Replayer


def watch_discards(
    recorder: Recorder, parameters: TorchParameters, optimizers: Optimizers, replayer: Replayer, patches: Patches
) -> None:
    """Wrap `zero_grad` of optimizers and of modules."""
    clock = recorder.clock

    @compat.hidden_from_modes
    def before_clearing(owner: object) -> None:
        recorder.loop.tell("before_zero_grad", owner)
        if not replayer.has_unseen_gradients or not replayer.is_due or recorder.context.is_isolated:
            return
        # Without an optimizer, the weights have been updated by hand.
        has_optimizer = clock.has_optimizer or isinstance(owner, torch.optim.Optimizer)
        if not clock.has_gradients or not has_optimizer or optimizers.is_updating or clock.moves_gradients:
            return
        try:
            # After another forward pass, the records would fall into the next step.
            if not clock.may_have_ended:
                parameters.record_discarded()
            replayer.before_discard()
        except Exception as error:
            recorder.diagnostics.fail("discarded gradients", error, ("gradients",))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        @compat.transparent
        def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                before_clearing(self)
            return original(self, *args, **kwargs)

        return zero_grad

    for owner in (torch.optim.Optimizer, torch.nn.Module):
        patches.replace(owner, "zero_grad", wrap(owner.zero_grad))
