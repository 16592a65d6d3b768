"""Sets up a launched rank: its device, and a process group that `train_fn` may use or make anew."""

import datetime
import functools
import inspect
import itertools
from typing import Any

import torch
import torch.distributed as dist

from probe.worker_hooks.config import Capture
from probe.worker_hooks.framework import BACKEND_MARGIN_S, RankInfo, Rendezvous
from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.torch import compat

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def num_devices() -> int:
    return torch.accelerator.device_count()


def rank_info() -> RankInfo | None:
    if not dist.is_initialized():
        return None
    return RankInfo(dist.get_rank(), dist.get_world_size())


def agree_on(proposal: str) -> str | None:
    """The first proposal that any rank has put in the default group's store."""
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return None
    try:
        return compat.default_store().compare_set("probe/group", "", proposal).decode()
    except RuntimeError:  # the rank that served the store has gone
        return None


def join_group(
    *, rank: int, world_size: int, device: str, index: int, rendezvous: Rendezvous, timeout_s: float, capture: Capture
) -> Patches:
    """Make the default process group, and let the job's own `init_process_group` replace it."""
    if device == "npu":
        import torch_npu  # noqa: F401
    if device != "cpu":
        getattr(torch, device).set_device(index)
    timeout = datetime.timedelta(seconds=timeout_s + BACKEND_MARGIN_S)
    store = _make_store(rendezvous, rank, world_size, timeout)
    original = dist.init_process_group
    generations = itertools.count()
    signature = inspect.signature(original)
    # The group that is made here, until the job replaces it.
    ours: list[Any] = []

    @calls_the_job
    def start(**options: Any) -> None:
        options.setdefault("backend", BACKENDS[device])
        options.setdefault("timeout", timeout)
        options.update(store=dist.PrefixStore(f"probe/{next(generations)}", store), rank=rank, world_size=world_size)
        original(**options)

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs).arguments
        options = {name: value for name, value in arguments.items() if value is not None}
        if dist.is_initialized():
            if not ours or dist.group.WORLD is not ours.pop():
                raise ValueError("trying to initialize the default process group twice!")
            dist.destroy_process_group()
        if "store" in options or options.get("world_size", -1) not in (-1, world_size):
            original(*args, **kwargs)
        else:
            options.pop("init_method", None)
            start(**options)

    start()
    ours.append(dist.group.WORLD)
    patches = Patches()
    for owner in (dist, dist.distributed_c10d, dist.device_mesh):
        patches.replace(owner, "init_process_group", init_process_group)
    return patches


def _make_store(rendezvous: Rendezvous, rank: int, world_size: int, timeout: datetime.timedelta) -> dist.Store:
    if rendezvous.file is not None:  # even on loopback, a TCP store asks the name server who its peer is
        store = dist.FileStore(rendezvous.file, -1)
        store.set_timeout(timeout)
        return store
    # Left to itself, torch would listen on every interface.
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": rendezvous.listener}
    return dist.TCPStore(rendezvous.host, rendezvous.port, world_size, rank == 0, timeout, **options)
