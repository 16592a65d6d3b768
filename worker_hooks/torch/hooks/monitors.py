"""The monitors on torch's tensors. Attention is found at the dispatcher, however it was imported or called."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from probe.worker_hooks.monitors.arrays import Arrays
from probe.worker_hooks.monitors.sampler import MonitorSampler
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.modules import TorchModules
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.reader import PLAIN_TYPES, TorchReader, awaited_part, is_dtensor, local_part

_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1")
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_CPU_BLOCK_NUMEL = 1 << 17
_DEVICE_BLOCK_NUMEL = 1 << 24


def install(
    recorder: Recorder, reader: TorchReader, registry: TorchModuleRegistry, modules: TorchModules, patches: Patches
) -> None:
    """Show the monitors each module that is entered, and each attention and linear operator."""
    sampler = MonitorSampler(recorder, registry, arrays_of(reader), is_gathered_later=_is_fsdp_module)
    modules.on_enter(compat.never_compiled(lambda *entered: sampler.on_module(*entered)))
    patches.on_undo(sampler.unwrap_functions)

    if not compat.CAN_CALL_REPLACED_KERNELS:
        message = "this torch is too old to show the monitors the inputs of scaled_dot_product_attention"
        recorder.diagnostics.tell("monitors", f"{message}. Name a module or function in attention, or use torch 2.9")
        return

    def on_attention(*args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
        options = {"is_causal": arguments.get("is_causal", False), "scale": arguments.get("scale")}
        sampler.on_attention(arguments["query"], arguments["key"], arguments.get("attn_mask"), **options)

    def on_linear(_: Any, weight: Any, *rest: Any) -> None:
        sampler.on_linear(weight)

    def call_before(operator: Any, listener: Callable[..., None], key: str) -> None:
        original = torch.library.get_kernel(operator, key)

        @compat.never_compiled
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if sampler.is_due and not recorder.context.is_isolated and not compat.is_in_backward():
                listener(*args, **kwargs)
            return original.call_boxed(keys, *args, **kwargs)

        library.impl(operator, kernel, key, with_keyset=True, allow_override=True)

    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(lambda: compat.remove_kernels(library))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch_npu has kernels of its own there, which ours call
        for key in _DISPATCH_KEYS:
            call_before(torch.ops.aten.scaled_dot_product_attention.default, on_attention, key)
            call_before(torch.ops.aten.linear.default, on_linear, key)


def _is_fsdp_module(module: Any) -> bool:
    return any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__)


def arrays_of(reader: TorchReader) -> Arrays:
    """The array operations that the monitors need, for torch's tensors."""

    def values(tensor: Any) -> tuple[torch.Tensor, int | None] | None:
        if not isinstance(tensor, torch.Tensor) or awaited_part(tensor) is not None:
            return None
        local = local_part(tensor)
        if type(local) not in PLAIN_TYPES or not reader.is_plain(local) or not local.numel():
            return None
        if is_dtensor(tensor):
            return local.detach(), reader.placements.of(tensor).number
        return local.detach(), None

    @contextlib.contextmanager
    def unobserved(tensor: Any) -> Iterator[None]:
        with compat.unobserved(), compat.without_autocast():
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "npu":
                with reader.devices.preserving_overflow_flag(tensor.device):
                    yield
            else:
                yield

    return Arrays(
        xp=torch,
        values=values,
        widen=_widen,
        to_device_of=_to_device_of,
        to_host=reader.to_array,
        block_numel=_block_numel,
        unobserved=unobserved,
        is_traced=torch.compiler.is_compiling,
    )


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float64:
        return tensor
    return tensor.float()


def _to_device_of(array: np.ndarray[Any, Any], other: torch.Tensor) -> torch.Tensor:
    tensor = torch.from_numpy(array).to(other.device, non_blocking=True)
    if other.dtype == torch.float64 and tensor.is_floating_point():
        return tensor.double()
    return tensor


def _block_numel(tensor: torch.Tensor) -> int:
    return _CPU_BLOCK_NUMEL if tensor.is_cpu else _DEVICE_BLOCK_NUMEL
