"""The one-pass kernel beside `torch.sum`: the best of several timings each."""

import timeit

import torch

from probe.worker_hooks import kernels
from probe.worker_hooks.kernels import dtypes


def best_s(function, number):
    return min(timeit.repeat(function, number=number, repeat=15)) / number


def measuring(tensor):
    arguments = (
        dtypes.CODES[str(tensor.dtype).removeprefix("torch.")],
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
    )
    return lambda: kernels.measure(*arguments)


def main():
    assert kernels.IS_NATIVE
    kernels.share_loaded_threads()
    small = torch.randn(256)
    print(f"256 elements: {1e6 * best_s(measuring(small), 10_000):.2f} us")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        large = torch.randn((128 << 20) // dtype.itemsize).to(dtype)
        for num_threads in (1, 2):
            torch.set_num_threads(num_threads)
            own_s, sum_s = best_s(measuring(large), 1), best_s(large.sum, 1)
            print(f"128 MB of {dtype}, {num_threads} threads: {1e3 * own_s:.1f} ms, {own_s / sum_s:.2f} times sum()")


if __name__ == "__main__":
    main()
