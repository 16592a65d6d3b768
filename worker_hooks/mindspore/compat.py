"""Every private MindSpore API that the adapter calls. Private attributes of cells and tensors are read where needed."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms

from probe.utils.errors import ProbeError
from probe.worker_hooks.own_code import waits_for_device

OLDEST_VERSION = "2.10"
# The compiled function that `amp`'s scalers give their scale and the loss.
SCALE_LOSS = "_grad_scale_map"
# What `nn.MultiheadAttention` and the transformer layers compute with.
ATTENTION = "mindspore.ops.function.nn_func._scaled_dot_product_attention"
# The compiled function behind `amp.all_finite`, which may read the device's overflow flag.
ALL_FINITE = "_all_finite"

try:
    from mindspore._c_expression import MSContext, _DisableMsDispatchMode
    from mindspore._c_expression import TensorPy as BaseTensor
    from mindspore.graph import api
    from mindspore.ops import primitive
    from mindspore.ops.auto_generate import gen_ops_prim as generated_primitives
    from mindspore.ops.operations.math_ops import NPUClearFloatStatusV2, NPUGetFloatStatusV2

    Executor = api._PyNativeExecutor
    JitExecutor = api._JitExecutor
    is_grad_enabled = api._pynative_executor.requires_grad
    # True while operators are being traced into a graph, and not run.
    is_traced = primitive.jit_context
    # MSAdapter gives these other meanings on `Tensor`.
    data_address = BaseTensor._data_ptr
    strides_of = BaseTensor.stride
    device_of = BaseTensor.device.__get__
    _get_mode = ms.context._get_mode
    _sync = api._pynative_executor.sync
except (ImportError, AttributeError) as error:
    raise ProbeError(
        f"probe does not support MindSpore {ms.__version__} ({error}). "
        f"Install MindSpore {OLDEST_VERSION} or later, or a newer rankprobe."
    ) from None

__all__ = ["BaseTensor", "NPUClearFloatStatusV2", "NPUGetFloatStatusV2", "generated_primitives"]


@waits_for_device
def synchronize() -> None:
    """Wait for the operators that are queued.

    They run asynchronously, and an error is raised once, at the next wait. So hooks call this outside their own `try`
    blocks, and the job gets the error that a read would have swallowed.
    """
    _sync()


def is_graph_mode() -> bool:
    return _get_mode() == ms.GRAPH_MODE


def numel(tensor: Any) -> int:
    return math.prod(tensor.shape)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide probe's own operators from autograd and from dispatch modes."""
    with _DisableMsDispatchMode(), ms._no_grad():
        yield


def saturates() -> bool:
    """Whether an overflow on the NPU is clamped and sets a flag, by the same test as `amp.all_finite`."""
    supports = MSContext.get_instance().ascend_soc_supports_feature
    if supports("amp_loss_scale_train_classic_target"):
        return True
    is_requested = os.environ.get("MS_ASCEND_CHECK_OVERFLOW_MODE") == "SATURATION_MODE"
    return bool(supports("train_hq_dtype_line") and is_requested)
