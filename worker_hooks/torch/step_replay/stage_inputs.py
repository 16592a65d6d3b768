"""What a pipeline stage of Megatron's is given through `set_input_tensor`, and not as an argument of its call."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from probe.worker_hooks.torch.module_registry import children_of

_ATTRIBUTE = "input_tensor"
# Two wrappers, a multimodal model, its language model, and then the decoder.
_MAX_DEPTH = 4


def stage_inputs(model: nn.Module) -> list[Any]:
    """One for each module that may be given one. It is None on the first stage."""
    return [vars(holder)[_ATTRIBUTE] for holder in _holders(model)]


def set_stage_inputs(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    for holder, given in zip(_holders(model), inputs, strict=True):
        vars(holder)[_ATTRIBUTE] = given


def _holders(module: nn.Module, depth: int = 0) -> Iterator[nn.Module]:
    """Each module on the way to one has the method, or is a wrapper."""
    if hasattr(type(module), "set_input_tensor"):
        if _ATTRIBUTE in vars(module):
            yield module
        children: list[nn.Module | None] = list(children_of(module).values())
    else:
        children = [children_of(module).get("module")]
    if depth < _MAX_DEPTH:
        for child in children:
            if child is not None:
                yield from _holders(child, depth + 1)
