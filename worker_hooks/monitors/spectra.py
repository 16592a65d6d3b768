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
    xp = arrays.xp
    num_rows, num_columns = matrix.shape
    rows_per_block = max(1, arrays.block_numel(matrix) // num_columns)
    blocks = [matrix[start : start + rows_per_block] for start in range(0, num_rows, rows_per_block)]
    basis = [arrays.widen(arrays.to_device_of(_start_vector(num_columns), matrix))]
    images = []
    squares = 0
    for iteration in range(min(NUM_ITERATIONS, num_columns)):
        image = 0
        for block in map(arrays.widen, blocks):
            image = image + (block @ basis[-1]) @ block
            if iteration == 0:
                squares = squares + (block * block).sum()
        images.append(image)
        stacked_basis = xp.stack(basis)
        basis.append(_orthonormalize(image, stacked_basis))
    return stacked_basis @ xp.stack(images).T, squares


def weight_metrics(projected: NDArray[Any], squares: NDArray[Any]) -> dict[str, float]:
    """The metrics of a weight, from the results of `iterate`. There are none if it is not finite."""
    spectrum = _spectrum(projected, squares)
    if spectrum is None:
        return {}
    eigenvalue, stable_rank = spectrum
    return {"singular_value": math.sqrt(eigenvalue), "stable_rank": stable_rank}


def input_metrics(projected: NDArray[Any], squares: NDArray[Any], *, num_rows: int) -> dict[str, float]:
    """The same for a layer's input. Its eigenvalue is that of the mean over its rows, so the batch size drops out."""
    spectrum = _spectrum(projected, squares)
    if spectrum is None:
        return {}
    eigenvalue, stable_rank = spectrum
    return {"eigenvalue": eigenvalue / num_rows, "stable_rank": stable_rank}


def _orthonormalize(vector: Any, basis: Any) -> Any:
    """The unit vector along the part of `vector` that lies outside the span of the rows of `basis`."""
    residual = vector
    for _ in range(2):  # once leaves too much rounding
        residual = residual - (basis @ residual) @ basis
    size = abs(residual).max()
    # Once the span holds all there is, the residual is only rounding, and is dropped.
    is_significant = size > 1e-5 * abs(vector).max()
    residual = residual / (size + 1e-37)
    return residual * is_significant / ((residual @ residual) ** 0.5 + 1e-37)


def _spectrum(projected: NDArray[Any], squares: NDArray[Any]) -> tuple[float, float] | None:
    """The square of the largest singular value, and the stable rank."""
    if not np.isfinite(projected).all() or not math.isfinite(squares):
        return None
    largest = float(np.linalg.eigvalsh(projected.astype(np.float64))[-1])
    if largest > 0:
        return largest, float(squares) / largest
    return 0.0, 0.0


@functools.lru_cache(64)
def _start_vector(size: int) -> NDArray[np.float32]:
    """From a generator of our own, and the same on every rank and in every step."""
    vector = np.random.default_rng(size).standard_normal(size, np.float32)
    return vector / np.linalg.norm(vector)
