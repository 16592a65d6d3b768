"""Where actors run: a Ray placement group reserves the resources of all ranks at once, or of none."""

import dataclasses
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from probe.orchestrator import autoscaler
from probe.orchestrator.job import Job
from probe.utils import formatting
from probe.utils.errors import ProbeError
from probe.utils.logs import get_logger

logger = get_logger(__name__)

RESOURCES = {"cuda": "GPU", "npu": "NPU"}
VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# A rank on the CPU reserves no core, so that 8 can share 2. It reserves what importing a framework takes.
RANK_MEMORY_BYTES = 256 << 20
READY_TIMEOUT_S = 15.0
_OPTION_NAMES = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def choose_device(job: Job) -> str:
    """Resolves "auto" to the accelerator that the cluster has, or that its autoscaler can add."""
    if job.device != "auto":
        return job.device
    resources = ray.cluster_resources()
    usable = _accelerators(job.framework)
    for device in dict.fromkeys(("npu", *usable)):
        if resources.get(RESOURCES[device]):
            return device
    if not usable or not autoscaler.is_running():
        return "cpu"
    for device in usable:
        # The nodes stay up for the launch.
        with _placement_group(_bundle(dataclasses.replace(job, device=device)), job.num_ranks) as group:
            if autoscaler.provides(group, formatting.count(job.num_ranks, RESOURCES[device])):
                return device
    wanted = " or ".join(formatting.count(job.num_ranks, RESOURCES[device]) for device in usable)
    logger.warning(
        'the cluster can\'t add %s, so the ranks train on the CPU. If that is meant, give device="cpu"',
        wanted,
    )
    return "cpu"


def _accelerators(framework: str) -> list[str]:
    """Those that the framework is installed for. MindSpore's one package does not tell."""
    if framework != "torch":
        return []
    devices = ["npu"] if importlib.util.find_spec("torch_npu") else []
    return devices if metadata.version(framework).endswith("+cpu") else [*devices, "cuda"]


def on_node(node: str) -> dict[str, Any]:
    """The options of an actor or task that must run on this node, and reserves nothing."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


@contextmanager
def reserved(job: Job) -> Iterator[list[dict[str, Any]]]:
    """Yield the actor options for each rank."""
    bundle = _bundle(job)
    has_room = _room_for(bundle) >= job.num_ranks
    can_grow = autoscaler.is_running()
    if not can_grow:
        _check_room(job, bundle)
    elif not has_room and "memory" not in job.resources:
        # An autoscaler's kinds of node need not list their memory, and it then takes them to have none.
        bundle = {name: amount for name, amount in bundle.items() if name != "memory"} or bundle
    with _placement_group(bundle, job.num_ranks) as group:
        is_ready = has_room and group.wait(READY_TIMEOUT_S)
        if not is_ready and not (can_grow and autoscaler.provides(group, f"nodes for {job.num_ranks} ranks")):
            _check_room(job, bundle)
            raise ProbeError(
                f"the cluster has room for {job.num_ranks} ranks, but other work holds its {' or '.join(bundle)}. "
                "Stop that work, or lower num_ranks."
            )
        options = _actor_options(bundle) | dict(job.actor_options)
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(job.num_ranks)]
        yield [options | {"scheduling_strategy": strategy} for strategy in strategies]


@contextmanager
def _placement_group(bundle: dict[str, float], num_ranks: int) -> Iterator[Any]:
    try:
        group = placement_group([bundle] * num_ranks, strategy="PACK")
    except ValueError as error:
        raise ProbeError(f"Ray refuses resources_per_rank: {error}") from None
    try:
        yield group
    finally:
        remove_placement_group(group)


def _bundle(job: Job) -> dict[str, float]:
    """The resources of one rank. Ray refuses an empty bundle."""
    default = {"memory": float(RANK_MEMORY_BYTES)}
    if job.device in RESOURCES:
        default = {RESOURCES[job.device]: 1.0}
    requested = default | dict(job.resources)
    nonzero = {name: amount for name, amount in requested.items() if amount}
    return nonzero or default


def _actor_options(bundle: dict[str, float]) -> dict[str, Any]:
    options: dict[str, Any] = {"num_cpus": 0, "resources": {}}
    for name, amount in bundle.items():
        if name in _OPTION_NAMES:
            options[_OPTION_NAMES[name]] = amount
        else:
            options["resources"][name] = amount
    return options


def _check_room(job: Job, bundle: dict[str, float]) -> None:
    """Ray would wait for ever for a cluster that is too small."""
    room = _room_for(bundle)
    if room >= job.num_ranks:
        return

    room_by_resource = {name: _room_for({name: amount}) for name, amount in bundle.items()}
    scarcest = min(bundle, key=lambda name: room_by_resource[name])
    if scarcest == "NPU" and not room_by_resource["NPU"]:
        raise ProbeError(
            'Ray finds no NPU. Install Ascend\'s driver and CANN, and source its set_env.sh, or use device="cpu".'
        )

    available = f"{scarcest} for {room}"
    fix = "Lower num_ranks, add nodes"
    if scarcest == RESOURCES.get(job.device) and bundle[scarcest] == 1:
        available = f"{room} {scarcest}s"
        fix += ', or use device="cpu"'
    elif job.resources:
        fix += ", or ask for less"
    raise ProbeError(f"{job.num_ranks} ranks were asked for, and the cluster has {available}. {fix}.")


def _room_for(bundle: dict[str, float]) -> int:
    """How many such bundles fit on the nodes that are up."""
    total = 0
    for resources in (node["Resources"] for node in ray.nodes() if node["Alive"]):
        # The margin is for fractions: 0.3 / 0.1 is just below 3.
        total += min(int(resources.get(name, 0) / amount + 1e-9) for name, amount in bundle.items())
    return total
