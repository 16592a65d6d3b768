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
    if not hasattr(backends, "fp32_precision"):
        return _precisions_by_flags(device)
    if device == "cuda":
        matmul = backends.cuda.matmul
        convolution = backends.cudnn.conv
    else:
        matmul = backends.mkldnn.matmul
        convolution = backends.mkldnn.conv
    return {"float32 matmul": _precision(matmul), "float32 convolution": _precision(convolution)}


def _precisions_by_flags(device: str) -> dict[str, str]:
    """Of older versions of torch."""
    if device == "cuda":
        matmul = "tf32" if torch.backends.cuda.matmul.allow_tf32 else "float32"
        convolution = "tf32" if torch.backends.cudnn.allow_tf32 else "float32"
    else:
        matmul = "bfloat16" if torch.get_float32_matmul_precision() == "medium" else "float32"
        convolution = "float32"
    return {"float32 matmul": matmul, "float32 convolution": convolution}


def _device_in_use() -> str:
    if compat.is_cuda_initialized():
        return "cuda"
    npu = getattr(torch, "npu", None)
    if npu and npu.is_initialized():
        return "npu"
    return "cpu"


def _precision(backend: Any) -> str:
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(backend.fp32_precision, "float32")
