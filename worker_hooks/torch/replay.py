"""Runs a recorded operator again. Nothing in a run is ever executed as code: it only names a built-in operator."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probe.storage.errors import ProbeError

from ..kernels.statistics import Statistics
from ..values import Walker
from .reader import TorchReader

# The built-in operators that touch files or the terminal.
_FORBIDDEN = ("from_file", "save", "_print", "warn")
_NAMED_TYPES = {"dtype": torch.dtype, "memory_format": torch.memory_format, "layout": torch.layout}


def has_device(device: str) -> bool:
    kind = device.partition(":")[0]
    return kind == "cpu" or (kind in ("cuda", "npu") and hasattr(torch, kind) and getattr(torch, kind).is_available())


def run_operator(
    name: str, arguments: dict[str, Any], arrays: dict[str, NDArray[Any]], device: str, *, in_float64: bool
) -> list[Statistics]:
    """The statistics of what the operator returns or writes."""
    namespace, _, short = name.partition(".")
    is_known = f"{namespace}::{short}" in {each.partition(".")[0] for each in torch._C._dispatch_get_all_op_names()}
    if not is_known or short in _FORBIDDEN or namespace in ("c10d", "_c10d_functional") or not arrays:
        raise ProbeError(f"{name} can't be replayed here: only torch's own operators on tensors can.")
    device = device.partition(":")[0]
    tensors = {slot: _to_tensor(array, device, in_float64) for slot, array in arrays.items()}

    def build(value: Any, slot: str) -> Any:
        if isinstance(value, list):
            return [build(item, f"{slot}.{index}".lstrip(".")) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        kind, content = value.get("$"), value.get("value", "")
        if kind == "tensor" and slot in tensors:
            return tensors[slot]
        if kind in _NAMED_TYPES and isinstance(found := vars(torch).get(content), _NAMED_TYPES[kind]):
            return torch.float64 if in_float64 and getattr(found, "is_floating_point", False) else found
        if kind in ("float", "complex", "size", "device"):
            return {"float": float, "complex": complex, "size": list, "device": lambda _: torch.device(device)}[kind](
                content
            )  # type: ignore[operator]
        raise ProbeError(f"{name} can't be replayed: its argument {slot} was not saved.")

    args = build(arguments["args"], "")
    kwargs = {key: build(value, key) for key, value in arguments.get("kwargs", {}).items()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            result = getattr(getattr(torch.ops, namespace), short)(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        how = " in float64" * in_float64
        raise ProbeError(f"{name} can't be replayed on {device}{how}: {str(error).splitlines()[0]}") from None
    reader = TorchReader()
    found = Walker(reader).value(args[0] if result is None else result)[0]
    return [Statistics.unpack(reader.read(tensor)[1]) for _, tensor in found]


def _to_tensor(array: NDArray[Any], device: str, in_float64: bool) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    tensor = raw.view(dtype).reshape(array.shape) if array.size else torch.empty(array.shape, dtype=dtype)
    if in_float64 and (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return tensor.to(device)
