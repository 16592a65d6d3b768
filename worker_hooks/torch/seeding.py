"""`seed_all` for torch. The user asks for this change to the training."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch


def seed(value: int, *, is_deterministic: bool, without_dropout: bool) -> None:
    """Seed torch's generators, and turn off cuDNN's search for the fastest algorithm."""
    torch.manual_seed(value)
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(is_deterministic)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    if without_dropout:
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
            original = getattr(torch.nn.functional, name)
            setattr(torch.nn.functional, name, _turned_off(original))


def _turned_off(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return original(input, 0.0, training, inplace)

    return dropout
