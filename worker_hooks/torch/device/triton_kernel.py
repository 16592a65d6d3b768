"""The one-pass kernel for GPUs. Programs add their parts into one row of a page, which the host reads much later.

A slot is one group of 16 positions. A program first tries its slots in float32, one to a thread. It goes over them
again in float64 if that met a NaN, an infinity or an extreme magnitude. `slots.py` explains the geometry.
"""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl

NUM_WARPS = 4
THREADS = 32 * NUM_WARPS

# By dtype: the unsigned type of its bits, and the type of its values.
TYPES = {
    torch.float32: (tl.uint32, tl.float32),
    torch.bfloat16: (tl.uint16, tl.bfloat16),
    torch.float16: (tl.uint16, tl.float16),
    torch.float64: (tl.uint64, tl.float64),
    torch.bool: (tl.uint8, tl.uint8),
    torch.uint8: (tl.uint8, tl.uint8),
    torch.int8: (tl.uint8, tl.int8),
    torch.int16: (tl.uint16, tl.int16),
    torch.int32: (tl.uint32, tl.int32),
    torch.int64: (tl.uint64, tl.int64),
}

# Between these magnitudes, squares neither vanish nor overflow in float32.
_SMALLEST = tl.constexpr(2.0**-50)
_LARGEST = tl.constexpr(2.0**50)


@triton.jit
def _constant(like, value: tl.constexpr):
    return tl.full(like.shape, value, tl.uint32)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _constant(x, 0x85EBCA6B)
    x = (x ^ (x >> 13)) * _constant(x, 0xC2B2AE35)
    return x ^ (x >> 16)


@triton.jit
def _seed(position):
    return _mix((position >> 4).to(tl.uint32) + _constant(position, 0x7F4A7C15))


@triton.jit
def _locate(slot, first_position, box, IS_DENSE: tl.constexpr):
    """Where a slot starts: in memory, among the positions, and in its row."""
    along = slot.to(tl.int64) * 16
    offset, position = along, first_position + along
    if not IS_DENSE:
        row_dim, sizes, strides, position_strides = box
        rest, offset, position = slot.to(tl.uint32), along * 0, first_position + along * 0
        for dim in tl.static_range(4):
            index = rest.to(tl.int64)
            if dim < 3:
                index, rest = (rest % sizes[dim].to(tl.uint32)).to(tl.int64), rest // sizes[dim].to(tl.uint32)
            offset += index * strides[dim]
            position += index * position_strides[dim]
            along = tl.where(row_dim == dim, index * 16, along)
    return offset, position, along


@triton.jit
def _as_float(word, VALUE: tl.constexpr):
    if tl.bfloat16 == VALUE:
        x = (word << 16).to(tl.float32, bitcast=True)
    elif tl.float16 == VALUE:
        x = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = word.to(tl.float32, bitcast=True)
    return x


