"""`seed_all` for MindSpore. The user asks for this change to the training."""

from typing import Any

import mindspore as ms
from mindspore import mint, nn, ops


def seed(value: int, *, is_deterministic: bool, without_dropout: bool) -> None:
    """Seed MindSpore's generators. If asked, also choose deterministic kernels and turn dropout off."""
    ms.set_seed(value)
    ms.manual_seed(value)
    if is_deterministic:
        ms.set_deterministic(True)
    if without_dropout:
        for cell in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, mint.nn.Dropout, mint.nn.Dropout2d):
            cell.construct = _cell_without_dropout
        ops.dropout = mint.nn.functional.dropout = _without_dropout


def _cell_without_dropout(self: Any, x: Any) -> Any:
    return x


def _without_dropout(input: Any, p: float = 0.5, training: bool = True, seed: Any = None, inplace: bool = False) -> Any:
    return input
