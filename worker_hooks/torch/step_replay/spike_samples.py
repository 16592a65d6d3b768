"""Finds the samples behind a spike: those that stand out in the inputs, the outputs, their gradient or the loss."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.operator_info import OperatorInfo
from probe.worker_hooks.torch.reader import PLAIN_TYPES
from probe.worker_hooks.torch.step_replay.kept_arguments import KeptArguments
from probe.worker_hooks.torch.step_replay.kept_passes import KeptPass
from probe.worker_hooks.torch.step_replay.model_replay import ModelReplay
from probe.worker_hooks.torch.step_replay.modes import GuardMode
from probe.worker_hooks.torch.step_replay.origins import Inspector, floats_in

MIN_BATCH_SIZE = 3
# Over the median of the batch.
MIN_SIZE_FACTOR = 4.0
MIN_LOSS_FACTOR = 2.0


class Outliers(NamedTuple):
    """Samples, what they stand out in, and by how many times the median of their batch."""

    samples: tuple[int, ...]
    quantity: str
    factor: float


class _LossMode(GuardMode):
    """Keeps the loss of each row of a cross-entropy inside the model."""

    def __init__(self, inspector: Inspector) -> None:
        super().__init__(inspector)
        self.losses: list[torch.Tensor] = []

    def _run(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.name in ("aten.nll_loss_forward", "aten.nll_loss2d_forward"):
            scores, target, weight, _, ignored = args
            losses, _ = operator.function(scores, target, weight, 0, ignored)
            self.losses.append(losses.float().masked_fill(target == ignored, torch.nan))
        return super()._run(operator, args, kwargs)


def find_outliers(inspector: Inspector, kept: KeptPass, prepare: Callable[[KeptPass], ModelReplay]) -> Outliers | None:
    """The model is run again only if what has been kept does not tell. Raises what `ModelReplay` does."""
    if not isinstance(kept.arguments, KeptArguments):
        return None
    batch_size = kept.arguments.batch_size
    if batch_size is None or batch_size < MIN_BATCH_SIZE:
        return None
    inputs = [tensor.values for tensor in kept.arguments.tensors if kept.arguments.is_intact]
    for quantity, tensors in (("input", inputs), ("output's gradient", list(kept.gradients.values()))):
        if outliers := next(_by_size(quantity, tensors, batch_size), None):
            return outliers

    mode = _LossMode(inspector)
    in_outputs = prepare(kept).run_forward(mode, lambda outputs: next(_by_size("output", outputs, batch_size), None))
    with compat.unobserved():
        for losses in mode.losses:
            if losses.dim() and not len(losses) % batch_size:
                by_sample = losses.reshape(batch_size, -1).nanmean(1).nan_to_num()
                if outliers := _outliers("loss", by_sample, MIN_LOSS_FACTOR):
                    return outliers
    return in_outputs


def _by_size(quantity: str, tensors: Any, batch_size: int) -> Iterator[Outliers]:
    for tensor in floats_in(tensors):
        if type(tensor) not in PLAIN_TYPES or tensor.shape[:1] != (batch_size,) or tensor.itemsize == 1:
            continue
        with compat.unobserved():
            rows = tensor.reshape(batch_size, -1)
            # A mask or a flag says nothing by its size.
            if rows.shape[1] < 2 or not rows.isfinite().all():
                continue
            norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(rows.dtype, torch.float32))
            outliers = _outliers(quantity, norms, MIN_SIZE_FACTOR)
        if outliers:
            yield outliers


def _outliers(quantity: str, by_sample: torch.Tensor, min_factor: float) -> Outliers | None:
    median = float(by_sample.median())
    if not median > 0:
        return None
    factors = (by_sample / median).tolist()
    samples = tuple(index for index, factor in enumerate(factors) if factor >= max(min_factor, max(factors) / 4))
    return Outliers(samples, quantity, max(factors)) if samples else None
