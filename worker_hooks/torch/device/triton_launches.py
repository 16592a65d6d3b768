"""Launches the GPU kernel. What depends only on a tensor's geometry is worked out once."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import triton_kernel
from probe.worker_hooks.torch.device.device_rows import Piece
from probe.worker_hooks.torch.device.tiling import Tiling, lay_out

MAX_PLANS = 20_000
# Enough to fill every multiprocessor once. More would only queue up at the row's atomics.
PROGRAMS_PER_MULTIPROCESSOR = 7
# Bounds the length of a sum in float32.
MAX_SLOTS_PER_THREAD = 64


class Plan(NamedTuple):
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    # What a compiled kernel is known by.
    variant: str
    can_share_launch: bool
    numel: int
    # The first position, and the strides of the positions.
    positions: tuple[int, tuple[int, ...]]


# The addresses of a row's floats and of its integers.
Target = tuple[int, int]


class TritonLaunches:
    def __init__(self) -> None:
        self._plans: dict[Any, Plan | None] = {}
        self._compiled: dict[Any, Any] = {}

    def plan(self, piece: Piece) -> Plan | None:
        """None if the kernel can't take the piece."""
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
            slots = lay_out(tensor.shape, tensor.stride(), tensor.itemsize, *piece[1:])
            is_known = slots is not None and tensor.dtype in triton_kernel.TYPES
            plan = self._plans[key] = _plan(slots, piece, is_aligned) if slots and is_known else None
            return plan

    def add_one(self, plan: Plan, address: int, target: Target, stream: Any) -> None:
        self._launch(triton_kernel.add_one, plan.variant, plan.grid, (address, *target, *plan.arguments), stream)

    def add_many(self, tensors: list[tuple[torch.Tensor, Plan, Target]], stream: Any) -> None:
        """One launch per dtype, for tensors whose plans allow it."""
        lines = defaultdict(list)
        for tensor, plan, target in tensors:
            lines[tensor.dtype].append((0, compat.data_address(tensor), *target, plan.positions[0], plan.numel))
        device = tensors[0][0].device
        for dtype, of_dtype in lines.items():
            table = np.array(of_dtype, np.int64)
            num_slots = (table[:, -1] + 15) // 16
            slots_per_program = _slots_per_program(int(num_slots.sum()), device)
            num_programs = -(-num_slots // slots_per_program)
            table[:, 0] = num_programs.cumsum() - num_programs
            host = torch.from_numpy(table)
            on_device = host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)
            constants = (*triton_kernel.TYPES[dtype], triton_kernel.THREADS)
            arguments = (on_device.data_ptr(), len(table), slots_per_program, *constants)
            self._launch(triton_kernel.add_many, (device, dtype), (int(num_programs.sum()), 1, 1), arguments, stream)

    def _launch(
        self, kernel: Any, variant: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], stream: Any
    ) -> None:
        """Going through Triton's dispatcher takes several times as long as the launch."""
        compiled = self._compiled.get(variant)
        if compiled is not None:
            # As torch's own compiler launches: with no metadata for Triton's profiler, and none of its hooks.
            compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
        else:
            self._compiled[variant] = kernel[grid](*arguments, num_warps=triton_kernel.NUM_WARPS)


def _plan(slots: Tiling, piece: Piece, is_aligned: bool) -> Plan:
    tensor = piece.tensor
    slots_per_program = _slots_per_program(slots.num_slots, tensor.device)
    sizes, strides, position_strides = zip(*slots.box, strict=True)
    is_packed = slots.is_packed and is_aligned
    arguments = (
        *(slots_per_program, slots.num_slots, slots.num_whole, slots.first_position, slots.row_length, slots.row_dim),
        *(*sizes[:3], *strides, *position_strides),
        *(*triton_kernel.TYPES[tensor.dtype], slots.is_dense, is_packed, triton_kernel.THREADS),
    )
    variant = f"{tensor.device} {tensor.dtype} {slots.is_dense} {is_packed}"
    grid = (math.ceil(slots.num_slots / slots_per_program), 1, 1)
    return Plan(grid, arguments, variant, slots.is_dense and is_packed, tensor.numel(), piece[1:])


def _slots_per_program(num_slots: int, device: torch.device) -> int:
    num_multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    num_threads = num_multiprocessors * PROGRAMS_PER_MULTIPROCESSOR * triton_kernel.THREADS
    num_waves = math.ceil(num_slots / (num_threads * MAX_SLOTS_PER_THREAD))
    return math.ceil(num_slots / (num_threads * num_waves)) * triton_kernel.THREADS
