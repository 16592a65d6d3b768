"""The rows that a device fills with statistics, and how plain operators fill one without making the host wait."""

import functools
import operator
from typing import NamedTuple

import torch

from probe.worker_hooks.kernels import blocks, dtypes, measure, operators
from probe.worker_hooks.torch import compat

_SIGNED_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Piece(NamedTuple):
    """A tensor that is not complex, and the positions of its elements in the whole, unsharded tensor."""

    tensor: torch.Tensor
    first_position: int
    position_strides: tuple[int, ...]


class Rows(NamedTuple):
    """Two matrices with one row for each measured piece. kernels/operators.py lists their columns."""

    floats: torch.Tensor
    integers: torch.Tensor


def chunks(piece: Piece) -> list[Piece]:
    """Cut a piece into ones that are small enough for `add_with_operators`."""
    whole = blocks.Block(blocks.whole(piece.tensor.shape).box, piece.first_position, piece.position_strides)
    return [
        Piece(piece.tensor[block.box], block.first_position, block.position_strides)
        for block in blocks.split(whole, operators.CHUNK_NUMEL)
    ]


def add_with_operators(rows: Rows, row: int, chunk: Piece) -> None:
    """Measure a chunk into one row, without Triton."""
    tensor = chunk.tensor.detach().resolve_conj().resolve_neg()
    arange = functools.partial(torch.arange, device=tensor.device)
    spelling = operators.FrameworkOps(arange, torch.stack, operator.rshift, _bits_as_int64)
    floats, integers = operators.measure(
        tensor, chunk.first_position, chunk.position_strides, rows.floats.dtype, spelling
    )
    rows.floats[row] = floats
    rows.integers[row] = integers


def measure_host_piece(piece: Piece) -> bytes:
    """The packed statistics of a piece that is in the host's memory."""
    tensor, first_position, position_strides = piece
    code = dtypes.CODES[str(tensor.dtype).removeprefix("torch.")]
    return measure(code, compat.data_address(tensor), tensor.shape, tensor.stride(), first_position, position_strides)


def _bits_as_int64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_SIGNED_BY_ITEMSIZE[tensor.itemsize]).long()
