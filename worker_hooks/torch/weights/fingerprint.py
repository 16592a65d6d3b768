"""The fingerprint of a tensor: a sum over its values as bfloat16. No split, fusion, transpose or padding changes it."""

import math
from collections.abc import Iterator

import torch

from probe.worker_hooks import kernels
from probe.worker_hooks.kernels import blocks
from probe.worker_hooks.torch import compat

# Its copies take 18 bytes an element.
CHUNK_NUMEL = 1 << 22
_MULTIPLIER = 0x1E3779B1


def on_host(tensor: torch.Tensor) -> int:
    """Of a plain tensor on the CPU."""
    is_native = kernels.IS_NATIVE and tensor.dtype in (torch.float32, torch.bfloat16)
    if is_native and tensor.is_contiguous() and not tensor.is_neg():
        return kernels.fingerprint(compat.data_address(tensor), tensor.numel(), is_float32=tensor.itemsize == 4)
    return int(with_operators(tensor)) % (1 << 64)


def with_operators(tensor: torch.Tensor) -> torch.Tensor:
    """An int64 scalar on the tensor's device. The host does not wait for it."""
    total = None
    for chunk in _chunks(tensor):
        mixed = chunk.to(torch.bfloat16).resolve_neg().view(torch.int16).to(torch.int32).mul_(_MULTIPLIER)
        mixed.bitwise_xor_(mixed >> 15)
        own = mixed.mul_(mixed).sum(dtype=torch.int64)
        total = own if total is None else total.add_(own)
    assert total is not None
    return total


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if math.prod(tensor.shape) <= CHUNK_NUMEL:
        yield tensor
        return
    for block in blocks.split(blocks.whole(tensor.shape), CHUNK_NUMEL):
        yield tensor[block.box]
