import contextlib
import json
import os
import subprocess
import sys
import tarfile

import pytest
import torch
import torch.distributed as dist
import torch_npu
from jobs import batch, column, rows, verdict
from torch import nn

import probe
from probe.orchestrator.cluster import embedded
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.torch.device import device_reader
from probe.worker_hooks.torch.reader import TorchReader

IS_DOUBLE = torch_npu.__version__.endswith("+double")
STEPS = "SELECT ended_by FROM steps ORDER BY step"


class Gate(nn.Module):
    def forward(self, x):
        return torch_npu.npu_silu(x).half().square().float()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc1, self.gate, self.fc2 = nn.Linear(8, 16), Gate(), nn.Linear(16, 4)
        self.to("npu")

    def forward(self, x):
        return self.fc2(self.gate(self.fc1(x)))


def train(spoilt_at=None, scale=None, reduce=False):
    """At `spoilt_at`, a step and a rank, the gate's square leaves float16. Returns the weights and the last scale."""
    model, rank = Net(), dist.get_rank() if reduce else 0
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = scale and torch_npu.npu.amp.GradScaler(init_scale=scale, backoff_factor=1 / 64)
    for step in range(5):
        optimizer.zero_grad()
        loss = model((batch(step) * (1000 if (step, rank) == spoilt_at else 1)).to("npu")).mean()
        (scaler.scale(loss) if scaler else loss).backward()
        for parameter in model.parameters() if reduce else ():
            dist.all_reduce(parameter.grad)
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
    return repr([weight.detach().cpu().tolist() for weight in model.parameters()]), scaler and scaler.get_scale()


@pytest.fixture
def mode(request, monkeypatch):
    """A real NPU's mode is fixed as the process starts."""
    if IS_DOUBLE:
        monkeypatch.setenv("INF_NAN_MODE_ENABLE", str(int(request.param == "inf")))
    if torch_npu.npu.utils.is_support_inf_nan() != (request.param == "inf"):
        pytest.skip("the NPU is in the other overflow mode")
    torch_npu.npu_clear_float_status(torch.zeros(8, device="npu")) if request.param != "inf" else None


both_modes = pytest.mark.parametrize("mode", ["inf", "saturation"], indirect=True)
saturating = pytest.mark.parametrize("mode", ["saturation"], indirect=True)


@pytest.mark.parametrize("room_for_copies", [0, 5000, 1 << 30])
def test_statistics_on_the_device_are_the_hosts(monkeypatch, room_for_copies):
    monkeypatch.setattr(device_reader, "MAX_COPIED_BYTES", room_for_copies)
    reader, x = TorchReader(), torch.randn(6, 5, 40, generator=torch.Generator().manual_seed(0))
    for tensor in (x, x.transpose(0, 2), x[:, 1:, ::3], x.half(), x.bfloat16(), (x * 30).int(), (x * 30).long(), x > 0):
        layout, packed = reader.read_now(tensor.to("npu"))
        own, expected = Statistics.unpack(packed), Statistics.unpack(reader.read(tensor)[1])
        assert layout.device == "npu:0" and own[4:9] == expected[4:9]
        assert [*own[:4], *own.sketch] == pytest.approx([*expected[:4], *expected.sketch], rel=1e-4, abs=1e-3)


@both_modes
def test_a_healthy_job_is_clean_and_unchanged(record, mode):
    expected, run = train(), record(train, level="op", steps=1, include="Net.gate")
    assert run.results == [expected] and [finding.severity for finding in run.findings] == ["info"], str(run)
    assert column(run, "SELECT DISTINCT module FROM records WHERE name = 'npu.npu_silu'") == ["Net.gate"]


