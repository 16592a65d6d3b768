"""What MindSpore does only on an NPU. The CPU runs our operators, and stand-ins give the flag and statistics."""

import json
import subprocess
import tarfile
import types

import mindspore as ms
import numpy as np
import pytest
from cell_jobs import Net, loop, rows, verdict
from mindspore import nn

import probe
from probe.worker_hooks.config import Capture
from probe.worker_hooks.kernels import operators
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture
from probe.worker_hooks.mindspore import cann, compat, device_reader, dump_files, dump_settings
from probe.worker_hooks.mindspore.reader import MindSporeReader


def test_the_operators_give_the_hash_and_sketch_of_the_c_kernel(monkeypatch):
    values = np.random.default_rng(0).normal(0, 20, (4, 5, 6))
    spoilt = np.where(values > 30, np.nan, np.where(values < -30, -np.inf, values))
    tensors = [ms.Tensor(values, ms.float32).astype(getattr(ms, name)) for name in device_reader.DTYPES]
    tensors += [ms.Tensor(spoilt, ms.float32), tensors[0].transpose(2, 0, 1), ms.Tensor(2.5), tensors[0] * 1e30]
    reader = MindSporeReader()
    expected = [Statistics.unpack(reader.read(tensor)[1]) for tensor in tensors]
    monkeypatch.setattr(device_reader, "MEASURED_IN_PLACE", ("cpu",))
    monkeypatch.setattr(operators, "CHUNK_NUMEL", 100)
    futures = [reader.read(tensor)[1] for tensor in tensors]
    assert all(isinstance(future, StatsFuture) and future.result is None for future in futures)
    reader.device.fetch()
    for own, host in zip((Statistics.unpack(future.result) for future in futures), expected, strict=True):
        assert own[4:9] == host[4:9]
        assert [*own[:4], *own.sketch] == pytest.approx([*host[:4], *host.sketch], abs=1e-5 * host.norm)


def test_an_overflow_is_placed_from_records_taken_by_operators(record, monkeypatch):
    monkeypatch.setattr(device_reader, "MEASURED_IN_PLACE", ("cpu",))
    run = record(lambda: loop(spoilt_at=(1, 0)), steps=1, exclude="*.norm")
    assert run.results == [loop(spoilt_at=(1, 0))] and verdict(run)[:3] == ("overflow", 1, [0])
    assert verdict(run)[3].startswith("Net.gate")


def test_saturation_is_placed_and_the_flag_is_handed_back(record, monkeypatch):
    flag = types.SimpleNamespace(is_raised=False)

    class Saturating(nn.Cell):
        def construct(self, x):
            flag.is_raised |= bool(x.max() > 50)
            return x.clamp(-50, 50)

    def train():
        model, seen = Net(), []
        model.gate = Saturating()
        loop(model, 2, spoilt_at=(1, 0), reduce=lambda gradients: seen.append(flag.is_raised) or gradients)
        return seen

    for primitive, call in (
        (compat.NPUGetFloatStatusV2, lambda _, status: status + int(flag.is_raised)),
        (compat.NPUClearFloatStatusV2, lambda _, status: setattr(flag, "is_raised", False)),
    ):
        monkeypatch.setattr(primitive, "__call__", call)
    monkeypatch.setattr(device_reader, "ops", types.SimpleNamespace(**vars(ms.ops)))
    device_reader.ops.add = lambda x, y: setattr(flag, "is_raised", flag.is_raised or bool((x + y).isinf().any()))
    monkeypatch.setattr(device_reader, "MEASURED_IN_PLACE", ("cpu",))
    monkeypatch.setattr(compat, "saturates", lambda: True)
    run = record(train, steps=1, include=["Net.gate", "Net.fc2"])
    assert run.results == [[False, True]] and verdict(run)[3].startswith("Net.gate"), str(run)


@pytest.mark.parametrize(
    ("kernels", "common", "e2e"),
    [
        ({"names": "MatMul", "synchronous": False}, {"dump_mode": 1, "kernels": ["MatMul"]}, {"enable": False}),
        (
            {"data": "statistics"},
            {"saved_data": "statistic", "statistic_category": ["min", "max", "avg", "l2norm"], "iteration": "3|4"},
            {"stat_calc_mode": "device"},
        ),
        ({"data": "statistics", "categories": "counts"}, {"input_output": 2}, {"stat_calc_mode": "host"}),
        (
            {"data": "statistics", "categories": ["min", "max", "hash"]},
            {"statistic_category": ["min", "max", "hash"]},
            {"stat_calc_mode": "host"},
        ),
        (
            {"data": "statistics", "taken_on": "host", "precision": "low"},
            {},
            {"stat_calc_mode": "host", "device_stat_precision_mode": "low"},
        ),
        ({"only": "overflow"}, {"op_debug_mode": 3, "overflow_number": 8, "input_output": 0}, {"enable": True}),
        ({"only": "exception"}, {"op_debug_mode": 4, "iteration": "all", "input_output": 1}, {}),
    ],
)
def test_the_dump_settings(tmp_path, kernels, common, e2e):
    capture = Capture.from_options({"task": "kernel", "steps": "3-4", "side": "outputs", "kernels": kernels})
    written = json.loads(json.dumps(dump_settings.settings(capture, tmp_path, is_on_npu=True)))
    assert written["common_dump_settings"].items() >= common.items()
    assert written["e2e_dump_settings"].items() >= e2e.items()
    assert set(written["common_dump_settings"]["support_device"]) >= set(range(16))
    on_cpu = dump_settings.settings(capture, tmp_path, is_on_npu=False)["common_dump_settings"]
    assert (on_cpu["op_debug_mode"], on_cpu["saved_data"]) == (0, "tensor")


