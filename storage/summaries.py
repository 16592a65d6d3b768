"""Statistics that another tool has taken: no sketch, no count of zeros, and as a rule no count of non-finite values."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple


class Summary(NamedTuple):
    """The first fields of the recorder's `Statistics`. NaN stands for unknown, and a count of 1 for at least one."""

    min: float
    max: float
    mean: float
    norm: float
    num_nan: int
    num_pos_inf: int
    num_neg_inf: int
    num_zero: int
    # Of the summary and not of the tensor: where two differ, so do their tensors.
    hash: int


def summarise(
    dtype: str,
    shape: Sequence[int],
    moments: Sequence[float | None],
    counts: Sequence[int | None] = (None, None, None),
    checksum: object = None,
) -> Summary:
    """`moments` are min, max, mean and norm over all elements, and `counts` are of NaN, +Inf and -Inf."""
    low, high, mean, norm = moments
    num_nan, num_pos_inf, num_neg_inf = counts
    # Only the extremes tell of non-finite elements. A sum may overflow by itself, and an empty tensor's mean is NaN.
    has_elements = math.prod(shape) > 0
    if num_nan is None:
        num_nan = int(has_elements and (_is_nan(low) or _is_nan(high)))
    if num_pos_inf is None:
        num_pos_inf = int(has_elements and high == math.inf)
    if num_neg_inf is None:
        num_neg_inf = int(has_elements and low == -math.inf)
    description = repr((dtype, tuple(shape), tuple(moments), checksum))
    digest = hashlib.blake2b(description.encode(), digest_size=8).digest()
    return Summary(
        min=_finite_or_nan(low),
        max=_finite_or_nan(high),
        mean=_finite_or_nan(mean),
        norm=_finite_or_nan(norm),
        num_nan=num_nan,
        num_pos_inf=num_pos_inf,
        num_neg_inf=num_neg_inf,
        num_zero=0,
        hash=int.from_bytes(digest, "little"),
    )


def _is_nan(value: float | None) -> bool:
    return value is not None and math.isnan(value)


def _finite_or_nan(value: float | None) -> float:
    if value is None or not math.isfinite(value):
        return math.nan
    return value
