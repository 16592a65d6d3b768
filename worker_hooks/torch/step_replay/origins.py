"""What a replay has found out about a non-finite value, and how it looks at tensors."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from probe.storage.events import LayerTensor, ReplayCause, ReplayOutcome, ReplayPart
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.arguments import tensors_in, written_by
from probe.worker_hooks.torch.reader import TorchReader, dtype_name, local_part
from probe.worker_hooks.torch.step_replay.line_tracer import Position

MAX_SAMPLES = 64


class Fingerprint(NamedTuple):
    """Is equal for tensors with the same bits in the same order, whatever their shapes."""

    dtype: str | None
    numel: int
    hash: int


class Values(NamedTuple):
    """What a tensor held."""

    statistics: Statistics = Statistics()
    dtype: str | None = None
    numel: int = 0

    @property
    def is_broken(self) -> bool:
        """Whether it holds more than the -inf of a mask."""
        return bool(self.statistics.num_nan or self.statistics.num_pos_inf)

    @property
    def is_finite(self) -> bool:
        return not self.is_broken and not self.statistics.num_neg_inf

    @property
    def is_damaged(self) -> bool:
        """In float16 a -inf counts too, since it is more often an overflow than a mask."""
        return self.is_broken or (self.dtype == "float16" and not self.is_finite)

    @property
    def is_read(self) -> bool:
        return not self.is_finite or not math.isnan(self.statistics.min)

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.dtype, self.numel, self.statistics.hash)


class OperatorCall(NamedTuple):
    """With the arguments as they were before it ran."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Origin:
    """Where a non-finite value first appeared. The fields are those of `events.Replay`."""

    outcome: ReplayOutcome
    part: ReplayPart
    cause: ReplayCause | None = None
    reason: str | None = None
    operator: str | None = None
    node: str | None = None
    module: str | None = None
    position: Position = field(default_factory=Position)
    may_be_earlier: bool = False
    values: Values = field(default_factory=Values)
    inputs: list[Values] = field(default_factory=list)
    # None until the value has been in a tensor whose first dim is the batch.
    samples: tuple[int, ...] | None = None
    call: OperatorCall | None = None
    # It is a -inf that was put there on purpose.
    is_mask: bool = False
    last_finite: LayerTensor | None = None
    first_nonfinite: LayerTensor | None = None

    @property
    def is_made_here(self) -> bool:
        return self.outcome in ("operator", "before")


class Inspector:
    """Reads tensors at once, whatever device they are on."""

    def __init__(self, reader: TorchReader) -> None:
        self.storage_id = reader.storage_id
        self._reader = reader

    def values(self, tensor: torch.Tensor) -> Values:
        meta, packed = self._reader.read_now(tensor)
        return Values(Statistics.unpack(packed), dtype_name(tensor.dtype), math.prod(meta.shape or ()))

    def are_finite(self, tensors: Any) -> bool:
        return all(self.values(tensor).is_finite for tensor in floats_in(tensors))

    def is_any_damaged(self, tensors: Any) -> bool:
        return any(self.values(tensor).is_damaged for tensor in floats_in(tensors))

    def bad_samples(self, tensor: torch.Tensor, batch_size: int | None) -> tuple[int, ...] | None:
        """None if its first dim is not the batch. Empty if no sample stands out."""
        with compat.unobserved():
            local = local_part(tensor)
            if not self._reader.is_plain(local) or local.shape[:1] != (batch_size,) or local.itemsize == 1:
                return None
            is_bad = local.isnan() | (local == math.inf) if local.is_floating_point() else ~local.isfinite()
            if not is_bad.any():
                is_bad = ~local.isfinite()
            samples = is_bad.reshape(len(local), -1).any(1).nonzero().flatten().tolist()
        if len(samples) == batch_size or len(samples) > MAX_SAMPLES:
            return ()
        return tuple(samples)

    def is_finite_in_float32(self, call: OperatorCall) -> bool:
        """False too if the operator had no lower precision, or does not take float32."""
        arguments = (call.args, call.kwargs)
        if not has_low_precision(arguments):
            return False
        try:
            with compat.unobserved(), compat.without_autocast():
                args, kwargs = tree_map(_copy_in_float32, arguments)
                output = call.operator(*args, **kwargs)
                return self.are_finite(output if output is not None else written_by(call.operator, (args, kwargs)))
        except RuntimeError:
            return False


def floats_in(value: Any) -> list[torch.Tensor]:
    """The tensors in a nest that can hold a NaN."""
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point() or tensor.is_complex()]


def has_low_precision(arguments: Any) -> bool:
    return any(map(is_low_precision, torch.utils._pytree.tree_leaves(arguments)))


def is_low_precision(value: Any) -> bool:
    """Of a tensor or a dtype."""
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < torch.float32.itemsize


def in_float32(value: Any) -> Any:
    """A tensor or a dtype of low precision, widened. Anything else stays as it is."""
    if not is_low_precision(value):
        return value
    return value.float() if isinstance(value, torch.Tensor) else torch.float32


def _copy_in_float32(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not is_low_precision(value):
        return value.clone()
    return in_float32(value)
