"""Sets up a launched rank: its device, MindSpore's scheduler on rank 0, and communication."""

import os
import socket
import subprocess
import sys

import mindspore as ms
from mindspore import communication

from probe.utils.errors import ProbeError
from probe.worker_hooks.config import Capture
from probe.worker_hooks.framework import BACKEND_MARGIN_S, Rendezvous
from probe.worker_hooks.mindspore import dump_settings
from probe.worker_hooks.patches import Patches

TARGETS = {"cpu": "CPU", "npu": "Ascend"}
MAX_TIMEOUT_S = 2_000_000
# The scheduler's program. It ends when rank 0 does, which holds the other end of its stdin.
_SCHEDULER = """
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.buffer.raw.read(), os._exit(0)), daemon=True).start()
import mindspore.communication
mindspore.set_device("CPU")
mindspore.communication.init()
"""
_schedulers: list[subprocess.Popen[bytes]] = []


def join_group(
    *, rank: int, world_size: int, device: str, index: int, rendezvous: Rendezvous, timeout_s: float, capture: Capture
) -> Patches:
    """Initialise communication. Returns the patches that make a later `init` of the job's own harmless."""
    timeout = str(int(min(timeout_s + BACKEND_MARGIN_S, MAX_TIMEOUT_S)))
    os.environ |= {
        "MS_SCHED_HOST": rendezvous.host,
        "MS_SCHED_PORT": str(rendezvous.port),
        "MS_WORKER_NUM": str(world_size),
        "MS_WORKER_IP": _local_address(rendezvous),
        "RANK_SIZE": str(world_size),
    }
    for name in ("MS_CPU_COMM_OP_TIMEOUT", "MS_NODE_TIMEOUT", "HCCL_EXEC_TIMEOUT"):
        os.environ.setdefault(name, timeout)
    if rank == 0:
        _start_scheduler(rendezvous)
    os.environ |= {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank), "RANK_ID": str(rank)}
    device_id = None if device == "cpu" else index
    ms.set_device(TARGETS[device], device_id)
    if capture.task == "kernel":
        dump_settings.prepare(capture, rank)

    communication.init()
    assigned_rank = communication.get_rank()
    if assigned_rank != rank:
        raise ProbeError(
            f"MindSpore has made rank {rank} its rank {assigned_rank}. Start this job with msrun and probe.attach."
        )
    patches = Patches()
    for name in ("init_cluster", "init_hccl"):
        patches.replace(communication.management, name, lambda *args, **kwargs: None)
    return patches


def _start_scheduler(rendezvous: Rendezvous) -> None:
    if rendezvous.listener is not None:  # the scheduler must bind the port itself
        os.close(rendezvous.listener)
    environment = os.environ | {"MS_ROLE": "MS_SCHED"}
    scheduler = subprocess.Popen([sys.executable, "-c", _SCHEDULER], stdin=subprocess.PIPE, env=environment)
    _schedulers.append(scheduler)


def _local_address(rendezvous: Rendezvous) -> str:
    """The address of the interface that leads to the scheduler. Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in rendezvous.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((rendezvous.host, rendezvous.port))
        return str(udp_socket.getsockname()[0])
