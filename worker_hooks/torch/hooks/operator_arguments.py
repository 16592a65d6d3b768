"""Splits an operator's arguments into its tensors, and a JSON text of all the rest."""

import json
from typing import Any

import torch

from probe.worker_hooks.capture.pytree import PytreeWalker, SlotTensors
from probe.worker_hooks.torch.hooks.operator_info import OperatorInfo

MAX_TEXTS = 20_000

_SLOTS = [str(index) for index in range(64)]
_Tensor = torch.Tensor


class OperatorArguments:
    """Caches the texts: most calls repeat, and their `repr` finds a text much sooner than a walk makes it."""

    def __init__(self, pytree: PytreeWalker) -> None:
        self._pytree = pytree
        self._texts: dict[tuple[str, str | None, str | None], str] = {}

    def split(
        self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], node: str | None
    ) -> tuple[SlotTensors, str]:
        """In a backward pass, `node` is the class name of the autograd node that runs, and goes into the text."""
        key = None
        if operator.is_flat and len(args) <= len(_SLOTS):
            tensors = []
            without_tensors = []
            for slot, value in zip(_SLOTS, args, strict=False):
                if isinstance(value, _Tensor):
                    tensors.append((slot, value))
                    value = ...
                without_tensors.append(value)
            key = (repr(without_tensors), repr(kwargs) if kwargs else None, node)
            if text := self._texts.get(key):
                return tensors, text

        tensors, text = self._pytree.arguments(args, kwargs)
        if node is not None:
            text = f'{text[:-1]},"node":{json.dumps(node)}}}'
        if key:
            if len(self._texts) >= MAX_TEXTS:
                self._texts.clear()
            self._texts[key] = text
        return tensors, text
