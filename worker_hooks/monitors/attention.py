"""Attention's entropy, largest probability and largest logit, from Q and K, a block of scores at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.worker_hooks.monitors.arrays import Arrays

# An additive mask hides a key with this or less.
HIDDEN_BELOW = -1e4
_LOWEST = -3e38


class Scores(NamedTuple):
    """`query` and `key` are in the layout b,h,s,d, and several heads of the query may share one of the key."""

    query: Any
    key: Any
    # Boolean or additive, and broadcast to b,h,s,s.
    mask: Any = None
    mask_hides: bool = False
    is_causal: bool = False
    scale: float | None = None


def in_order(tensor: Any, layout: str) -> Any:
    if layout == "b,h,s,d":
        return with_four_dims(tensor)
    return (tensor.swapaxes(0, 1) if layout == "s,b,h,d" else tensor).swapaxes(1, 2)


def with_four_dims(tensor: Any) -> Any:
    shape = (1,) * (4 - len(tensor.shape)) + tuple(tensor.shape)
    return tensor.reshape(-1, *shape[-3:])


def measure(scores: Scores, arrays: Arrays) -> tuple[Any, Any]:
    """By head, the sums of rows, entropies and largest probabilities. And the largest logit."""
    xp, (query, key, mask, mask_hides, is_causal, scale) = arrays.xp, scores
    (num_batches, num_heads, num_queries, width), num_keys = query.shape, key.shape[2]
    length = max(1, arrays.block_numel(query) // (num_heads * num_keys))
    positions = arrays.beside(np.arange(max(num_queries, num_keys)), query)
    sums, largest = 0, []
    for batch in range(num_batches):
        keys = arrays.widen(key[batch % len(key)]).swapaxes(1, 2)
        for start in range(0, num_queries, length):
            rows = slice(start, min(start + length, num_queries))
            end = min(rows.stop, num_keys) if is_causal else num_keys
            block = arrays.widen(query[batch, :, rows]) * (width**-0.5 if scale is None else scale)
            logits = (block.reshape(len(keys), -1, width) @ keys[:, :, :end]).reshape(num_heads, -1, end)
            if mask is not None:
                part = mask[batch % len(mask), :, rows if mask.shape[2] > 1 else slice(None), :end]
                if "bool" in str(part.dtype) or "int" in str(part.dtype):
                    logits = xp.where((part == 0) if mask_hides else (part != 0), logits, _LOWEST)
                else:
                    part = arrays.widen(part)
                    logits = xp.where(part > HIDDEN_BELOW * 0.99, logits + part, _LOWEST)
            if is_causal:
                logits = xp.where(positions[:end] <= positions[rows, None], logits, _LOWEST)
            top = xp.amax(logits, -1)
            # Far below the top, exp is slow, and adds nothing.
            shifted = (logits - top[..., None]).clip(-60, None)
            weights = xp.exp(shifted)
            total, is_seen = weights.sum(-1), top != _LOWEST
            entropy = xp.log(total) - (weights * shifted).sum(-1) / total
            sums = sums + xp.stack([arrays.widen(is_seen), entropy * is_seen, is_seen / total]).sum(-1)
            largest.append(top.max())
    return sums, xp.stack(largest).max()


def figures(sums: NDArray[Any], largest: NDArray[Any]) -> dict[str, float]:
    """Entropies are in nats. A row that sees no key does not count."""
    num_rows, entropies, tops = sums.astype(np.float64)[:, sums[0] > 0]
    if not len(num_rows) or not np.isfinite(sums).all() or not math.isfinite(largest):
        return {}
    return {
        "entropy": entropies.sum() / num_rows.sum(),
        "min_head_entropy": (entropies / num_rows).min(),
        "max_softmax": tops.sum() / num_rows.sum(),
        "max_logit": float(largest),
    }
