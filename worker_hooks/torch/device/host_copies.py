"""Copies of a device's tensors in pinned memory, which the host reads once their page has arrived."""

from collections import defaultdict
from collections.abc import Callable

import torch

# Gets the copy. It must not keep it, since pinned memory may not be freed at just any time.
OnArrival = Callable[[torch.Tensor], object]
_Group = list[tuple[torch.Tensor, OnArrival]]

# Tensors that wait for a shared launch are joined on the device, up to this size.
MAX_JOINED_BYTES = 128 << 20


class HostCopies:
    """Those of one stream. Its methods enqueue work on the current one, and none makes the host wait."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self._queued: _Group = []
        self._sent: _Group = []

    def __bool__(self) -> bool:
        """Whether any has yet to be handed on."""
        return bool(self._queued or self._sent)

    def send(self, tensor: torch.Tensor, on_arrival: OnArrival) -> None:
        self._sent.append((to_host(tensor), on_arrival))
        self.num_bytes += tensor.nbytes

    def queue(self, tensor: torch.Tensor, on_arrival: OnArrival) -> None:
        """Leave it for `send_queued`. Nothing may write to it until then."""
        self._queued.append((tensor, on_arrival))
        self.num_bytes += tensor.nbytes

    def send_queued(self) -> None:
        """Two launches for each group: one joins the tensors, and one copies them."""
        for group in _groups(self._queued):
            flat = [tensor.reshape(-1) for tensor, _ in group]
            joined = to_host(torch.cat(flat) if len(flat) > 1 else flat[0])
            parts = joined.split([part.numel() for part in flat])
            for part, (tensor, on_arrival) in zip(parts, group, strict=True):
                self._sent.append((part.view(tensor.shape), on_arrival))
        self._queued = []

    def deliver(self) -> None:
        try:
            for copy, on_arrival in self._sent:
                on_arrival(copy)
        finally:
            self.clear()

    def clear(self) -> None:
        self._queued = []
        self._sent = []


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Enqueue a copy into pinned memory, which does not make the host wait."""
    is_pinned = tensor.device.type != "cpu"
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)
    return copy.copy_(tensor, non_blocking=True)


def _groups(queued: _Group) -> list[_Group]:
    """Each has one dtype, and is one tensor or at most `MAX_JOINED_BYTES`."""
    groups: list[_Group] = []
    open_groups: dict[torch.dtype, _Group] = {}
    num_bytes: dict[torch.dtype, int] = defaultdict(int)
    for tensor, on_arrival in sorted(queued, key=lambda pair: pair[0].nbytes):
        dtype = tensor.dtype
        if dtype not in open_groups or num_bytes[dtype] + tensor.nbytes > MAX_JOINED_BYTES:
            open_groups[dtype] = []
            groups.append(open_groups[dtype])
            num_bytes[dtype] = 0
        open_groups[dtype].append((tensor, on_arrival))
        num_bytes[dtype] += tensor.nbytes
    return groups
