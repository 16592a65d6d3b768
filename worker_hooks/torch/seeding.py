"""`seed_all` for torch. The user asks for this change to the training."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch


def seed(value: int, *, is_deterministic: bool, without_dropout: bool) -> None:
    torch.manual_seed(value)
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(is_deterministic)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d") if without_dropout else ():
        setattr(torch.nn.functional, name, _turned_off(getattr(torch.nn.functional, name)))


def _turned_off(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return original(input, 0.0, training, inplace)

    return dropout
