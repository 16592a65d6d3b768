"""A real autoscaler, whose nodes are processes on one host. The cluster starts with a head that has no GPU."""

import json
import sys
from pathlib import Path

import pytest
from hosts import two_hosts
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

DRIVER = """
import time, ray, probe
from probe.orchestrator import autoscaler, job, placement
autoscaler.DECIDE_S, autoscaler.MAX_WAIT_S = 8, 40
ray.init("auto")
while not autoscaler.is_running():
    time.sleep(0.2)
placement._accelerators = lambda framework: ["cuda"]  # as with a build of torch for CUDA

def device_for(num_ranks):
    return placement.choose_device(job.Job(None, num_ranks, None, "torch", "auto", None, False, None, {}))

print("too many:", device_for(3))
print("chosen:", device_for(1), ray.cluster_resources().get("GPU"))
try:
    probe.ray.launch(print, 3, device="cpu", resources_per_rank={"slot": 1})
except probe.ProbeError as error:
    print("refused:", error)
print("results:", probe.ray.launch(lambda: 7, 2, device="cpu", resources_per_rank={"slot": 1}).results)
"""


def configuration():
    kinds = {"ray.head.default": ({}, 0), "gpu": ({"GPU": 1}, 1), "slots": ({"slot": 2}, 1)}
    node_types = {
        name: {"resources": {"CPU": 1, "object_store_memory": 10**8, **own}, "node_config": {}, "max_workers": count}
        for name, (own, count) in kinds.items()
    }
    # Under its own type, it wants a file that Ray's wheel lacks.
    provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
    provider |= {"launch_multiple": True, "head_node_id": FAKE_HEAD_NODE_ID}
    provider |= dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True)
    lists = ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
    lists += ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")
    return {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": provider,
        "available_node_types": node_types,
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": 10,
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{name: [] for name in lists},
    }


@pytest.mark.parametrize("version", [1, 2])
def test_a_launch_waits_for_the_nodes_that_can_come_and_for_no_others(tmp_path, version):
    environment = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    environment |= {"RAY_enable_autoscaler_v2": str(version - 1)}
    ids = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    with two_hosts(tmp_path) as (head, _), (head.disk / "ray.log").open("w") as log:
        (head.disk / "cluster.json").write_text(json.dumps(configuration()))
        (head.disk / "driver.py").write_text(DRIVER)
        options = ["--num-cpus=1", "--object-store-memory=100000000", "--include-dashboard=false"]
        options += [f"--node-ip-address={head.address}", "--temp-dir=/var/tmp/ray", "--disable-usage-stats"]
        command = ["ray", "start", "--head", f"--autoscaling-config={head.mounted}/cluster.json", *options]
        assert head.start(*command, environment=environment | ids, stdout=log).wait() == 0, Path(log.name).read_text()
        output = head.run(sys.executable, "driver.py", environment={"RAY_ADDRESS": f"{head.address}:6379"})
    assert "too many: cpu" in output and "can't add 3 GPUs, so the ranks train on the CPU" in output, output
    assert "chosen: cuda 1.0" in output and "waiting for the autoscaler to add" in output, output
    assert "refused: 3 ranks were asked for" in output and "results: [7, 7]" in output, output
