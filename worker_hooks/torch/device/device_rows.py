"""The rows that a device fills with statistics, and how plain operators do it without making the host wait."""

import functools
import operator
from typing import NamedTuple

import torch

from probe.worker_hooks.kernels import blocks, operators

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Piece(NamedTuple):
    """A real tensor, and where its elements sit in the whole."""

    tensor: torch.Tensor
    first_position: int
    position_strides: tuple[int, ...]


class Rows(NamedTuple):
    floats: torch.Tensor
    integers: torch.Tensor


def chunks(piece: Piece) -> list[Piece]:
    whole = blocks.Block(blocks.whole(piece.tensor.shape).box, piece.first_position, piece.position_strides)
    return [Piece(piece.tensor[each.box], *each[1:]) for each in blocks.split(whole, operators.CHUNK_NUMEL)]


def add_with_operators(rows: Rows, row: int, chunk: Piece) -> None:
    tensor = chunk.tensor.detach().resolve_conj().resolve_neg()
    arange = functools.partial(torch.arange, device=tensor.device)
    spelling = operators.Spelling(arange, torch.stack, operator.rshift, lambda x: x.view(_SIGNED[x.itemsize]).long())
    rows.floats[row], rows.integers[row] = operators.measure(tensor, *chunk[1:], rows.floats.dtype, spelling)
