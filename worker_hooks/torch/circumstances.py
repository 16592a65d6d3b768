"""Records what decides a model's results besides its weights and data: torch's settings, and the random state."""

from typing import Any

import torch

from ..recorder import Call, Recorder
from . import private

MAX_CHANGES = 20


class Circumstances:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._journalled: list[dict[str, Any]] = []

    def before_model(self) -> dict[str, Any]:
        """Returns the random state."""
        settings = _settings()
        if settings not in self._journalled and len(self._journalled) < MAX_CHANGES:
            self._journalled.append(settings)
            self._recorder.journal.event("settings", values=settings)
        return self._recorder.reader.random_state()

    def after_model(self, call: Call, before: dict[str, Any]) -> None:
        """A state is recorded only if the model has drawn from it."""
        recorder = self._recorder
        for name, state in recorder.reader.random_state().items():
            with private.unobserved():
                has_drawn = name in before and not torch.equal(state, before[name])
            if has_drawn:
                site = recorder.site("random", call.site.name, call.site.module)._replace(is_saved=False)
                recorder.put(call, "random_state", name, before[name], site)


def _settings() -> dict[str, Any]:
    backends, accelerator = torch.backends, "cuda" if torch.cuda.is_initialized() else "cpu"
    matmul, convolution = backends.cuda.matmul, backends.cudnn.conv  # type: ignore[attr-defined]
    if accelerator == "cpu":
        matmul, convolution = backends.mkldnn.matmul, backends.mkldnn.conv  # type: ignore[attr-defined]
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