@both_modes
def test_a_stale_layer_of_a_copy_is_found(record, mode):
    def train_and_sync():
        model, other = Net(), Net().requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            sent = {name: own for name, own in model.state_dict().items() if (step, name) != (3, "fc2.weight")}
            other.load_state_dict(sent, strict=False)
            inputs = batch(step).to("npu")
            (model(inputs) + other(inputs)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    finding = record(train_and_sync, level="auto").findings[0]
    assert (finding.kind, finding.step) == ("stale_weights", 3) and finding.where.endswith("fc2.weight")


@pytest.mark.skipif(not IS_DOUBLE, reason="only the stand-in counts waits")
@both_modes
def test_the_host_waits_at_most_once_a_step(record, mode, monkeypatch):
    monkeypatch.setattr(device_reader, "MAX_COPIED_BYTES", 100)  # one bias is copied, and operators take the rest

    def count():
        before = torch_npu.device.state.num_waits
        train()
        return torch_npu.device.state.num_waits - before

    num_at_start = 2
    assert record(count, level="step", include="*.bias").results[0] - count() <= num_at_start + 5


@pytest.mark.parametrize("mode", ["inf"], indirect=True)
def test_saving_and_checksums_need_not_wait(record, mode):
    def count():
        before = IS_DOUBLE and torch_npu.device.state.num_waits
        train()
        return IS_DOUBLE and torch_npu.device.state.num_waits - before

    options = {"task": "tensor", "crc32": True, "include": "Net.fc1", "replay": False}
    waiting, run = record(count, **options), record(count, async_save=True, **options)
    if IS_DOUBLE:
        assert run.results[0] - count() <= 2 and waiting.results[0] > 100
    query = "SELECT step, name, role, hash, crc32, seq IN (SELECT record FROM tensors) AS saved FROM records"
    assert rows(run, f"{query} ORDER BY seq") == rows(waiting, f"{query} ORDER BY seq")
    for step in (0, 4):  # the weight is written in place before its copy arrives
        place = {"name": "Net.fc1.weight", "step": step, "role": "updated"}
        assert (run.tensor(**place) == waiting.tensor(**place)).all()


@both_modes
@pytest.mark.parametrize(("level", "place"), [("module", "Net.gate"), ("op", "aten.pow (Net.gate")])
def test_an_overflow_is_placed(record, mode, level, place):
    run = record(lambda: train((2, 0)), level=level, steps=2, direction="forward")
    assert verdict(run) == ("overflow", 2, [0]) and place in run.findings[0].where, str(run)
    is_saturated = not torch_npu.npu.utils.is_support_inf_nan()
    assert ("raised its overflow flag" in str(run)) == is_saturated
    assert (rows(run, "SELECT sum(num_nan + num_inf) FROM records") == [(0,)]) == is_saturated


@both_modes
def test_the_scaler_still_sees_each_overflow(record, mode):
    expected, run = train(scale=2.0**30), record(lambda: train(scale=2.0**30), include="Net.gate")
    assert run.results == [expected] and expected[1] == 2.0**18 and run.findings == [], str(run)
    assert column(run, STEPS) == ["skip"] * 2 + ["update"] * 3 + ["exit"]


@saturating
def test_the_job_finds_the_flag_as_it_left_it(record, mode):
    def is_raised():
        return bool(torch_npu.npu_get_float_status(torch.zeros(8, device="npu")).cpu()[0])

    def look():
        model, seen = Net(), []
        model.fc2.register_forward_pre_hook(lambda *_: seen.append(is_raised()))
        for factor in (1, 1000, 1):
            model((batch(0) * factor).to("npu"))
            seen.append(is_raised())
        torch_npu.npu_clear_float_status(torch.zeros(8, device="npu"))
        probe.save("large", torch.full((4,), 3e38).to("npu"))
        return [*seen, is_raised()]

    assert record(look).results == [look()] == [[False, False, True, True, True, True, False]]


@pytest.mark.parametrize(("direction", "name"), [("forward", "npu_silu"), ("backward", "silu_backward")])
def test_a_kernel_dump_is_linked_from_the_run(record, direction, name):
    run = record(train, task="kernel", include=name, direction=direction, steps=1)
    (event,) = map(json.loads, column(run, "SELECT data FROM events WHERE kind = 'kernel_dump'"))
    assert run.results == [train()] and event["module"] == "Net.gate" and event["path"] in str(run)
    with tarfile.open(run.path / event["path"]) as archive:
        assert any("silu" in name.lower() for name in archive.getnames())


TRANSFERRED = """
import sys, torch, torch_npu, probe, test_npu
for folder in sys.argv[1:]:  # first inside the block, and then before it
    with probe.attach(folder, level="auto", live=False):
        from torch_npu.contrib import transfer_to_npu
        assert torch.ones(1).cuda().is_cuda and torch.cuda.is_initialized()
        test_npu.train((2, 0))
"""


def test_an_overflow_is_placed_after_transfer_to_npu(new_folder):
    folders = [new_folder(), new_folder()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", TRANSFERRED, *folders], env=environment, check=True)
    for run in map(probe.open, folders):
        assert verdict(run) == ("overflow", 2, [0]) and "aten.pow (Net.gate" in run.findings[0].where, str(run)
        assert "missing_records" not in [finding.kind for finding in run.findings], str(run)


def test_a_kernel_dump_needs_an_operator(new_folder):
    with pytest.raises(probe.ProbeError, match="Name one in include"), probe.attach(new_folder(), task="kernel"):
        pass


def call_hccl_directly():
    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    own, other = torch.full((3,), rank + 1.0).to("npu"), torch.zeros(3).to("npu")
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, other, peer)]):
        work.wait()
    dist.gather(own, [torch.empty_like(own) for _ in range(2)] if rank == 0 else None)

    backend = dist.new_group(backend="hccl")._get_backend(torch.device("npu"))
    backend.all_gather_into_tensor_uneven(other, own[: rank + 1], [1, 2]).wait()
    options = dist.ReduceScatterOptions()
    options.reduceOp = dist.ReduceOp.MAX
    backend.reduce_scatter_tensor_uneven(other[: rank + 1], own, [1, 2], options).wait()
    options = dist.GatherOptions()
    options.rootRank = 1
    backend.gather([[torch.empty_like(own) for _ in range(2)]] if rank else [], [own], options).wait()


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    def job():
        from test_npu import call_hccl_directly, train

        call_hccl_directly()
        train((2, 1), reduce=True)
        return dist.get_backend(), os.environ["ASCEND_RT_VISIBLE_DEVICES"], torch.npu.current_device()

    here = os.path.dirname(__file__)
    paths = [here, os.path.join(here, "..", "..", "helpers"), os.environ.get("PYTHONPATH", "")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        with embedded(resources={"NPU": 2}) if IS_DOUBLE else contextlib.nullcontext():
            return probe.ray.launch(job, 2, output=tmp_path_factory.mktemp("launched") / "run", steps=[0, 2])


def test_calls_that_bypass_the_dispatcher_are_recorded(launched):
    query = """SELECT op, peer, root, reduce_op, (SELECT list(max ORDER BY seq) FROM records
            WHERE rank = 1 AND call = c.seq AND role = 'output'), seq IN (SELECT call FROM completions WHERE rank = 1)
        AS is_done FROM collectives c WHERE rank = 1 AND op NOT IN ('all_reduce', 'broadcast', 'new_group')
        ORDER BY seq"""
    calls = rows(launched, query)
    assert calls == [
        ("send", 0, None, None, None, True),
        ("recv", 0, None, None, [1], True),
        ("all_gather", None, None, None, [1, 2], True),
        ("all_gather", None, None, None, [2], True),
        ("reduce_scatter", None, None, "MAX", [2], True),
        ("gather", None, 1, None, [1, 2], True),
    ]
    assert [finding.kind for finding in launched.findings if finding.severity != "info"] == ["overflow"]


def test_launch_finds_the_npus(launched):
    run = launched
    assert run.results == [("hccl", "0,1", 0), ("hccl", "0,1", 1)] or not IS_DOUBLE
    assert verdict(run) == ("overflow", 2, [1]) and "Net.gate" in run.findings[0].where, str(run)
