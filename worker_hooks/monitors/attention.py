"""Attention's entropy, largest probability and largest logit, from Q and K, a block of scores at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.worker_hooks.monitors.arrays import Arrays

# An additive mask hides a key with this or less.
HIDDEN_BELOW = -1e4
# The logit of a hidden key.
_LOWEST = -3e38


class Scores(NamedTuple):
    """What one call of attention computes its scores from.

    `query` and `key` are in the layout b,h,s,d, and several heads of the query may share one of the key.
    """

    query: Any
    key: Any
    # Boolean or additive, and broadcast to b,h,s,s.
    mask: Any = None
    mask_hides: bool = False
    is_causal: bool = False
    scale: float | None = None


def to_bhsd(tensor: Any, layout: str) -> Any:
    """A query or key of the given layout as batch, head, sequence, dim."""
    if layout == "b,h,s,d":
        return with_four_dims(tensor)
    if layout == "s,b,h,d":
        tensor = tensor.swapaxes(0, 1)
    return tensor.swapaxes(1, 2)


def with_four_dims(tensor: Any) -> Any:
    """Add leading dims of size 1, or merge the leading dims into one."""
    shape = (1,) * (4 - len(tensor.shape)) + tuple(tensor.shape)
    return tensor.reshape(-1, *shape[-3:])


def measure(scores: Scores, arrays: Arrays) -> tuple[Any, Any]:
    """The `_softmax_sums` of all rows, and the largest logit. Both stay on the device."""
    xp = arrays.xp
    query = scores.query
    num_batches, num_heads, num_queries, head_dim = query.shape
    num_keys = scores.key.shape[2]
    rows_per_block = max(1, arrays.block_numel(query) // (num_heads * num_keys))
    positions = arrays.to_device_of(np.arange(max(num_queries, num_keys)), query)
    scale = scores.scale
    if scale is None:
        scale = head_dim**-0.5

    sums = 0
    largest = []
    for batch in range(num_batches):
        keys = arrays.widen(scores.key[batch % len(scores.key)]).swapaxes(1, 2)
        for start in range(0, num_queries, rows_per_block):
            rows = slice(start, min(start + rows_per_block, num_queries))
            num_visible = num_keys
            if scores.is_causal:
                num_visible = min(rows.stop, num_keys)
            block = arrays.widen(query[batch, :, rows]) * scale
            # The heads of the query that share a head of the key are multiplied with it together.
            logits = block.reshape(len(keys), -1, head_dim) @ keys[:, :, :num_visible]
            logits = logits.reshape(num_heads, -1, num_visible)
            if scores.mask is not None:
                mask = _mask_block(scores.mask, batch, rows, num_visible)
                logits = _apply_mask(logits, mask, scores.mask_hides, arrays)
            if scores.is_causal:
                logits = xp.where(positions[:num_visible] <= positions[rows, None], logits, _LOWEST)
            row_max = xp.amax(logits, -1)
            sums = sums + _softmax_sums(logits, row_max, arrays)
            largest.append(row_max.max())
    return sums, xp.stack(largest).max()


def metrics(sums: NDArray[Any], largest: NDArray[Any]) -> dict[str, float]:
    """From the results of `measure`. Entropies are in nats. A row that sees no key does not count."""
    num_rows, entropies, max_probabilities = sums.astype(np.float64)[:, sums[0] > 0]
    if not len(num_rows) or not np.isfinite(sums).all() or not math.isfinite(largest):
        return {}
    return {
        "entropy": entropies.sum() / num_rows.sum(),
        "min_head_entropy": (entropies / num_rows).min(),
        "max_softmax": max_probabilities.sum() / num_rows.sum(),
        "max_logit": float(largest),
    }


def _mask_block(mask: Any, batch: int, rows: slice, num_keys: int) -> Any:
    if mask.shape[2] <= 1:  # it is broadcast over the rows
        rows = slice(None)
    return mask[batch % len(mask), :, rows, :num_keys]


def _apply_mask(logits: Any, mask: Any, mask_hides: bool, arrays: Arrays) -> Any:
    dtype = str(mask.dtype)
    if "bool" in dtype or "int" in dtype:
        is_visible = (mask == 0) if mask_hides else (mask != 0)
        return arrays.xp.where(is_visible, logits, _LOWEST)
    mask = arrays.widen(mask)
    return arrays.xp.where(mask > HIDDEN_BELOW * 0.99, logits + mask, _LOWEST)


def _softmax_sums(logits: Any, row_max: Any, arrays: Arrays) -> Any:
    """By head, over the rows that see a key: their number, their entropies and their largest probabilities."""
    xp = arrays.xp
    # Far below the maximum, exp is slow, and adds nothing.
    shifted = (logits - row_max[..., None]).clip(-60, None)
    weights = xp.exp(shifted)
    total = weights.sum(-1)
    sees_key = row_max != _LOWEST
    entropy = xp.log(total) - (weights * shifted).sum(-1) / total
    return xp.stack([arrays.widen(sees_key), entropy * sees_key, sees_key / total]).sum(-1)
