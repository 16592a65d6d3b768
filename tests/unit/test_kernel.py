import ctypes
import math
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_stats import assert_agree

from probe.storage.tensors import numpy_dtype
from probe.worker_hooks import kernels
from probe.worker_hooks.kernels import _native, blocks, dtypes, reference
from probe.worker_hooks.kernels.statistics import Statistics, combine

NUMPY_DTYPES = [numpy_dtype(name) for name in dtypes.NAMES]
INSTRUCTION_SETS = [name for name in ("portable", "avx2", "avx512") if _native.use_instruction_set(name)]


def run(measure, array, *position):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    code = dtypes.CODES[array.dtype.name]
    return Statistics.unpack(measure(code, array.ctypes.data, array.shape, strides, *position))


def native(array, *position):
    return run(_native.measure, array, *position)


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(NUMPY_DTYPES))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 16, 33]), max_size=3) | st.sampled_from([[9001], [70, 260]]))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    if dtype == np.bool_:
        array = np.asarray(random.random(shape) < 0.5)
    elif draw(st.booleans()):
        array = np.frombuffer(random.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    else:
        scale = draw(st.sampled_from([1, 100, 1e-30, 1e30, 1e-200, 1e200]))
        with np.errstate(all="ignore"):
            array = np.asarray(random.standard_normal(shape) * scale * (random.random(shape) < 0.9)).astype(dtype)
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    if array.ndim:
        array = array[tuple(slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in array.shape)]
    return np.broadcast_to(array, (3, *array.shape)) if draw(st.booleans()) else array


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(arrays(), st.sampled_from([0, 5, 16, 2**36 + 3]), st.integers(0, 9))
def test_native_kernel_agrees_with_the_reference(instruction_set, array, first_position, padding):
    position = (first_position, blocks.row_major_strides([size + padding for size in array.shape]))
    try:
        _native.use_instruction_set(instruction_set)
        assert_agree(native(array), run(reference.measure, array))
        assert_agree(native(array, *position), run(reference.measure, array, *position))
    finally:
        _native.use_instruction_set(INSTRUCTION_SETS[-1])


@pytest.mark.parametrize("measure", [_native.measure, reference.measure])
class TestDefinition:
    def test_statistics_cover_the_finite_elements(self, measure):
        got = run(measure, np.array([3, np.nan, -4, np.inf, 0, -np.inf, -np.inf, -0.0], np.float32))
        assert got[:8] == (-4, 3, -0.25, 5, 1, 1, 2, 2)

    def test_nothing_finite_gives_no_statistics(self, measure):
        got = run(measure, np.full(40, np.nan, np.float16))
        assert all(map(math.isnan, got[:4]))
        assert got.num_nan == 40

    @pytest.mark.parametrize(
        ("dtype", "value"), [("f2", 6e4), ("f4", 3e38), ("f4", 1e-40), ("f8", 1e300), ("f8", 1e-300)]
    )
    def test_statistics_do_not_overflow_or_underflow(self, measure, dtype, value):
        array = np.full(10_000, value, dtype)
        got = run(measure, array)
        assert (got.mean, got.norm) == pytest.approx((float(array[0]), float(array[0]) * 100), rel=1e-6, abs=0)

    def test_past_the_range_of_a_double_they_saturate(self, measure):
        got = run(measure, np.full(4096, sys.float_info.max))
        assert got.norm == sys.float_info.max
        assert got.mean == pytest.approx(sys.float_info.max)
        assert all(map(math.isfinite, got.sketch))

    def test_vectors_pin_the_format(self, measure):
        values = np.arange(-20, 20)
        hashes = {name: run(measure, values.astype(name)).hash for name in ("float16", "float32", "float64", "int64")}
        assert hashes == {
            "float16": 0x000A011715E56700,
            "float32": 0x8B7BB48724E00000,
            "float64": 0x99936374C3DC0000,
            "int64": 0x075CA7FB1CE9C9F0,
        }
        assert run(measure, values.astype("float32")).sketch == (
            -18,
            -24,
            1,
            -2,
            -27,
            -28,
            5,
            -6,
            31,
            -12,
            12,
            -28,
            -28,
            -8,
            -28,
            -12,
        )


def test_any_flipped_bit_and_any_swap_change_the_hash():
    array = np.random.default_rng(0).standard_normal(48)
    original = native(array).hash
    for bit in range(array.nbytes * 8):
        changed = array.copy()
        changed.view(np.uint8)[bit // 8] ^= 1 << bit % 8
        assert native(changed).hash != original
    for i in range(len(array)):
        for j in range(i):
            changed = array.copy()
            changed[[i, j]] = changed[[j, i]]
            assert native(changed).hash != original
    assert native(-array).hash != original


def test_hash_and_sketch_ignore_memory_layout():
    array = np.random.default_rng(0).standard_normal((37, 300)).astype(np.float32)
    assert_agree(native(np.asfortranarray(array)), native(array))


def test_shards_add_up_to_the_whole():
    whole = np.random.default_rng(0).standard_normal((10, 70)).astype(np.float32)
    parts = []
    for rows in ([(0, 3)], [(3, 7)]):
        for columns in ([(0, 20), (40, 11)], [(20, 20), (51, 19)]):
            indices = [np.concatenate([np.arange(a, a + n) for a, n in spans]) for spans in (rows, columns)]
            shard = whole[np.ix_(*indices)]
            for block in blocks.shard_blocks(whole.shape, [rows, columns]):
                piece = shard[block.box]
                parts.append((native(piece, block.first_position, block.position_strides).pack(), piece.size))
    assert_agree(Statistics.unpack(combine(parts)), native(whole))


@pytest.mark.parametrize("shape", ["noise", "constant", "column", "row", "element"])
def test_sketch_distance_estimates_the_true_distance(shape):
    random = np.random.default_rng(0)
    ratios = []
    for trial in range(200):
        error = np.zeros((64, 64))
        index = {"column": (slice(None), trial % 64), "row": trial % 64, "element": (trial % 64, 3)}.get(shape, ...)
        error[index] = random.standard_normal((64, 64)) if shape == "noise" else 1
        sketch = native(error, trial * error.size, (64, 1)).sketch
        ratios.append(np.linalg.norm(sketch) / np.linalg.norm(error))
    low, median, high = np.percentile(ratios, [2, 50, 98])
    assert low > 0.55
    assert 0.9 < median < 1.1
    assert high < 1.45


def test_threads_give_the_same_result():
    import torch

    array = np.random.default_rng(0).standard_normal(1_100_003).astype(np.float32)
    num_threads = torch.get_num_threads()
    assert _native.share_loaded_threads()
    try:
        torch.set_num_threads(3)
        assert ctypes.CDLL("libgomp.so.1").omp_get_max_threads() == 3
        assert_agree(native(array), run(reference.measure, array))
    finally:
        torch.set_num_threads(num_threads)


def test_complex_arrays_count_both_parts():
    got = Statistics.unpack(kernels.measure_array(np.array([3 + 4j, complex("nan")], np.complex64)))
    assert (got.min, got.max, got.norm, got.num_nan) == (0, 4, 5, 1)
    assert kernels.measure_array(np.array(["text"])) is None


@pytest.mark.parametrize("shape", [(37, 1376), (1376, 37), (64, 512), (3, 50_000)])
@pytest.mark.parametrize("scale", [1, 1e-16])
def test_large_transposed_matrices(shape, scale):
    array = (np.random.default_rng(0).standard_normal(shape) * scale).astype(np.float32).T
    assert_agree(native(array), run(reference.measure, array))


def test_every_float8_value():
    patterns = np.arange(256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        expected = [patterns.view(numpy_dtype(name)).astype(np.float64) for name in dtypes.FLOAT8_NAMES]
    np.testing.assert_array_equal(np.frombuffer(dtypes.float8_values()), np.concatenate(expected))
