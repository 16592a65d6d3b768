"""Launches the GPU kernel. What depends only on a tensor's geometry is worked out once."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import triton_kernel
from probe.worker_hooks.torch.device.device_rows import Piece
from probe.worker_hooks.torch.device.tiling import LaunchPlan, Tiling, tile

MAX_PLANS = 20_000
# Enough to fill every multiprocessor once. More would only queue up at the row's atomics.
PROGRAMS_PER_MULTIPROCESSOR = 7
# Bounds the length of a sum in float32.
MAX_TILES_PER_THREAD = 64


# The addresses of a row's floats and of its integers.
Target = tuple[int, int]


class TritonLaunches:
    """Caches launch plans and compiled kernels. Importing this module imports Triton."""

    def __init__(self) -> None:
        self._plans: dict[Any, LaunchPlan | None] = {}
        self._compiled: dict[Any, Any] = {}

    def plan(self, piece: Piece) -> LaunchPlan | None:
        """How to launch the kernel for a piece, or None if the kernel can't take it."""
        tensor = piece.tensor
        if tensor.is_neg():
            return None
        is_aligned = compat.data_address(tensor) % 16 == 0
        key = (tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device(), is_aligned, piece[1:])
        try:
            return self._plans[key]
        except KeyError:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _make_plan(piece, is_aligned)
            return plan

    def add_one(self, plan: LaunchPlan, address: int, target: Target, stream: Any) -> None:
        """Measure the tensor at `address` into the row at `target`."""
        self._launch(triton_kernel.add_one, plan.variant, plan.grid, (address, *target, *plan.arguments), stream)

    def add_many(self, tensors: list[tuple[torch.Tensor, LaunchPlan, Target]], stream: Any) -> None:
        """One launch per dtype, for tensors whose plans allow it."""
        entries_by_dtype = defaultdict(list)
        for tensor, plan, target in tensors:
            # The columns are those of `triton_kernel.add_many`. The first is filled in below.
            entry = (0, compat.data_address(tensor), *target, plan.first_position, plan.numel)
            entries_by_dtype[tensor.dtype].append(entry)
        device = tensors[0][0].device
        for dtype, entries in entries_by_dtype.items():
            table = np.array(entries, np.int64)
            num_tiles = (table[:, -1] + 15) // 16
            tiles_per_program = _tiles_per_program(int(num_tiles.sum()), device)
            num_programs = -(-num_tiles // tiles_per_program)  # rounded up
            table[:, 0] = num_programs.cumsum() - num_programs

            host_table = torch.from_numpy(table)
            device_table = host_table
            if device.type != "cpu":
                device_table = host_table.pin_memory().to(device, non_blocking=True)
            constants = (*triton_kernel.TYPES[dtype], triton_kernel.THREADS)
            arguments = (device_table.data_ptr(), len(table), tiles_per_program, *constants)
            grid = (int(num_programs.sum()), 1, 1)
            self._launch(triton_kernel.add_many, (device, dtype), grid, arguments, stream)

    def _launch(
        self, kernel: Any, variant: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], stream: Any
    ) -> None:
        """Only a variant's first launch uses Triton's dispatcher, which takes several times as long as the launch."""
        compiled = self._compiled.get(variant)
        if compiled is not None:
            # As torch's own compiler launches: with no metadata for Triton's profiler, and none of its hooks.
            compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
        else:
            self._compiled[variant] = kernel[grid](*arguments, num_warps=triton_kernel.NUM_WARPS)


def _make_plan(piece: Piece, is_aligned: bool) -> LaunchPlan | None:
    tensor = piece.tensor
    tiling = tile(tensor.shape, tensor.stride(), tensor.itemsize, piece.first_position, piece.position_strides)
    if tiling is None or tensor.dtype not in triton_kernel.TYPES:
        return None
    tiles_per_program = _tiles_per_program(tiling.num_tiles, tensor.device)
    is_packed = tiling.is_packed and is_aligned
    constants = (*triton_kernel.TYPES[tensor.dtype], tiling.is_dense, is_packed, triton_kernel.THREADS)
    return LaunchPlan(
        grid=(math.ceil(tiling.num_tiles / tiles_per_program), 1, 1),
        arguments=(tiles_per_program, *_geometry_arguments(tiling), *constants),
        variant=f"{tensor.device} {tensor.dtype} {tiling.is_dense} {is_packed}",
        can_share_launch=tiling.is_dense and is_packed,
        numel=tensor.numel(),
        first_position=piece.first_position,
        position_strides=piece.position_strides,
    )


def _geometry_arguments(tiling: Tiling) -> tuple[int, ...]:
    """A tiling, in the order of the parameters of `triton_kernel.add_one`."""
    sizes, strides, position_strides = zip(*tiling.box, strict=True)
    return (
        tiling.num_tiles,
        tiling.num_full,
        tiling.first_position,
        tiling.row_length,
        tiling.row_dim,
        *sizes[:3],
        *strides,
        *position_strides,
    )


def _tiles_per_program(num_tiles: int, device: torch.device) -> int:
    num_multiprocessors = 1  # Triton's interpreter runs on the CPU
    if device.type == "cuda":
        num_multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    num_threads = num_multiprocessors * PROGRAMS_PER_MULTIPROCESSOR * triton_kernel.THREADS
    num_waves = math.ceil(num_tiles / (num_threads * MAX_TILES_PER_THREAD))
    return math.ceil(num_tiles / (num_threads * num_waves)) * triton_kernel.THREADS
