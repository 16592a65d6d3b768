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

_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1")
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def install(
    recorder: Recorder, reader: TorchReader, names: TorchModuleRegistry, modules: TorchModules, patches: Patches
) -> None:
    watch = MonitorSampler(recorder, names, arrays_of(reader), is_gathered_later=_is_fsdp_module)
    modules.on_enter(compat.never_compiled(lambda *entered: watch.on_module(*entered)))
    patches.on_undo(watch.unwrap_functions)

    def on_attention(*args: Any, **kwargs: Any) -> None:
        given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
        options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale")}
        watch.on_attention(given["query"], given["key"], given.get("attn_mask"), **options)

    def before(operator: Any, look: Callable[..., None], key: str) -> None:
        original = torch.library.get_kernel(operator, key)

        @compat.never_compiled
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if watch.is_due and not recorder.context.is_isolated and not compat.is_in_backward():
                look(*args, **kwargs)
            return original.call_boxed(keys, *args, **kwargs)

        library.impl(operator, kernel, key, with_keyset=True, allow_override=True)

    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(lambda: compat.remove_kernels(library))
    with warnings.catch_warnings(action="ignore"):  # torch_npu has kernels of its own there, which ours call
        for key in _KEYS:
            before(torch.ops.aten.scaled_dot_product_attention.default, on_attention, key)
            before(torch.ops.aten.linear.default, lambda _, weight, *rest: watch.on_linear(weight), key)


def _is_fsdp_module(module: Any) -> bool:
    return any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__)


def arrays_of(reader: TorchReader) -> Arrays:
    def values(tensor: Any) -> tuple[torch.Tensor, int | None] | None:
        if not isinstance(tensor, torch.Tensor) or awaited_part(tensor) is not None:
            return None
        local = local_part(tensor)
        if type(local) not in PLAIN_TYPES or not reader.is_plain(local) or not local.numel():
            return None
        return local.detach(), reader.placements.of(tensor).number if is_dtensor(tensor) else None

    @contextlib.contextmanager
    def unobserved(tensor: Any) -> Iterator[None]:
        with compat.unobserved(), compat.without_autocast():
            is_on_npu = isinstance(tensor, torch.Tensor) and tensor.device.type == "npu"
            with reader.devices.shielded(tensor.device) if is_on_npu else contextlib.nullcontext():
                yield

    def beside(array: np.ndarray[Any, Any], other: torch.Tensor) -> torch.Tensor:
        tensor = torch.from_numpy(array).to(other.device, non_blocking=True)
        return tensor.double() if other.dtype == torch.float64 and tensor.is_floating_point() else tensor

    return Arrays(
        xp=torch,
        values=values,
        widen=lambda tensor: tensor if tensor.dtype == torch.float64 else tensor.float(),
        beside=beside,
        to_host=reader.to_array,
        block_numel=lambda tensor: 1 << 17 if tensor.is_cpu else 1 << 24,
        unobserved=unobserved,
        is_traced=torch.compiler.is_compiling,
    )
