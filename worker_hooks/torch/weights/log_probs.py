"""Sums up the gap between a trainer's and a rollout engine's log-probabilities, on their own device."""

from typing import Any

import torch

from probe.storage.weights import entries

# Past this, `exp` would drown all other tokens.
MAX_GAP_IN_KL = 20.0


class BadArguments(Exception):
    """Says what is wrong with them, and the fix."""


def summary(trainer: Any, rollout: Any, mask: Any) -> torch.Tensor:
    """The numbers that `entry` takes."""
    ours = _tensor("trainer", trainer, None)
    theirs = _tensor("rollout", rollout, ours)
    counted = torch.ones_like(ours, dtype=torch.bool) if mask is None else _tensor("mask", mask, ours) != 0
    is_finite = ours.isfinite() & theirs.isfinite()
    valid = counted & is_finite
    gap = (ours - theirs).where(valid, 0)
    bounded = gap.clamp(-MAX_GAP_IN_KL, MAX_GAP_IN_KL)
    both_valid = valid[..., 1:] & valid[..., :-1]
    return torch.stack(
        [
            valid.sum().float(),
            (counted & ~is_finite).sum().float(),
            _mean(ours, valid),
            _mean(theirs, valid),
            _mean(gap.abs(), valid),
            gap.abs().max(),
            _mean(bounded.expm1() - bounded, valid),
            _mean((ours[..., :-1] - theirs[..., 1:]).abs(), both_valid),
            _mean((ours[..., 1:] - theirs[..., :-1]).abs(), both_valid),
        ]
    )


def entry(numbers: list[float], time_ns: int, source: str | None) -> entries.LogProbs:
    # JSON has no infinity, which a sum of huge values may be.
    largest = torch.finfo(torch.float32).max
    bounded = [max(-largest, min(largest, number)) for number in numbers]
    num_tokens, num_nonfinite, trainer_mean, rollout_mean, mean_gap, max_gap, kl, left, right = bounded
    return entries.LogProbs(
        time_ns=time_ns,
        source=source,
        num_tokens=int(num_tokens),
        num_nonfinite=int(num_nonfinite),
        trainer_mean=trainer_mean,
        rollout_mean=rollout_mean,
        mean_gap=mean_gap,
        max_gap=max_gap,
        kl=kl,
        shifted_gaps=(left, right),
    )


def _tensor(name: str, value: Any, like: torch.Tensor | None) -> torch.Tensor:
    try:
        tensor = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise BadArguments(f"{name} is no tensor or array. Pad sequences to one length, and give a mask") from None
    if tensor.is_nested:
        tensor = tensor.values()
    if not tensor.numel():
        raise BadArguments(f"{name} is empty. Give one number for each sampled token")
    tensor = torch.atleast_1d(tensor).float()
    if like is None:
        return tensor
    if tensor.shape != like.shape:
        shapes = f"{name} has the shape {tuple(tensor.shape)}, and trainer {tuple(like.shape)}"
        raise BadArguments(f"{shapes}. Give one number for each sampled token in all of them")
    return tensor.to(like.device, non_blocking=not like.is_cpu)


def _mean(values: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    return values.where(valid, 0).sum() / valid.sum().clamp(min=1)
