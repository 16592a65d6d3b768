"""Reserves room for all ranks at once, or for none."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from probe.orchestrator.job import Job
from probe.utils.errors import ProbeError

RESOURCES = {"cuda": "GPU", "npu": "NPU"}
VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# A rank on the CPU reserves no core, so that 8 can share 2. It reserves what importing a framework takes.
RANK_MEMORY_BYTES = 256 << 20
READY_TIMEOUT_S = 15.0
_OPTION_NAMES = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def choose_device(device: str, framework: str) -> str:
    if device != "auto":
        return device
    resources = ray.cluster_resources()
    if resources.get("NPU"):
        return "npu"
    # MindSpore's packages are built for Ascend and the CPU.
    has_cuda = framework == "torch" and not metadata.version(framework).endswith("+cpu")
    return "cuda" if resources.get("GPU") and has_cuda else "cpu"


def on_node(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


@contextmanager
def reserved(job: Job) -> Iterator[list[dict[str, Any]]]:
    """Yield the actor options for each rank."""
    default = {RESOURCES[job.device]: 1.0} if job.device in RESOURCES else {"memory": float(RANK_MEMORY_BYTES)}
    bundle = {name: amount for name, amount in (default | dict(job.resources)).items() if amount} or default
    _check_room(job, bundle)
    try:
        group = placement_group([bundle] * job.num_ranks, strategy="PACK")
    except ValueError as error:
        raise ProbeError(f"Ray refuses resources_per_rank: {error}") from None
    try:
        if not group.wait(READY_TIMEOUT_S):
            raise ProbeError(
                f"the cluster has room for {job.num_ranks} ranks, but other work holds its {' or '.join(bundle)}. "
                "Stop that work, or lower num_ranks."
            )
        custom = {name: amount for name, amount in bundle.items() if name not in _OPTION_NAMES}
        wanted = {option: bundle[name] for name, option in _OPTION_NAMES.items() if name in bundle}
        options = {"num_cpus": 0, "resources": custom, **wanted, **job.actor_options}
        yield [
            options | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index)}
            for index in range(job.num_ranks)
        ]
    finally:
        remove_placement_group(group)


def _check_room(job: Job, bundle: dict[str, float]) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def room(*names: str) -> int:
        return sum(min(int(node.get(name, 0) / bundle[name] + 1e-9) for name in names) for node in nodes)

    if room(*bundle) < job.num_ranks:
        scarcest = min(bundle, key=room)
        is_device = scarcest == RESOURCES.get(job.device) and bundle[scarcest] == 1
        has = f"{room(*bundle)} {scarcest}s" if is_device else f"{scarcest} for {room(*bundle)}"
        other = ', or use device="cpu"' if is_device else ", or ask for less" if job.resources else ""
        if scarcest == "NPU" and not room("NPU"):
            raise ProbeError(
                'Ray finds no NPU. Install Ascend\'s driver and CANN, and source its set_env.sh, or use device="cpu".'
            )
        raise ProbeError(
            f"{job.num_ranks} ranks were asked for, and the cluster has {has}. Lower num_ranks, add nodes{other}."
        )