@triton.jit
def _load_lanes(first, lane_stride, is_inside, BITS: tl.constexpr, IS_PACKED: tl.constexpr):
    """The bits of each slot's 16 elements."""
    lanes = ()
    if IS_PACKED:
        words = first.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, 4)[None, :]
        for part in tl.static_range(BITS.primitive_bitwidth // 8):
            four = tl.load(tl.multiple_of(words + 4 * part, (16, 16)), is_inside[:, None], 0)
            even, odd = tl.split(tl.reshape(four, (four.shape[0], 2, 2)))
            a, c = tl.split(even)
            b, d = tl.split(odd)
            if tl.uint16 == BITS:
                lanes += (a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16, c & 0xFFFF, c >> 16, d & 0xFFFF, d >> 16)
            else:
                lanes += (a, b, c, d)
    else:
        for lane in tl.static_range(16):
            lanes += (tl.load(first + lane * lane_stride, is_inside, 0).to(tl.uint32),)
    return lanes


@triton.jit
def _add_to_buckets(sketch, signed, seed):
    """Lane l goes to bucket (l + seed) % 16. The last turn multiplies, since selects are the scarcer instruction."""
    for bit in tl.static_range(3):
        turned = ()
        for lane in tl.static_range(16):
            turned += (tl.where((seed & (1 << bit)) != 0, signed[(lane + 16 - (1 << bit)) % 16], signed[lane]),)
        signed = turned
    moves = tl.where((seed & 8) != 0, 1.0, 0.0)
    added = ()
    for lane in tl.static_range(16):
        added += (sketch[lane] + signed[lane] * (1.0 - moves) + signed[(lane + 8) % 16] * moves,)
    return added


@triton.jit
def _joined(sixteen):
    for half in tl.static_range(3, -1, -1):
        pairs = ()
        for index in tl.static_range(1 << half):
            pairs += (tl.join(sixteen[index], sixteen[index + (1 << half)]),)
        sixteen = pairs
    return tl.reshape(sixteen[0], (sixteen[0].shape[0], 16))


@triton.jit
def _add_to_row(floats, integers, low, high, total, squares, sketch, num_zero, hashes):
    tl.atomic_min(floats, low.to(tl.float64), sem="relaxed")
    tl.atomic_max(floats + 1, high.to(tl.float64), sem="relaxed")
    tl.atomic_add(floats + 2, total.to(tl.float64), sem="relaxed")
    tl.atomic_add(floats + 3, squares.to(tl.float64), sem="relaxed")
    tl.atomic_add(floats + 5 + tl.arange(0, 16), sketch.to(tl.float64), sem="relaxed")
    tl.atomic_add(integers + 3, num_zero.to(tl.int64), mask=num_zero != 0, sem="relaxed")
    tl.atomic_add(integers + 4, hashes.to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit
def _try_in_float32(
    data, floats, integers, start, stop, first_position, lane_stride, box,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_DENSE: tl.constexpr, IS_PACKED: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Of slots that are whole. Returns whether float32 was enough, and adds nothing otherwise."""
    zero = tl.zeros((THREADS,), tl.float32)
    low, high, total, squares, zeros = zero + float("inf"), zero - float("inf"), zero, zero, zero
    hashes = tl.zeros((THREADS,), tl.uint64)
    sketch = (zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero)
    while start < stop:
        slot = start + tl.arange(0, THREADS)
        offset, position, _ = _locate(slot, first_position, box, IS_DENSE)
        is_inside, seed = slot < stop, _seed(position)
        words = _load_lanes(data + offset, lane_stride, is_inside, BITS, IS_PACKED)
        signed, new_low, new_high, new_zeros, slot_total, slot_squares = (), low, high, zeros, zero, zero
        for lane in tl.static_range(16):
            key = (seed | 1) * (_mix(_constant(seed, lane + 1)) | 1)
            hashes += words[lane].to(tl.uint64) * key.to(tl.uint64)
            x = _as_float(words[lane], VALUE)
            new_low, new_high = tl.minimum(new_low, x), tl.maximum(new_high, x)
            new_zeros += tl.where(x == 0, 1.0, 0.0)
            slot_total += x
            slot_squares += x * x
            flipped = x.to(tl.uint32, bitcast=True) ^ (key & _constant(key, 0x80000000))
            signed += (flipped.to(tl.float32, bitcast=True),)
        low, high = tl.where(is_inside, new_low, low), tl.where(is_inside, new_high, high)
        zeros, total, squares = tl.where(is_inside, new_zeros, zeros), total + slot_total, squares + slot_squares
        sketch = _add_to_buckets(sketch, signed, seed)
        start += THREADS
    lowest, highest, all_squares = tl.min(low), tl.max(high), tl.sum(squares)
    largest = tl.maximum(-lowest, highest)
    # A NaN shows in the squares, and fails the comparison.
    is_enough = (all_squares < float("inf")) & (largest <= _LARGEST) & ((largest >= _SMALLEST) | (largest == 0))
    if is_enough:
        buckets, num_zero = tl.sum(_joined(sketch), 0), tl.sum(zeros)
        _add_to_row(floats, integers, lowest, highest, tl.sum(total), all_squares, buckets, num_zero, tl.sum(hashes))
    return is_enough


@triton.jit
def _add_in_float64(
    data, floats, integers, start, stop, first_position, row_length, lane_stride, box,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_DENSE: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Of any slots. Column b loads the lane that goes to bucket b."""
    bucket = tl.arange(0, 16)[None, :].to(tl.uint32)
    zero = tl.zeros((SLOTS, 16), tl.float64)
    low, high, total, squares, sketch = zero + float("inf"), zero - float("inf"), zero, zero, zero
    hashes = tl.zeros((SLOTS, 16), tl.uint64)
    # Four counts of 16 bits each.
    counts = tl.zeros((SLOTS, 16), tl.int64)
    while start < stop:
        slot = (start + tl.arange(0, SLOTS))[:, None]
        offset, position, along = _locate(slot, first_position, box, IS_DENSE)
        seed = _seed(position)
        lane = (bucket - seed) & 15
        element = lane.to(tl.int64) - (position & 15)
        is_inside = (slot < stop) & (along + element >= 0) & (along + element < row_length)
        bits = tl.load(data + offset + element * lane_stride, is_inside, 0)
        key = (seed | 1) * (_mix(lane + 1) | 1)
        hashes += bits.to(tl.uint32).to(tl.uint64) * key.to(tl.uint64)
        if tl.uint64 == BITS:
            hashes += (bits >> 32) * (key * _constant(key, 0x9E3779B1)).to(tl.uint64)
        if tl.bfloat16 == VALUE:
            x = _as_float(bits.to(tl.uint32), VALUE).to(tl.float64)
        else:
            x = bits.to(VALUE, bitcast=True).to(tl.float64)
        is_nan, is_above, is_below = x != x, x == float("inf"), x == float("-inf")
        is_kept = is_inside & ~(is_nan | is_above | is_below)
        counts += is_nan.to(tl.int64) | is_above.to(tl.int64) << 16 | is_below.to(tl.int64) << 32
        counts += (is_inside & (x == 0)).to(tl.int64) << 48
        low, high = tl.where(is_kept & (x < low), x, low), tl.where(is_kept & (x > high), x, high)
        x = tl.where(is_kept, x, 0.0)
        total += x
        squares += x * x
        sketch += tl.where((key >> 31) != 0, -x, x)
        start += SLOTS
    for index in tl.static_range(3):
        count = tl.sum((counts >> (16 * index)) & 0xFFFF)
        tl.atomic_add(integers + index, count, mask=count != 0, sem="relaxed")
    _add_to_row(
        floats, integers, tl.min(low), tl.max(high), tl.sum(total), tl.sum(squares), tl.sum(sketch, 0),
        tl.sum(counts >> 48), tl.sum(hashes),
    )  # fmt: skip


@triton.jit
def _add_slots(
    address, floats, integers, start, stop, num_whole, first_position, row_length, lane_stride, box,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_DENSE: tl.constexpr, IS_PACKED: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    data = address.to(tl.int64).to(tl.pointer_type(BITS))
    floats = floats.to(tl.int64).to(tl.pointer_type(tl.float64))
    integers = integers.to(tl.int64).to(tl.pointer_type(tl.int64))
    start, stop = start.to(tl.int32), stop.to(tl.int32)
    if VALUE.is_floating() and tl.float64 != VALUE:
        whole = tl.minimum(stop, num_whole.to(tl.int32))
        if start < whole:
            is_done = _try_in_float32(
                data, floats, integers, start, whole, first_position, lane_stride, box,
                BITS, VALUE, IS_DENSE, IS_PACKED, THREADS,
            )  # fmt: skip
            start = tl.where(is_done, whole, start)
    if start < stop:
        _add_in_float64(
            data, floats, integers, start, stop, first_position, row_length, lane_stride, box,
            BITS, VALUE, IS_DENSE, THREADS // 8,
        )  # fmt: skip


@triton.jit(do_not_specialize=range(20))
def add_one(
    address: tl.int64, floats: tl.int64, integers: tl.int64,
    slots_per_program: tl.int64, num_slots: tl.int64, num_whole: tl.int64,
    first_position: tl.int64, row_length: tl.int64, row_dim: tl.int64,
    size0: tl.int64, size1: tl.int64, size2: tl.int64,
    stride0: tl.int64, stride1: tl.int64, stride2: tl.int64, stride3: tl.int64,
    step0: tl.int64, step1: tl.int64, step2: tl.int64, step3: tl.int64,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_DENSE: tl.constexpr, IS_PACKED: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    strides = (stride0, stride1, stride2, stride3)
    box = (row_dim, (size0, size1, size2), strides, (step0, step1, step2, step3))
    lane_stride = 1
    if not IS_DENSE:
        lane_stride = tl.where(row_dim < 2, tl.where(row_dim == 0, stride0, stride1), stride2)
        lane_stride = tl.where(row_dim == 3, stride3, lane_stride) // 16
    start = tl.program_id(0) * slots_per_program
    _add_slots(
        address, floats, integers, start, tl.minimum(start + slots_per_program, num_slots), num_whole,
        first_position, row_length, lane_stride, box, BITS, VALUE, IS_DENSE, IS_PACKED, THREADS,
    )  # fmt: skip


@triton.jit(do_not_specialize=range(3))
def add_many(
    table: tl.int64, num_lines: tl.int64, slots_per_program: tl.int64,
    BITS: tl.constexpr, VALUE: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Dense, packed tensors of one dtype. `table` has a line for each, which starts with its first program."""
    table, program = table.to(tl.int64).to(tl.pointer_type(tl.int64)), tl.program_id(0)
    below, above = num_lines.to(tl.int32) * 0, num_lines.to(tl.int32)
    while below + 1 < above:
        middle = (below + above) // 2
        has_begun = tl.load(table + 6 * middle) <= program
        below, above = tl.where(has_begun, middle, below), tl.where(has_begun, above, middle)
    line = table + 6 * below
    start, numel = (program - tl.load(line)) * slots_per_program, tl.load(line + 5)
    _add_slots(
        tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), start,
        tl.minimum(start + slots_per_program, (numel + 15) // 16), numel // 16,
        tl.load(line + 4), numel, 1, (), BITS, VALUE, True, True, THREADS,
    )  # fmt: skip
