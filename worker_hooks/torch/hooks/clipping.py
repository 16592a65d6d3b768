"""Records gradient clipping: its settings, and the total norm that it clips by."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from probe.worker_hooks.calls import CLIP, Call
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat


def watch_clipping(recorder: Recorder, patches: Patches) -> None:
    """Wrap the two halves of `clip_grad_norm_`, and `clip_grad_value_`."""
    functions = {
        "total_norm": compat.TOTAL_NORM,
        "clip_grad_norm_": compat.CLIP_BY_NORM,
        "clip_grad_value_": torch.nn.utils.clip_grad_value_,
    }
    for label, function in functions.items():
        patches.replace_wrapped(function, functools.partial(_wrap, recorder, label))


def _wrap(recorder: Recorder, label: str, original: Callable[..., Any]) -> Callable[..., Any]:
    context = recorder.context

    @functools.wraps(original)
    @compat.transparent
    def clip(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not recorder.policy.is_active or context.is_isolated:
            return original(*args, **kwargs)
        outer_call = context.call
        outer_phase = context.phase
        context.call = _begin(recorder, label, args, kwargs) or outer_call
        context.phase = CLIP
        try:
            return original(*args, **kwargs)
        finally:
            context.call = outer_call
            context.phase = outer_phase

    return clip


@compat.hidden_from_modes
def _begin(recorder: Recorder, label: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Journal the call without its first argument, the parameters. The only tensor left is the total norm."""
    try:
        settings = {key: value for key, value in kwargs.items() if key not in ("parameters", "tensors")}
        tensors, arguments = recorder.pytree.arguments((None, *args[1:]), settings)
        stack = recorder.stacks.number(sys._getframe(3))  # the caller of `clip`
        site = recorder.policy.sites.get("clip", label)
        call = recorder.writer.begin(site, CLIP, recorder.clock.microbatch, stack, arguments)
        if label != "total_norm":
            limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
            recorder.loop.tell("on_clip", label, limit, stack)
        for _, tensor in tensors:
            _, packed = recorder.writer.record(call, "total_norm", "", tensor).stats
            if recorder.threads.is_stepping:
                recorder.spikes.note("total_norm", call.seq, packed)
        return call
    except Exception as error:
        recorder.diagnostics.fail("gradient clipping", error)
        return None
