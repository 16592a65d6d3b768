"""Runs a recorded operator again. Nothing in a run is ever executed as code: it only names an operator."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probe.utils.errors import ProbeError
from probe.worker_hooks.capture.pytree import PytreeWalker
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.self_check.judge import CannotRunError, Judge
from probe.worker_hooks.torch.arguments import tensors_in
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.replay.isolated_runner import Replayable, to_tensor

NUM_REPEATS = 20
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
    operator, (args, kwargs) = _find(name, arrays), _rebuild(name, arguments, arrays, device, in_float64)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            result = operator(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        how = " in float64" * in_float64
        raise ProbeError(f"{name} can't be replayed on {device}{how}: {str(error).splitlines()[0]}") from None
    reader = TorchReader()
    found = PytreeWalker(reader).value(args[0] if result is None else result)[0]
    return [Statistics.unpack(reader.read(tensor)[1]) for _, tensor in found]


def check_again(name: str, arguments: dict[str, Any], arrays: dict[str, NDArray[Any]], device: str) -> dict[str, Any]:
    """By check: its fault, None if it passed, or why it could not be made."""
    operator, call = _find(name, arrays), _rebuild(name, arguments, arrays, device, False)
    for tensor in tensors_in(call):
        tensor.requires_grad_(tensor.is_floating_point())
    subject = Replayable(name, operator, call, TorchReader())
    subject.results_of = lambda output, given: tensors_in(given[0][0] if output is None else output)
    subject.keep_random_state()
    judge = Judge(subject)
    found: dict[str, Any] = {}
    checks = {
        "repeat": lambda: next(
            filter(None, (judge.repeat(subject.run(subject.inputs), is_random=False) for _ in range(NUM_REPEATS))), None
        ),
        "oracle": lambda: judge.accuracy(subject.run(subject.inputs)),
        "gradient": judge.gradient,
    }
    for check in list(checks)[: 2 if name.startswith("aten.") else None]:
        try:
            with np.errstate(all="ignore"):
                found[check] = checks[check]()
        except CannotRunError as reason:
            found[check] = str(reason).partition("\n")[0]
    return found


def _find(name: str, arrays: dict[str, NDArray[Any]]) -> Any:
    namespace, _, short = name.partition(".")
    functions = {
        each.__name__: each
        for each in torch.autograd.Function.__subclasses__()
        if not each.__module__.startswith("torch.")
    }
    if namespace == "function" and short in functions:
        return functions[short].apply
    is_known = f"{namespace}::{short}" in {each.partition(".")[0] for each in torch._C._dispatch_get_all_op_names()}
    if not is_known or short in _FORBIDDEN or namespace in ("c10d", "_c10d_functional") or not arrays:
        raise ProbeError(
            f"{name} can't be replayed here: only torch's own operators on tensors can, "
            "and those of a module that is given with --import."
        )
    return getattr(getattr(torch.ops, namespace), short)


def _rebuild(
    name: str, arguments: dict[str, Any], arrays: dict[str, NDArray[Any]], device: str, in_float64: bool
) -> tuple[list[Any], dict[str, Any]]:
    device = device.partition(":")[0]
    tensors = {
        slot: _widened(to_tensor(array, torch.device("cpu")), in_float64).to(device) for slot, array in arrays.items()
    }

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

    return build(arguments["args"], ""), {key: build(value, key) for key, value in arguments.get("kwargs", {}).items()}


def _widened(tensor: torch.Tensor, in_float64: bool) -> torch.Tensor:
    if in_float64 and (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return tensor
