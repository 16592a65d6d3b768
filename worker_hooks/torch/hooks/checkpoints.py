"""Puts a guard around the usual ways to write a checkpoint. Each is patched inside, however the job has imported it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from probe.worker_hooks.adapter import Guard
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.torch import compat


def guard_checkpoints(guard: Guard, patches: Patches) -> None:
    # A distributed checkpoint calls `torch.save` for each tensor, perhaps on other threads.
    distributed_saves: list[None] = []

    @contextlib.contextmanager
    @calls_the_job
    def guard_distributed() -> Iterator[None]:
        with guard():
            distributed_saves.append(None)
            try:
                yield
            finally:
                distributed_saves.pop()

    def is_part_of_distributed(target: Any) -> bool:
        return bool(distributed_saves) and not isinstance(target, str)

    open_writer = torch.serialization._open_zipfile_writer

    @contextlib.contextmanager
    @calls_the_job
    def open_guarded_writer(target: Any) -> Iterator[Any]:
        with contextlib.nullcontext() if is_part_of_distributed(target) else guard(), open_writer(target) as writer:
            yield writer

    def patch(name: str, around: Guard, module: Any) -> None:
        if hasattr(module, name):
            patches.replace(module, name, _inside(around, getattr(module, name)))

    patches.replace(torch.serialization, "_open_zipfile_writer", lambda target: open_guarded_writer(target))
    when_imported("safetensors.torch", functools.partial(patch, "serialize_file", guard), patches)
    saver = "torch.distributed.checkpoint.state_dict_saver"
    when_imported(saver, functools.partial(patch, "_save_state_dict", guard_distributed), patches)


def _inside(guard: Guard, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @compat.transparent
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with guard():
            return original(*args, **kwargs)

    return guarded
