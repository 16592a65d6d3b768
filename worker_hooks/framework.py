"""The supported frameworks: how one is chosen and loaded, and the types in which it describes tensors and ranks."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from probe.utils.errors import ProbeError
from probe.worker_hooks.config import Capture

FRAMEWORKS = ("torch", "mindspore")
# Packages that run PyTorch code on MindSpore. They may be imported under the name `torch`.
TORCH_LAYERS = ("msadapter", "mindtorch")
# A back end must not give up before probe has diagnosed the hang.
BACKEND_MARGIN_S = 120


class TensorMeta(NamedTuple):
    """The columns of a record that say what a tensor is, rather than what it holds."""

    dtype: str
    shape: tuple[int, ...] | None
    device: str
    placement: int | None = None
    global_positions: bool = False
    unread: str | None = None


# What a tensor is, and its packed `Statistics`. It is a plain tuple, since one is made for each tensor.
TensorStats = tuple[TensorMeta, bytes]


class Split(NamedTuple):
    """A plain tensor is one `piece` of a whole that is cut evenly along `dim`, with a piece on each of `ranks`."""

    dim: int
    piece: int
    ranks: range


class Reader(Protocol):
    """Looks at a framework's tensors, and leaves no trace in the framework."""

    tensor_type: type

    def read(self, tensor: Any) -> TensorStats:
        """The statistics of a tensor on a device may be a `StatsFuture`."""

    def read_piece(self, tensor: Any, split: Split) -> TensorStats:
        """With the positions that its elements have in the whole."""

    def read_now(self, tensor: Any) -> TensorStats:
        """Waits for the device if it must."""

    def read_scalar(self, tensor: Any) -> TensorStats:
        """Of a local tensor with one real element, as exactly as its device allows. It never waits."""

    def local_part(self, tensor: Any) -> Any:
        """This rank's shard of a distributed tensor, and any other tensor itself."""

    def describe(self, tensor: Any, unread: str) -> TensorMeta:
        """Without a look at the values. `unread` says why."""

    def requires_grad(self, tensor: Any) -> bool | None:
        """None if the framework's tensors don't tell."""

    def storage_id(self, tensor: Any) -> int:
        """The same for tensors that share their memory, or 0 if that is unknown."""

    def to_array(self, tensor: Any) -> NDArray[Any]:
        """A copy of a readable tensor on the host."""

    def to_array_later(self, tensor: Any, on_arrival: Callable[[NDArray[Any]], object]) -> bool:
        """As `to_array`, without waiting for a device. Returns False, and does nothing, where that can't be done."""

    def describe_value(self, value: Any) -> tuple[str, Any] | None:
        """The kind and JSON value of a framework's own type of argument, such as a dtype."""

    def random_state(self) -> dict[str, Any]:
        """By generator, the state of the framework's default ones."""


class RankInfo(NamedTuple):
    """A process's rank in its default process group."""

    rank: int
    world_size: int
    # Common to the ranks of this default process group, and to no others.
    group_token: str | None = None


class Rendezvous(NamedTuple):
    """Where launched ranks find each other: in a file if they share a host, or else at rank 0's socket."""

    host: str
    port: int
    file: str | None
    # Rank 0's descriptor of the socket.
    listener: int | None = None


def in_use() -> str:
    """The first framework that is imported, or else the first that is installed."""
    if any(name in sys.modules for name in TORCH_LAYERS):
        return "mindspore"
    for name in FRAMEWORKS:
        if name in sys.modules:
            return name
    for name in FRAMEWORKS:
        if importlib.util.find_spec(name):
            return name
    return FRAMEWORKS[0]


def is_scheduler() -> bool:
    """msrun runs the script in one more process than there are ranks."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def check_task(framework: str, capture: Capture) -> None:
    """Raises ProbeError if the task can't be done here."""
    if capture.task != "kernel" or framework != "torch":
        return
    if importlib.util.find_spec("torch_npu") is None:
        raise ProbeError('task="kernel" is for Ascend NPUs and the graphs of MindSpore. Here, use level="op".')
    if not capture.include:
        raise ProbeError('task="kernel" dumps chosen operators. Name one in include, as in include="npu_rms_norm".')


def check_installed(framework: str) -> None:
    """Raises ProbeError, with the command that installs the framework."""
    if importlib.util.find_spec(framework) is None:
        raise ProbeError(f"{framework} is not installed. Run: pip install 'rankprobe[{framework}]'")


def check_device(framework: str, device: str) -> None:
    """Raises ProbeError if the framework can't run on this kind of device."""
    if (framework, device) == ("torch", "npu") and importlib.util.find_spec("torch_npu") is None:
        raise ProbeError("torch_npu is not installed. With Ascend's CANN in place, run: pip install 'rankprobe[npu]'")
    if (framework, device) == ("mindspore", "cuda"):
        raise ProbeError('MindSpore is built for Ascend and the CPU. Use device="npu" or "cpu".')


def load(framework: str, part: str) -> Any:
    """One module of a framework's adapter. This is where the framework gets imported."""
    check_installed(framework)
    return importlib.import_module(f"{__package__}.{framework}.{part}")
