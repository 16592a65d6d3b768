"""Moves a job that was written for the CPU to the one GPU of this machine, with NCCL between its ranks.

Its data and its first weights are still drawn on the CPU, so that a planted fault strikes where it does there.
"""

import functools
import os
import warnings

MANNER = "gpu"
_FACTORIES = ("rand", "randn", "randint", "randperm")
_FILLERS = ("uniform_", "normal_", "random_")


def share_among_ranks(rank):
    """NCCL lets ranks share a GPU if it takes them for different hosts."""
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def install(rank=0):
    """For good. Returns the back end's name for `init_process_group`."""
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    share_among_ranks(rank)
    torch.cuda.set_device(0)
    torch.backends.cudnn.deterministic = True
    # `set_default_device` is a function mode, under which probe would leave its short path.
    with warnings.catch_warnings(action="ignore"):
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
    for name in _FACTORIES:
        setattr(torch, name, _drawing_on_cpu(getattr(torch, name)))
    for name in _FILLERS:
        setattr(torch.Tensor, name, _filling_from_cpu(getattr(torch.Tensor, name)))
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    for kind in (torch.autocast, torch.amp.GradScaler, DeviceMesh):
        kind.__init__ = _on_cuda(kind.__init__)
    return "nccl"


def _drawing_on_cpu(factory):
    @functools.wraps(factory)
    def draw(*args, requires_grad=False, **kwargs):
        if "device" in kwargs:
            return factory(*args, requires_grad=requires_grad, **kwargs)
        return factory(*args, device="cpu", **kwargs).cuda().requires_grad_(requires_grad)

    return draw


def _filling_from_cpu(fill):
    @functools.wraps(fill)
    def filled(tensor, *args, **kwargs):
        if not tensor.is_cuda or hasattr(tensor, "_local_tensor"):
            return fill(tensor, *args, **kwargs)
        return tensor.copy_(fill(tensor.new_empty(tensor.shape, device="cpu"), *args, **kwargs))

    return filled


def _on_cuda(initialise):
    @functools.wraps(initialise)
    def initialise_on_cuda(self, *args, **kwargs):
        if args[:1] == ("cpu",):
            args = ("cuda", *args[1:])
        initialise(self, *args, **kwargs)

    return initialise_on_cuda
