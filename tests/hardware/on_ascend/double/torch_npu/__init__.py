"""A stand-in for torch_npu, with the names and signatures of 2.14. It proves our plumbing, and nothing about Ascend.

Its tensors are plain ones on the device `npu`, kept in host memory. It refuses float64, counts launches and waits,
and has both overflow modes.
"""

import types
import warnings

import torch

from . import device, distributed, npu

__version__ = "2.14.0+double"

torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
with warnings.catch_warnings(action="ignore"):  # about the kernels that it overrides
    device.install()
_empty = torch.empty
torch.empty = lambda *args, pin_memory=False, **kwargs: _empty(*args, **kwargs)  # Python can't give it an allocator
distributed.install()
_C = types.SimpleNamespace(_distributed_c10d=distributed)

_library = torch.library.Library("npu", "FRAGMENT")
_library.define("npu_silu(Tensor self) -> Tensor")
_library.impl("npu_silu", lambda x: torch.nn.functional.silu(x), "PrivateUse1")
torch.library.register_autograd(
    "npu::npu_silu",
    lambda context, gradient: torch.ops.aten.silu_backward(gradient, *context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
npu_silu = torch.ops.npu.npu_silu
npu_fusion_attention = None  # transformers imports it


def npu_get_float_status(status):
    return torch.full_like(status, float(device.state.has_overflowed))


def npu_clear_float_status(status):
    device.state.has_overflowed = False
    return status


class _GradScaler(torch.amp.GradScaler):
    """As the real one, it has a `step` of its own, and reads the flag inside an operator."""

    def __init__(self, **options):
        super().__init__("cpu", **options)
        self._device = "npu"

    def scale(self, loss):
        device.state.has_overflowed = False
        return super().scale(loss)

    def step(self, optimizer):
        found, inverse = torch.zeros((), device="npu"), self._scale.reciprocal()
        gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse)
        self._is_skipped = bool(found.item())
        return None if self._is_skipped else optimizer.step()

    def update(self):
        self._scale.mul_(self._backoff_factor if self._is_skipped else 1)


npu.amp = types.SimpleNamespace(GradScaler=_GradScaler)
