"""The settings of torch that change its results."""

from typing import Any

import torch


def current() -> dict[str, Any]:
    backends, accelerator = torch.backends, "cuda" if torch.cuda.is_initialized() else "cpu"
    matmul, convolution = backends.cuda.matmul, backends.cudnn.conv  # type: ignore[attr-defined]
    if accelerator == "cpu":
        matmul, convolution = backends.mkldnn.matmul, backends.mkldnn.conv  # type: ignore[attr-defined]
    if (npu := getattr(torch, "npu", None)) and npu.is_initialized():
        accelerator = "npu"
    is_casting = torch.is_autocast_enabled(accelerator)
    return {
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "autocast": str(torch.get_autocast_dtype(accelerator)).removeprefix("torch.") if is_casting else None,
        "float32 matmul": _precision(matmul),
        "float32 convolution": _precision(convolution),
    }


def _precision(backend: Any) -> str:
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(backend.fp32_precision, "float32")
