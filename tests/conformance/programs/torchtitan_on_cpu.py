"""Gives torchtitan the CPU as its accelerator. Import it before the rest of torchtitan, which reads the device once."""

from types import SimpleNamespace

import torch
from torch.distributed import distributed_c10d
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    device_count=torch.cpu.device_count,
    set_device=torch.cpu.set_device,
    synchronize=torch.cpu.synchronize,
    current_device=lambda: 0,
    # Only for its log of memory.
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)


def _divide_after_summing(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    """gloo has no `PREMUL_SUM`."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


FSDPModule.set_gradient_divide_factor = _divide_after_summing
# The name that it has in later versions of torch.
torch.distributed.set_timeout = distributed_c10d._set_pg_timeout
