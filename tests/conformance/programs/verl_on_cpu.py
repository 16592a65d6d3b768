"""A plug-in that gives verl the CPU as its accelerator.

verl loads it in each of its processes, through `VERL_USE_EXTERNAL_MODULES`.
"""

import contextlib
import functools
import os
import sys
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform
from verl.utils import distributed


def _nothing(*args, **kwargs):
    return 0


class _DeviceId(str):
    """verl passes a device's id to `Tensor.to`, and also formats it as the index in `cpu:0`."""

    def __format__(self, style):
        return "0"


class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: _DeviceId("cpu"),
        get_device_name=lambda *args: "CPU",
        mem_get_info=lambda *args: (0, 0),
        set_device=_nothing,
        synchronize=_nothing,
        empty_cache=_nothing,
        memory_allocated=_nothing,
        memory_reserved=_nothing,
        max_memory_allocated=_nothing,
        max_memory_reserved=_nothing,
    )
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return _DeviceId("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, message):
        return contextlib.nullcontext()


set_platform(PlatformCPU())
distributed.initialize_global_process_group_ray = functools.partial(
    distributed.initialize_global_process_group_ray, backend="gloo"
)
# FSDP1 broadcasts its first weights only from an accelerator.
_init_utils._check_module_states_for_sync_module_states = _nothing
# The reference model is offloaded.
torch.Tensor.pin_memory = lambda tensor, *args: tensor
# Its FSDP engine is registered only for accelerators.
os.environ["VERL_ENGINE_DEVICE"] = "cuda"
# verl would import these other members of the suite, which takes seconds in each process. It needs an older TRL.
sys.modules.update(deepspeed=None, megatron=None, torchtitan=None, trl=None)
