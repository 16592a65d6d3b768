"""A matrix's largest singular value and stable rank, by power iteration."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe.worker_hooks.monitors.arrays import Arrays

# Even where the largest values crowd together, as in a random matrix, this many leave an error of about 1%.
NUM_ITERATIONS = 12


def iterate(matrix: Any, arrays: Arrays) -> tuple[Any, Any]:
    """The Gram matrix as its power iterates see it, and the sum of all squares. Both stay on the device.

    The best vector in the iterates' span is much nearer the top one than the last iterate is, for the same products.
    """
    xp, (num_rows, num_columns) = arrays.xp, matrix.shape
    length = max(1, arrays.block_numel(matrix) // num_columns)
    blocks = [matrix[start : start + length] for start in range(0, num_rows, length)]
    basis, images, squares = [arrays.widen(arrays.beside(_start(num_columns), matrix))], [], 0
    for iteration in range(min(NUM_ITERATIONS, num_columns)):
        image = 0
        for block in map(arrays.widen, blocks):
            image = image + (block @ basis[-1]) @ block
            squares = squares if iteration else squares + (block * block).sum()
        images.append(image)
        known, rest = xp.stack(basis), image
        for _ in range(2):  # once leaves too much rounding
            rest = rest - (known @ rest) @ known
        # Once the span holds all there is, the rest is only rounding, and is dropped.
        size, scale = abs(rest).max(), abs(image).max()  # type: ignore[attr-defined]
        rest = rest / (size + 1e-37)
        basis.append(rest * (size > 1e-5 * scale) / ((rest @ rest) ** 0.5 + 1e-37))
    return known @ xp.stack(images).T, squares


def figures(projected: NDArray[Any], squares: NDArray[Any]) -> tuple[float, float] | None:
    """The square of the largest singular value, and the stable rank."""
    if not np.isfinite(projected).all() or not math.isfinite(squares):
        return None
    top = float(np.linalg.eigvalsh(projected.astype(np.float64))[-1])
    return (top, float(squares) / top) if top > 0 else (0.0, 0.0)


@functools.lru_cache(64)
def _start(size: int) -> NDArray[np.float32]:
    """From a generator of our own, and the same on every rank and in every step."""
    vector = np.random.default_rng(size).standard_normal(size, np.float32)
    return vector / np.linalg.norm(vector)
