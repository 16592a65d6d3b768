"""The one-pass kernel for GPUs. Programs add their parts into one row of a page, which the host reads much later.

A tile is one group of 16 positions. A program first tries its tiles in float32, one to a thread. It goes over them
again in float64 if that met a NaN, an infinity or an extreme magnitude. `tiling.py` explains the geometry.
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
    """The 32-bit mixing function of the hash, as in kernels/reference.py."""
    x = (x ^ (x >> 16)) * _constant(x, 0x85EBCA6B)
    x = (x ^ (x >> 13)) * _constant(x, 0xC2B2AE35)
    return x ^ (x >> 16)


@triton.jit
def _seed(position):
    """The seed that all 16 positions of a group share."""
    return _mix((position >> 4).to(tl.uint32) + _constant(position, 0x7F4A7C15))


@triton.jit
def _locate(tile, first_position, box, IS_DENSE: tl.constexpr):
    """Where a tile starts: in memory, among the positions, and in its row."""
    along = tile.to(tl.int64) * 16
    offset, position = along, first_position + along
    if not IS_DENSE:
        row_dim, sizes, strides, position_strides = box
        rest, offset, position = tile.to(tl.uint32), along * 0, first_position + along * 0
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
    """The float32 value of an element whose bits are in a uint32."""
    if tl.bfloat16 == VALUE:
        x = (word << 16).to(tl.float32, bitcast=True)
    elif tl.float16 == VALUE:
        x = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = word.to(tl.float32, bitcast=True)
    return x


@triton.jit
def _load_lanes(first, lane_stride, is_inside, BITS: tl.constexpr, IS_PACKED: tl.constexpr):
    """The bits of each tile's 16 elements."""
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
    """Lane l goes to bucket (l + seed) % 16. The last rotation multiplies, as selects are the scarcer instruction."""
    for bit in tl.static_range(3):
        rotated = ()
        for lane in tl.static_range(16):
            rotated += (tl.where((seed & (1 << bit)) != 0, signed[(lane + 16 - (1 << bit)) % 16], signed[lane]),)
        signed = rotated
    moves = tl.where((seed & 8) != 0, 1.0, 0.0)
    added = ()
    for lane in tl.static_range(16):
        added += (sketch[lane] + signed[lane] * (1.0 - moves) + signed[(lane + 8) % 16] * moves,)
    return added


@triton.jit
def _stack_buckets(sixteen):
    """Sixteen vectors as the columns of a matrix."""
    for half in tl.static_range(3, -1, -1):
        pairs = ()
        for index in tl.static_range(1 << half):
            pairs += (tl.join(sixteen[index], sixteen[index + (1 << half)]),)
        sixteen = pairs
    return tl.reshape(sixteen[0], (sixteen[0].shape[0], 16))


@triton.jit
def _add_to_row(floats, integers, low, high, total, squares, sketch, num_zero, hashes):
    """Merge one program's totals into the row. kernels/operators.py lists its columns."""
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
    """Add full tiles to the row. Returns whether float32 was enough, and adds nothing otherwise."""
    zero = tl.zeros((THREADS,), tl.float32)
    low, high, total, squares, zeros = zero + float("inf"), zero - float("inf"), zero, zero, zero
    hashes = tl.zeros((THREADS,), tl.uint64)
    sketch = (zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero)
    while start < stop:
        tile = start + tl.arange(0, THREADS)
        offset, position, _ = _locate(tile, first_position, box, IS_DENSE)
        is_inside, seed = tile < stop, _seed(position)
        words = _load_lanes(data + offset, lane_stride, is_inside, BITS, IS_PACKED)
        signed, new_low, new_high, new_zeros, tile_total, tile_squares = (), low, high, zeros, zero, zero
        for lane in tl.static_range(16):
            key = (seed | 1) * (_mix(_constant(seed, lane + 1)) | 1)
            hashes += words[lane].to(tl.uint64) * key.to(tl.uint64)
            x = _as_float(words[lane], VALUE)
            new_low, new_high = tl.minimum(new_low, x), tl.maximum(new_high, x)
            new_zeros += tl.where(x == 0, 1.0, 0.0)
            tile_total += x
            tile_squares += x * x
            flipped = x.to(tl.uint32, bitcast=True) ^ (key & _constant(key, 0x80000000))
            signed += (flipped.to(tl.float32, bitcast=True),)
        low, high = tl.where(is_inside, new_low, low), tl.where(is_inside, new_high, high)
        zeros, total, squares = tl.where(is_inside, new_zeros, zeros), total + tile_total, squares + tile_squares
        sketch = _add_to_buckets(sketch, signed, seed)
        start += THREADS
    lowest, highest, all_squares = tl.min(low), tl.max(high), tl.sum(squares)
    largest = tl.maximum(-lowest, highest)
    # A NaN shows in the squares, and fails the comparison.
    is_enough = (all_squares < float("inf")) & (largest <= _LARGEST) & ((largest >= _SMALLEST) | (largest == 0))
    if is_enough:
        buckets, num_zero = tl.sum(_stack_buckets(sketch), 0), tl.sum(zeros)
        _add_to_row(floats, integers, lowest, highest, tl.sum(total), all_squares, buckets, num_zero, tl.sum(hashes))
    return is_enough


