"""Real MindSpore jobs of several ranks, over mccl on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from cell_jobs import checked, rows, verdict

import probe


def data_parallel(fault=None):
    import mindspore as ms
    from cell_jobs import Net, loop, rank
    from mindspore import communication, mint, nn, ops

    def before(step):
        if (fault, step, rank()) == ("divergence", 2, 1):
            model.fc2.bias.set_data(model.fc2.bias + 1e-6)
        if (fault, step, rank()) == ("hang", 1, 1):
            time.sleep(600)
        if fault is None:
            mint.distributed.all_reduce(ops.ones(2))
            ops.Broadcast(1)((ops.AllGather()(ms.Tensor([float(rank())])),))

    communication.init()
    model = Net()
    reducer = nn.DistributedGradReducer(model.trainable_params(), mean=True)
    return loop(model, 4, reduce=reducer, before=before, spoilt_at=(2, 1) if fault == "overflow" else None)


@pytest.fixture
def launch(cluster, new_folder):
    def launch(fault, num_ranks, **options):
        return checked(
            probe.ray.launch(
                data_parallel, num_ranks, args=(fault,), output=new_folder(), framework="mindspore", **options
            )
        )

    return launch


def msrun(tmp_path, *command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "--worker_num=2",
        "--local_worker_num=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
        "--join=True",
    ]
    folder = Path(sys.executable).parent
    environment = os.environ | {"MS_WORKER_IP": "127.0.0.1", "PYTHONPATH": os.path.dirname(__file__)}
    environment["PATH"] = f"{folder}:{environment['PATH']}"
    done = subprocess.run(
        [folder / "msrun", *options, *command], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


SCRIPT = """
import contextlib, pickle, sys, mindspore, probe
from cell_jobs import rank
from test_ranks import data_parallel
with probe.attach(sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext():
    weights = data_parallel()
open(f"weights-{len(sys.argv)}-{rank()}", "w").write(repr(weights))
"""


def test_healthy_jobs_are_clean_and_unchanged_however_they_start(launch, new_folder, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    msrun(tmp_path, "train.py")
    msrun(tmp_path, "train.py", folder := new_folder())
    launched, attached = launch(None, 2, level="op"), checked(probe.open(folder))
    assert len({*(path.read_text() for path in tmp_path.glob("weights-*")), *map(repr, launched.results)}) == 1
    for run in (launched, attached):
        assert run.findings == [], str(run)
        calls = rows(run, "SELECT op, root, members, num_joined FROM aligned WHERE (rank, step) = (0, 1) ORDER BY seq")
        assert [call[:2] for call in calls] == [
            ("all_reduce", None),
            ("all_gather", None),
            ("broadcast", 1),
            ("all_reduce", None),
        ]
        assert all(call[2:] == ([0, 1], 2) for call in calls)
    assert probe.compare(launched, attached).ok


def test_an_overflow(launch):
    run = launch("overflow", 2)
    assert verdict(run)[:3] == ("overflow", 2, [1]) and verdict(run)[3].startswith("Net.gate")
    assert "reached rank 0 through all_reduce" in str(run)


def sliced():
    import mindspore as ms
    import numpy as np
    from mindspore import communication, ops
    from mindspore.parallel import _tensor
    from mindspore.parallel.shard import Layout, _DistributedTensorInfo

    from probe.worker_hooks import session

    whole = ms.Tensor(np.random.default_rng(0).normal(0, 1, (4, 6)), ms.float32)
    by_layout = ms.Tensor(_tensor._load_tensor(whole, [1, 2], [-1, 0]))
    by_layout._dtensor_info = _DistributedTensorInfo(Layout((1, 2), ("dp", "mp"))("None", "mp"))
    # A parallel graph does not compile on a CPU, so these are given as its compile leaves them.
    group = communication.GlobalComm.WORLD_COMM_GROUP
    layouts = {"rows": ([2], [0, -1], [2, 6], 0, 1, "", [4, 6]), "zero": ([2], [-1, -1], [2, 6], 0, 1, group, [4, 6])}
    session.current.adapter.reader.placements.note(layouts)
    slices = {
        name: ms.Parameter(_tensor._load_tensor_by_layout(whole, layout, -1), name=name)
        for name, layout in layouts.items()
    }
    probe.save("x", {"whole": whole, "by_layout": by_layout, **slices})
    with pytest.raises(RuntimeError):  # mccl has no P2P
        if communication.get_rank():
            ops.Receive(7, 0, [4, 6], ms.float32)().asnumpy()
        else:
            ops.Send(7, 1)(whole).asnumpy()


def test_slices_add_up_to_the_whole_and_a_send_meets_its_receive(cluster, new_folder):
    run = checked(probe.ray.launch(sliced, 2, output=new_folder(), framework="mindspore"))
    query = """SELECT slot, any_value(placements), sum(hash)::HUGEINT % (1::HUGEINT << 64) FROM records
        JOIN placements USING (rank, placement) WHERE name = 'x' GROUP BY slot ORDER BY slot"""
    ((whole,),) = rows(run, "SELECT DISTINCT hash FROM records WHERE slot = 'whole'")
    assert rows(run, query) == [
        ("by_layout", ["Replicate", "Shard(1)"], whole),
        ("rows", ["Shard(0)"], whole),
        ("zero", ["Shard(0)"], whole),
    ]
    assert rows(run, "SELECT op, match FROM aligned ORDER BY rank") == [
        (op, "group mccl_world_group 0>1 tag 7 #1") for op in ("send", "recv")
    ]


def test_a_diverging_replica(launch):
    assert verdict(launch("divergence", 3)) == ("divergence", 2, [1], "Net.fc2.bias")


def test_a_hang_and_no_scheduler_is_left(launch):
    with pytest.raises(probe.LaunchError) as raised:
        launch("hang", 2, hang_timeout=35)  # longer than mccl waits by itself
    assert verdict(raised.value.run)[:3] == ("hang", 1, [1]) and "test_ranks.py" in str(raised.value)
    deadline = time.monotonic() + 20
    while any(
        "mindspore.communication.init()" in " ".join(process.info["cmdline"] or ())
        for process in psutil.process_iter(["cmdline"])
    ):
        assert time.monotonic() < deadline
        time.sleep(0.2)
