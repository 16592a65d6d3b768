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
    low, high = moments[:2]
    # Only the extremes tell. A sum may overflow by itself, and an empty tensor's mean is NaN.
    seen = (any(each is not None and math.isnan(each) for each in (low, high)), high == math.inf, low == -math.inf)
    nan, above, below = (
        int(has and math.prod(shape) > 0) if n is None else n for n, has in zip(counts, seen, strict=True)
    )
    finite = [each if each is not None and math.isfinite(each) else math.nan for each in moments]
    digest = hashlib.blake2b(repr((dtype, tuple(shape), tuple(moments), checksum)).encode(), digest_size=8).digest()
    return Summary(finite[0], finite[1], finite[2], finite[3], nan, above, below, 0, int.from_bytes(digest, "little"))