@triton.jit
def _add_in_float64(
    data, floats, integers, start, stop, first_position, row_length, lane_stride, box,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_DENSE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Add any tiles to the row, full or not. Column b loads the lane that goes to bucket b."""
    bucket = tl.arange(0, 16)[None, :].to(tl.uint32)
    zero = tl.zeros((TILES, 16), tl.float64)
    low, high, total, squares, sketch = zero + float("inf"), zero - float("inf"), zero, zero, zero
    hashes = tl.zeros((TILES, 16), tl.uint64)
    # Four counts of 16 bits each: NaN, +Inf, -Inf and zeros.
    counts = tl.zeros((TILES, 16), tl.int64)
    while start < stop:
        tile = (start + tl.arange(0, TILES))[:, None]
        offset, position, along = _locate(tile, first_position, box, IS_DENSE)
        seed = _seed(position)
        lane = (bucket - seed) & 15
        element = lane.to(tl.int64) - (position & 15)
        is_inside = (tile < stop) & (along + element >= 0) & (along + element < row_length)
        bits = tl.load(data + offset + element * lane_stride, is_inside, 0)
        key = (seed | 1) * (_mix(lane + 1) | 1)
        hashes += bits.to(tl.uint32).to(tl.uint64) * key.to(tl.uint64)
        if tl.uint64 == BITS:
            hashes += (bits >> 32) * (key * _constant(key, 0x9E3779B1)).to(tl.uint64)
        if tl.bfloat16 == VALUE:
            x = _as_float(bits.to(tl.uint32), VALUE).to(tl.float64)
        else:
            x = bits.to(VALUE, bitcast=True).to(tl.float64)
        is_nan, is_pos_inf, is_neg_inf = x != x, x == float("inf"), x == float("-inf")
        is_finite = is_inside & ~(is_nan | is_pos_inf | is_neg_inf)
        counts += is_nan.to(tl.int64) | is_pos_inf.to(tl.int64) << 16 | is_neg_inf.to(tl.int64) << 32
        counts += (is_inside & (x == 0)).to(tl.int64) << 48
        low, high = tl.where(is_finite & (x < low), x, low), tl.where(is_finite & (x > high), x, high)
        x = tl.where(is_finite, x, 0.0)
        total += x
        squares += x * x
        sketch += tl.where((key >> 31) != 0, -x, x)
        start += TILES
    for index in tl.static_range(3):
        count = tl.sum((counts >> (16 * index)) & 0xFFFF)
        tl.atomic_add(integers + index, count, mask=count != 0, sem="relaxed")
    _add_to_row(
        floats, integers, tl.min(low), tl.max(high), tl.sum(total), tl.sum(squares), tl.sum(sketch, 0),
        tl.sum(counts >> 48), tl.sum(hashes),
    )  # fmt: skip


@triton.jit
def _add_tiles(
    address, floats, integers, start, stop, num_full, first_position, row_length, lane_stride, box,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_DENSE: tl.constexpr, IS_PACKED: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Add the tiles from `start` to `stop`: in float32 as far as that is enough, and the rest in float64."""
    data = address.to(tl.int64).to(tl.pointer_type(BITS))
    floats = floats.to(tl.int64).to(tl.pointer_type(tl.float64))
    integers = integers.to(tl.int64).to(tl.pointer_type(tl.int64))
    start, stop = start.to(tl.int32), stop.to(tl.int32)
    if VALUE.is_floating() and tl.float64 != VALUE:
        full_stop = tl.minimum(stop, num_full.to(tl.int32))
        if start < full_stop:
            is_done = _try_in_float32(
                data, floats, integers, start, full_stop, first_position, lane_stride, box,
                BITS, VALUE, IS_DENSE, IS_PACKED, THREADS,
            )  # fmt: skip
            start = tl.where(is_done, full_stop, start)
    if start < stop:
        _add_in_float64(
            data, floats, integers, start, stop, first_position, row_length, lane_stride, box,
            BITS, VALUE, IS_DENSE, THREADS // 8,
        )  # fmt: skip


@triton.jit(do_not_specialize=range(20))
def add_one(
    address: tl.int64, floats: tl.int64, integers: tl.int64,
    tiles_per_program: tl.int64, num_tiles: tl.int64, num_full: tl.int64,
    first_position: tl.int64, row_length: tl.int64, row_dim: tl.int64,
    size0: tl.int64, size1: tl.int64, size2: tl.int64,
    stride0: tl.int64, stride1: tl.int64, stride2: tl.int64, stride3: tl.int64,
    position_stride0: tl.int64, position_stride1: tl.int64, position_stride2: tl.int64, position_stride3: tl.int64,
    BITS: tl.constexpr, VALUE: tl.constexpr, IS_DENSE: tl.constexpr, IS_PACKED: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Measure one tensor. The arguments after the three addresses come from its `Tiling`."""
    strides = (stride0, stride1, stride2, stride3)
    box = (
        row_dim,
        (size0, size1, size2),
        strides,
        (position_stride0, position_stride1, position_stride2, position_stride3),
    )
    lane_stride = 1
    if not IS_DENSE:
        lane_stride = tl.where(row_dim < 2, tl.where(row_dim == 0, stride0, stride1), stride2)
        lane_stride = tl.where(row_dim == 3, stride3, lane_stride) // 16
    start = tl.program_id(0) * tiles_per_program
    _add_tiles(
        address, floats, integers, start, tl.minimum(start + tiles_per_program, num_tiles), num_full,
        first_position, row_length, lane_stride, box, BITS, VALUE, IS_DENSE, IS_PACKED, THREADS,
    )  # fmt: skip


@triton.jit(do_not_specialize=range(3))
def add_many(
    table: tl.int64, num_entries: tl.int64, tiles_per_program: tl.int64,
    BITS: tl.constexpr, VALUE: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Measure several dense, packed tensors of one dtype in one launch.

    `table` has an entry of six int64 for each: its first program, its address, the addresses of its row's floats and
    integers, its first position, and its number of elements.
    """
    table, program = table.to(tl.int64).to(tl.pointer_type(tl.int64)), tl.program_id(0)
    # A binary search for the tensor that this program belongs to.
    below, above = num_entries.to(tl.int32) * 0, num_entries.to(tl.int32)
    while below + 1 < above:
        middle = (below + above) // 2
        has_begun = tl.load(table + 6 * middle) <= program
        below, above = tl.where(has_begun, middle, below), tl.where(has_begun, above, middle)
    entry = table + 6 * below
    start, numel = (program - tl.load(entry)) * tiles_per_program, tl.load(entry + 5)
    _add_tiles(
        tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), start,
        tl.minimum(start + tiles_per_program, (numel + 15) // 16), numel // 16,
        tl.load(entry + 4), numel, 1, (), BITS, VALUE, True, True, THREADS,
    )  # fmt: skip
