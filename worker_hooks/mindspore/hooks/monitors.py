"""The monitors on MindSpore's tensors. They compute in numpy, on the tensor's own memory or on a copy from the NPU."""

import contextlib
from typing import Any

import numpy as np

from probe.storage.tensors import numpy_dtype
from probe.worker_hooks.config import Attention
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.module_registry import MindSporeModuleRegistry
from probe.worker_hooks.mindspore.reader import MindSporeReader, dtype_name
from probe.worker_hooks.monitors.arrays import Arrays
from probe.worker_hooks.monitors.sampler import MonitorSampler
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder

_BLOCK_NUMEL = 1 << 17


def install(
    recorder: Recorder, reader: MindSporeReader, registry: MindSporeModuleRegistry, cells: Cells, patches: Patches
) -> None:
    """Sample the monitors whenever a cell is entered."""

    def values(tensor: Any) -> tuple[Any, int | None] | None:
        if not isinstance(tensor, compat.BaseTensor) or getattr(tensor, "has_init", False) or not compat.numel(tensor):
            return None
        placement = reader.placements.of(tensor, tuple(tensor.shape))
        array = tensor.asnumpy().view(numpy_dtype(dtype_name(tensor.dtype)))
        return array, placement and placement.number

    arrays = Arrays(
        xp=np,
        values=values,
        widen=_at_least_float32,
        to_device_of=lambda array, _: array,
        to_host=np.asarray,
        block_numel=lambda _: _BLOCK_NUMEL,
        unobserved=lambda _: contextlib.nullcontext(),
        is_traced=compat.is_traced,
    )
    attention = Attention(function=compat.ATTENTION, mask="attn_mask")
    sampler = MonitorSampler(recorder, registry, arrays, (attention,), notes_trainable=True)
    cells.on_enter(sampler.on_module)
    patches.on_undo(sampler.unwrap_functions)


def _at_least_float32(array: Any) -> Any:
    if array.dtype == np.float64:
        return array
    return array.astype(np.float32, copy=False)
