"""The settings of torch that change its results."""

from typing import Any

import torch


def current() -> dict[str, Any]:
    npu = getattr(torch, "npu", None)
    accelerator = "cuda" if torch.cuda.is_initialized() else "npu" if npu and npu.is_initialized() else "cpu"
    is_casting = torch.is_autocast_enabled(accelerator)
    return {
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "autocast": str(torch.get_autocast_dtype(accelerator)).removeprefix("torch.") if is_casting else None,
        **precisions(accelerator),
    }


def precisions(device: str) -> dict[str, str]:
    """What products of float32 are really computed in."""
    backends: Any = torch.backends
    pair = (
        (backends.cuda.matmul, backends.cudnn.conv)
        if device == "cuda"
        else (backends.mkldnn.matmul, backends.mkldnn.conv)
    )
    return {"float32 matmul": _precision(pair[0]), "float32 convolution": _precision(pair[1])}


def _precision(backend: Any) -> str:
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(backend.fp32_precision, "float32")
