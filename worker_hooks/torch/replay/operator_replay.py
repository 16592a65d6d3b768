"""Runs a recorded operator again. Nothing in a run is ever executed as code: it only names an operator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probe.utils.errors import ProbeError
from probe.worker_hooks.capture.pytree import PytreeWalker
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.self_check.judge import CannotRunError, Fault, Judge
from probe.worker_hooks.torch.arguments import tensors_in
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.replay.replayable import Replayable, to_tensor

NUM_REPEATS = 20
# The built-in operators that touch files or the terminal.
_FORBIDDEN = ("from_file", "save", "_print", "warn")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
_NAMED_TYPES = {"dtype": torch.dtype, "memory_format": torch.memory_format, "layout": torch.layout}
_CONSTRUCTORS: dict[str, Callable[[Any], Any]] = {"float": float, "complex": complex, "size": list}


def has_device(device: str) -> bool:
    """Whether this machine has the kind of device that a record names."""
    kind = device.partition(":")[0]
    if kind == "cpu":
        return True
    return kind in ("cuda", "npu") and hasattr(torch, kind) and getattr(torch, kind).is_available()


def run_operator(
    name: str, arguments: dict[str, Any], arrays: dict[str, NDArray[Any]], device: str, *, in_float64: bool
) -> list[Statistics]:
    """The statistics of what the operator returns or writes. `arrays` holds its saved tensors, by slot."""
    operator = _find_operator(name, arrays)
    args, kwargs = _rebuild_arguments(name, arguments, arrays, device, in_float64=in_float64)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = operator(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        where = f"{device} in float64" if in_float64 else device
        raise ProbeError(f"{name} can't be replayed on {where}: {str(error).splitlines()[0]}") from None
    reader = TorchReader()
    found = PytreeWalker(reader).value(_result(output, args))[0]
    return [Statistics.unpack(reader.read(tensor)[1]) for _, tensor in found]


def check_again(name: str, arguments: dict[str, Any], arrays: dict[str, NDArray[Any]], device: str) -> dict[str, Any]:
    """Repeat the self-check of a saved call. By check: its fault, None if it passed, or why it could not be made."""
    operator = _find_operator(name, arrays)
    rebuilt = _rebuild_arguments(name, arguments, arrays, device, in_float64=False)
    for tensor in tensors_in(rebuilt):
        tensor.requires_grad_(tensor.is_floating_point())
    subject = Replayable(name, operator, rebuilt, TorchReader())
    subject.results_of = lambda output, given: tensors_in(_result(output, given[0]))
    subject.save_random_state()
    judge = Judge(subject)

    def check_repeats() -> Fault | None:
        for _ in range(NUM_REPEATS):
            fault = judge.repeat(subject.run(subject.inputs), is_random=False)
            if fault:
                return fault
        return None

    outcomes = {
        "repeat": _outcome(check_repeats),
        "oracle": _outcome(lambda: judge.accuracy(subject.run(subject.inputs))),
    }
    if not name.startswith("aten."):
        outcomes["gradient"] = _outcome(judge.gradient)
    return outcomes


def _outcome(check: Callable[[], Fault | None]) -> Fault | str | None:
    try:
        with np.errstate(all="ignore"):
            return check()
    except CannotRunError as reason:
        return str(reason).partition("\n")[0]


def _result(output: Any, args: list[Any]) -> Any:
    """An operator that returns nothing writes to its first argument."""
    if output is None:
        return args[0]
    return output


def _find_operator(name: str, arrays: dict[str, NDArray[Any]]) -> Any:
    namespace, _, short_name = name.partition(".")
    if namespace == "function":
        for function in reversed(torch.autograd.Function.__subclasses__()):  # the latest of a name wins
            if function.__name__ == short_name and not function.__module__.startswith("torch."):
                return function.apply
    registered = {overload.partition(".")[0] for overload in torch._C._dispatch_get_all_op_names()}
    is_forbidden = short_name in _FORBIDDEN or namespace in _COLLECTIVE_NAMESPACES
    if f"{namespace}::{short_name}" not in registered or is_forbidden or not arrays:
        raise ProbeError(
            f"{name} can't be replayed here: only torch's own operators on tensors can, "
            "and those of a module that is given with --import."
        )
    return getattr(getattr(torch.ops, namespace), short_name)


def _rebuild_arguments(
    name: str, arguments: dict[str, Any], arrays: dict[str, NDArray[Any]], device: str, *, in_float64: bool
) -> tuple[list[Any], dict[str, Any]]:
    """A call's args and kwargs, from their JSON description and its saved tensors."""
    device = device.partition(":")[0]
    tensors = {}
    for slot, array in arrays.items():
        tensor = to_tensor(array, torch.device("cpu"))
        if in_float64:
            tensor = _in_double_precision(tensor)
        tensors[slot] = tensor.to(device)

    def build(value: Any, slot: str) -> Any:
        if isinstance(value, list):
            return [build(item, f"{slot}.{index}".lstrip(".")) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        kind = value.get("$")
        content = value.get("value", "")
        if kind == "tensor" and slot in tensors:
            return tensors[slot]
        if kind == "device":
            return torch.device(device)
        if kind in _CONSTRUCTORS:
            return _CONSTRUCTORS[kind](content)
        if kind in _NAMED_TYPES:
            entry = vars(torch).get(content)
            if isinstance(entry, _NAMED_TYPES[kind]):
                if in_float64 and isinstance(entry, torch.dtype) and entry.is_floating_point:
                    return torch.float64
                return entry
        raise ProbeError(f"{name} can't be replayed: its argument {slot} was not saved.")

    args = build(arguments["args"], "")
    kwargs = {key: build(value, key) for key, value in arguments.get("kwargs", {}).items()}
    return args, kwargs


def _in_double_precision(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if tensor.is_floating_point():
        return tensor.to(torch.float64)
    return tensor
