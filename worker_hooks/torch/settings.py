"""The settings of torch that change its results."""

from typing import Any

import torch

from probe.worker_hooks.torch import compat


def current() -> dict[str, Any]:
    """The settings now in force, for the kind of device that the job uses."""
    device = _device_in_use()
    autocast = None
    if torch.is_autocast_enabled(device):
        autocast = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return {
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "autocast": autocast,
        **precisions(device),
    }


def precisions(device: str) -> dict[str, str]:
    """What products of float32 are really computed in."""
    backends: Any = torch.backends
    if device == "cuda":
        matmul = backends.cuda.matmul
        convolution = backends.cudnn.conv
    else:
        matmul = backends.mkldnn.matmul
        convolution = backends.mkldnn.conv
    return {"float32 matmul": _precision(matmul), "float32 convolution": _precision(convolution)}


def _device_in_use() -> str:
    if compat.is_cuda_initialized():
        return "cuda"
    npu = getattr(torch, "npu", None)
    if npu and npu.is_initialized():
        return "npu"
    return "cpu"


def _precision(backend: Any) -> str:
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(backend.fp32_precision, "float32")
