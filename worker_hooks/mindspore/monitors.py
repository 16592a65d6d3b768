"""The monitors on MindSpore's tensors. They compute in numpy, on the tensor's own memory or on a copy from the NPU."""

import contextlib
from typing import Any

import numpy as np

from probe.storage.tensors import numpy_dtype

from ..config import Attention
from ..monitors.arrays import Arrays
from ..monitors.watch import Watch
from ..patches import Patches
from ..recorder import Recorder
from . import private
from .cells import Cells
from .names import MindSporeNames
from .reader import MindSporeReader, dtype_name


def install(recorder: Recorder, reader: MindSporeReader, names: MindSporeNames, cells: Cells, patches: Patches) -> None:
    def values(tensor: Any) -> tuple[Any, int | None] | None:
        if (
            not isinstance(tensor, private.BaseTensor)
            or getattr(tensor, "has_init", False)
            or not private.numel(tensor)
        ):
            return None
        placement = reader.placements.of(tensor, tuple(tensor.shape))
        return tensor.asnumpy().view(numpy_dtype(dtype_name(tensor.dtype))), placement and placement.number

    arrays = Arrays(
        xp=np,
        values=values,
        widen=lambda array: array if array.dtype == np.float64 else array.astype(np.float32, copy=False),
        beside=lambda array, _: array,
        to_host=np.asarray,
        block_numel=lambda _: 1 << 17,
        unobserved=lambda _: contextlib.nullcontext(),
        is_traced=private.is_traced,
    )
    watch = Watch(recorder, names, arrays, (Attention(function=private.ATTENTION, mask="attn_mask"),))
    cells.on_enter = watch.on_module
    patches.on_undo(watch.unwrap_functions)
