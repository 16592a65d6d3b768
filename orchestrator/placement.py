"""Reserves room for all ranks at once, or for none."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from probe.storage.errors import ProbeError

RESOURCES = {"cuda": "GPU", "npu": "NPU"}
VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# A rank on the CPU reserves no core, so that 8 can share 2. It reserves what importing a framework takes.
RANK_MEMORY_BYTES = 256 << 20
READY_TIMEOUT_S = 15.0


def choose_device(device: str, framework: str) -> str:
    if device != "auto":
        return device
    resources = ray.cluster_resources()
    if resources.get("NPU"):
        return "npu"
    return "cuda" if resources.get("GPU") and not metadata.version(framework).endswith("+cpu") else "cpu"


@contextmanager
def reserved(num_ranks: int, device: str) -> Iterator[list[dict[str, Any]]]:
    """Yield the actor options for each rank."""
    resource, amount = (RESOURCES[device], 1) if device in RESOURCES else ("memory", RANK_MEMORY_BYTES)
    room = sum(int(node["Resources"].get(resource, 0) // amount) for node in ray.nodes() if node["Alive"])
    if room < num_ranks:
        has = f"{room} {resource}s" if device in RESOURCES else f"memory for {room}"
        other = ', or use device="cpu"' if device in RESOURCES else ""
        raise ProbeError(
            f"{num_ranks} ranks were asked for, and the cluster has {has}. Lower num_ranks, add nodes{other}."
        )
    group = placement_group([{resource: amount} for _ in range(num_ranks)], strategy="PACK")
    try:
        if not group.wait(READY_TIMEOUT_S):
            raise ProbeError(
                f"the cluster has room for {num_ranks} ranks, but other work holds its {resource}. "
                "Stop that work, or lower num_ranks."
            )
        wanted = {"cuda": {"num_gpus": 1}, "npu": {"resources": {"NPU": 1}}}.get(device, {"memory": amount})
        yield [
            {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index), **wanted}  # type: ignore[dict-item]
            for index in range(num_ranks)
        ]
    finally:
        remove_placement_group(group)