STATISTICS = """\
Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,L2Norm Value
Log,Default_Log-op0,0,0,10,input,0,24,float32,"(2,3)",2,-1,3.5
Log,Default_Log-op0,0,0,11,output,0,24,float32,"(2,3)",nan,nan,nan
Mul,Default_Mul-op0,0,0,12,input,0,24,float32,"(2,3)",nan,nan,nan
Mul,Default_Mul-op0,0,0,13,output,0,4,float32,"()",nan,nan,nan
"""


def test_a_file_of_statistics_is_read_back(record, monkeypatch, tmp_path):
    monkeypatch.setattr(dump_settings, "prepare", lambda *_: tmp_path / "dump")
    model = Net()
    optimizer = nn.SGD(model.trainable_params(), 0.05)
    gradients_of = ms.value_and_grad(nn.WithLossCell(model, nn.MSELoss()), None, optimizer.parameters)

    @ms.jit
    def train_step(x):
        loss, gradients = gradients_of(x, x[:, :4])
        optimizer(gradients)
        return loss

    def train():
        (folder := tmp_path / "dump/rank_0/probe/0/0").mkdir(parents=True)
        (folder / "statistic.csv").write_text(STATISTICS)
        train_step(ms.ops.ones((2, 8)) * 1000)

    run = record(train, task="kernel", kernels={"data": "statistics"})
    assert verdict(run) == ("overflow", 0, [0], "ops.Log") and "its output has NaN\n" in str(run)
    query = "SELECT shape, min, mean, norm, num_nan, num_zero, sketch FROM records WHERE name = 'ops.Log' ORDER BY seq"
    assert rows(run, query) == [([2, 3], -1, None, 3.5, 0, None, None), ([2, 3], None, None, None, 1, None, None)]


def test_a_hash_tells_apart_kernels_with_equal_statistics():
    row = {"Shape": "(2,3)", "Min Value": "0", "Max Value": "1"}
    hashes = [dump_files.parse_summary(row | {"SHA1": digest}, "float32")[1].hash for digest in ("ab", "ab", "cd")]
    assert hashes[0] == hashes[1] != hashes[2]


CANN = r"""
#include <stdio.h>
#include <string.h>
static int is_on;
static char folder[4096];
int aclmdlInitDump(void) { return is_on++; }
int aclmdlSetDump(const char *path) {
    FILE *file = fopen(path, "r");
    int num_read = fscanf(file, "{\"dump\": {\"dump_path\": \"%4000[^\"]", folder);
    fclose(file);
    return !is_on || num_read != 1;
}
int aclmdlFinalizeDump(void) {
    fclose(fopen(strcat(folder, "/Log.0"), "w"));
    return --is_on;
}
"""


def test_one_eager_call_is_dumped_by_cann(record, monkeypatch, tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "cann.so"], input=CANN.encode(), check=True)
    monkeypatch.setattr(cann, "LIBRARY", str(tmp_path / "cann.so"))
    monkeypatch.setattr(cann, "is_in_use", lambda: True)
    monkeypatch.setattr(dump_settings, "prepare", lambda *_: tmp_path / "dump")
    run = record(loop, task="kernel", include="Log", steps=1)
    ((data,),) = rows(run, "SELECT data FROM events WHERE kind = 'kernel_dump'")
    event = json.loads(data)
    assert run.results == [loop()] and (event["name"], event["module"]) == ("ops.Log", "Net.gate")
    with tarfile.open(run.path / event["path"]) as archive:
        assert archive.getnames() == ["Log.0"]


def test_a_device_that_is_not_there(cluster, new_folder):
    for name, fix in (("npu", "Install Ascend's driver and CANN"), ("cuda", "built for Ascend and the CPU")):
        with pytest.raises(probe.ProbeError, match=f"^.*{fix}.*$"):
            probe.ray.launch(print, 2, output=new_folder(), framework="mindspore", device=name)
