"""The one-pass kernel for GPUs. Programs add their parts into one row of a page, which the host reads much later."""

# mypy: ignore-errors

import triton
import triton.language as tl

GROUPS = 64
GROUPS_PER_PROGRAM = 32 * GROUPS
ELEMENTS_PER_PROGRAM = 16 * GROUPS_PER_PROGRAM

# By dtype: the unsigned type of its bits, and the type of its values.
TYPES = {
    "float32": (tl.uint32, tl.float32),
    "bfloat16": (tl.uint16, tl.bfloat16),
    "float16": (tl.uint16, tl.float16),
    "float64": (tl.uint64, tl.float64),
    "bool": (tl.uint8, tl.uint8),
    "uint8": (tl.uint8, tl.uint8),
    "int8": (tl.uint8, tl.int8),
    "int16": (tl.uint16, tl.int16),
    "int32": (tl.uint32, tl.int32),
    "int64": (tl.uint64, tl.int64),
}


@triton.jit
def _constant(like, value: tl.constexpr):
    return tl.full(like.shape, value, tl.uint32)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _constant(x, 0x85EBCA6B)
    x = (x ^ (x >> 13)) * _constant(x, 0xC2B2AE35)
    return x ^ (x >> 16)


@triton.jit
def _add_slots(
    address, floats, integers, first_slot, num_slots, slots_per_run, run_length, first_position, run_stride,
    size1, size2, size3, stride0, stride1, stride2, stride3,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_STRIDED: tl.constexpr, GROUPS: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    """A slot is one group of 16 positions, in one run of adjacent positions. Column b loads the lane of bucket b."""
    data = address.to(tl.int64).to(tl.pointer_type(BITS))
    bucket = tl.arange(0, 16)[None, :].to(tl.uint32)
    low = tl.full((GROUPS, 16), float("inf"), tl.float64)
    high = tl.full((GROUPS, 16), float("-inf"), tl.float64)
    total = tl.zeros((GROUPS, 16), tl.float64)
    squares = tl.zeros((GROUPS, 16), tl.float64)
    sketch = tl.zeros((GROUPS, 16), tl.float64)
    hashes = tl.zeros((GROUPS, 16), tl.uint64)
    # Four counts of at most COUNT each, one byte apiece.
    counts = tl.zeros((GROUPS, 16), tl.int32)
    for turn in range(COUNT):
        if first_slot + turn * GROUPS < num_slots:
            slot = (first_slot + turn * GROUPS + tl.arange(0, GROUPS).to(tl.int64))[:, None]
            run = slot // slots_per_run
            run_position = first_position + run * run_stride
            group = run_position // 16 + slot % slots_per_run
            seed = _mix(group.to(tl.uint32) + _constant(group, 0x7F4A7C15))
            lane = (bucket - seed) & 15
            element = group * 16 + lane.to(tl.int64) - run_position
            is_inside = (slot < num_slots) & (element >= 0) & (element < run_length)
            offset = run * run_length + element
            if IS_STRIDED:
                outer = offset // size3
                offset = offset % size3 * stride3 + outer % size2 * stride2
                outer = outer // size2
                offset += outer % size1 * stride1 + outer // size1 * stride0
            bits = tl.load(data + offset, is_inside, 0)
            key = (seed | 1) * (_mix(lane + 1) | 1)
            word = bits.to(tl.uint64)
            hashes += word.to(tl.uint32).to(tl.uint64) * key.to(tl.uint64)
            if tl.uint64 == BITS:
                hashes += (word >> 32) * (key * _constant(key, 0x9E3779B1)).to(tl.uint64)
            if tl.bfloat16 == VALUE:
                x = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(tl.float64)
            else:
                x = bits.to(VALUE, bitcast=True).to(tl.float64)
            is_nan, is_above, is_below = x != x, x == float("inf"), x == float("-inf")
            is_kept = is_inside & ~(is_nan | is_above | is_below)
            counts += is_nan.to(tl.int32) + (is_above.to(tl.int32) << 8) + (is_below.to(tl.int32) << 16)
            counts += (is_inside & (x == 0)).to(tl.int32) << 24
            low, high = tl.where(is_kept & (x < low), x, low), tl.where(is_kept & (x > high), x, high)
            x = tl.where(is_kept, x, 0.0)
            total += x
            squares += x * x
            sketch += tl.where((key >> 31) != 0, -x, x)
    tl.atomic_min(floats, tl.min(low), sem="relaxed")
    tl.atomic_max(floats + 1, tl.max(high), sem="relaxed")
    tl.atomic_add(floats + 2, tl.sum(total), sem="relaxed")
    tl.atomic_add(floats + 3, tl.sum(squares), sem="relaxed")
    tl.atomic_add(floats + 5 + tl.arange(0, 16), tl.sum(sketch, 0), sem="relaxed")
    for index in tl.static_range(4):
        tl.atomic_add(integers + index, tl.sum((counts >> (8 * index)) & 255).to(tl.int64), sem="relaxed")
    tl.atomic_add(integers + 4, tl.sum(hashes).to(tl.int64, bitcast=True), sem="relaxed")


_SIZES = "address row num_slots slots_per_run run_length first_position run_stride size1 size2 size3"


@triton.jit(do_not_specialize=f"{_SIZES} stride0 stride1 stride2 stride3".split())
def add_one(
    floats, integers, row: tl.int64, address: tl.int64, num_slots: tl.int64, slots_per_run: tl.int64,
    run_length: tl.int64, first_position: tl.int64, run_stride: tl.int64,
    size1: tl.int64, size2: tl.int64, size3: tl.int64,
    stride0: tl.int64, stride1: tl.int64, stride2: tl.int64, stride3: tl.int64,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_STRIDED: tl.constexpr, GROUPS: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    _add_slots(
        address, floats + row * 21, integers + row * 5, tl.program_id(0).to(tl.int64) * GROUPS * COUNT,
        num_slots, slots_per_run, run_length, first_position, run_stride,
        size1, size2, size3, stride0, stride1, stride2, stride3, BITS, VALUE, IS_STRIDED, GROUPS, COUNT,
    )  # fmt: skip


@triton.jit
def add_many(
    floats, integers, table, BITS: tl.constexpr, VALUE: tl.constexpr, GROUPS: tl.constexpr, COUNT: tl.constexpr
):
    """Contiguous tensors of one dtype. `table` gives each program its row, address, numel, position and first slot."""
    line = table + tl.program_id(0).to(tl.int64) * 5
    row, numel, position = tl.load(line), tl.load(line + 2), tl.load(line + 3)
    num_slots = (position % 16 + numel + 15) // 16
    _add_slots(
        tl.load(line + 1), floats + row * 21, integers + row * 5, tl.load(line + 4), num_slots, num_slots, numel,
        position, 0, 1, 1, 1, 0, 0, 0, 0, BITS, VALUE, False, GROUPS, COUNT,
    )  # fmt: skip
