"""msprobe's files, written here from their format, and its configuration."""

import json
import math
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import column, only_error, rows, verdict
from msprobe_dumps import call, ending_in, tensor, write

import probe
from probe.interop.msprobe import tensor_files
from probe.worker_hooks.config import Capture

NAN = math.nan


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_mask_is_passed_over_and_both_forms_of_stacks_are_read(tmp_path, is_grouped):
    frames = ["File /lib/torch/nn.py, line 3, in log, \n x", "File /job/train.py, line 9, in forward, \n y"]
    stacks = {"0": [["Torch.log.0.forward"], frames]} if is_grouped else {"Torch.log.0.forward": frames}
    for rank, value in enumerate([0.5, NAN]):
        masked = tensor(-math.inf, 1.0)
        data = {
            "Tensor.masked_fill.0.forward": call([tensor()], [masked]),
            "Functional.softmax.0.forward": call([masked], [tensor(0, 1)]),
            "Torch.log.0.forward": call([tensor()], [tensor(value)]),
        }
        write(tmp_path, data | ending_in(value), rank=rank, stacks=stacks)
    error = only_error(probe.open(tmp_path))
    assert (error.ranks, error.source) == ([1], "/job/train.py:9") and "Torch.log.0.forward" in error.where


def test_a_norm_that_overflowed_by_itself_is_no_overflow(tmp_path):
    large = tensor(2000, 2000, "torch.float16", (4096,), Norm=math.inf)
    write(tmp_path, {"Torch.abs.0.forward": call([large], [large])})
    run = probe.open(tmp_path)
    assert {finding.severity for finding in run.findings} == {"info"}
    assert set(rows(run, "SELECT max, num_inf FROM records")) == {(2000, 0)}


def test_a_stale_receive_buffer_is_not_taken_for_what_was_sent(tmp_path):
    for rank in range(2):
        peer = {"type": "int", "value": 1 - rank}
        sent, stale = tensor(rank), tensor(NAN)
        data = {"Distributed.isend.0.forward": call([sent, peer], [sent, peer])}
        data["Distributed.irecv.0.forward"] = call([stale, peer], [stale, peer])
        write(tmp_path, data, rank=rank)
    run = probe.open(tmp_path)
    assert {finding.severity for finding in run.findings} == {"info"}
    assert column(run, "SELECT num_joined FROM aligned") == [2] * 4


def test_placements_are_read(tmp_path):
    shard = tensor(device_mesh=[0, 1], placements=[{"Shard": {"dim": 1}}])
    write(tmp_path, {"Functional.linear.0.forward": call([shard], [shard])})
    assert rows(probe.open(tmp_path), "SELECT placements, global_shape FROM placements") == [(["Shard(1)"], [4, 16])]


def test_mindspores_dump_is_read_with_its_tensors(tmp_path):
    values = np.array([[1, np.nan], [3, 4]], np.float32)
    fine = tensor(dtype="Float32", type="mindspore.Tensor")
    bad = tensor(NAN, dtype="BFloat16", shape=(2, 2), type="mindspore.Tensor", data_name="out.npy")
    data = {"Mint.log.0.forward": call([fine], [bad]), "Cell.head.Dense.forward.0": call([fine], [bad])}
    own = write(tmp_path, data, level="mix", task="tensor")
    (own / "construct.json").write_text(json.dumps({"Mint.log.0.forward": "Cell.head.Dense.forward.0"}))
    (own / "dump_tensor_data").mkdir()
    np.save(own / "dump_tensor_data/out.npy", values)
    run = probe.open(tmp_path)
    assert "Mint.log.0.forward (Model.head)" in run.findings[0].where and "1 NaN of 4" in str(run)
    assert run.tensor("Model.head").dtype.name == "bfloat16"


def test_a_monitors_gradient_before_the_reduction_names_the_rank(tmp_path):
    for rank in range(2):
        folder = tmp_path / f"Jan01-rank{rank}-abc"
        folder.mkdir()
        for kind, is_bad in (("grad_unreduced", rank == 1), ("grad_reduced", True)):
            cells = "nan;nan;nan;nan;3" if is_bad else "-1,5;1;2;0;0"
            lines = ["vpp_stage;name;step;min;max;norm;mean;nans", f"0;module.fc.weight;4;{cells}"]
            (folder / f"{kind}_4-4.csv").write_text("\r\n".join(lines), "utf-8-sig")
    run = probe.open(tmp_path)
    assert verdict(run) == ("overflow", 4, [1])
    assert column(run, "SELECT value FROM series WHERE metric = 'min'") == [-1.5]


@pytest.mark.parametrize("size", [float, str])
def test_sizes_that_another_tool_saved_as_floats_or_text(tmp_path, size):
    write(tmp_path, {"Torch.abs.0.forward": call([], [tensor(shape=map(size, (4, 8)))])})
    assert column(probe.open(tmp_path), "SELECT shape FROM records") == [[4, 8]]


def test_a_file_whose_keys_were_sorted_places_nothing(tmp_path):
    path = write(tmp_path, {"Torch.log.0.forward": call([tensor()], [tensor(NAN)])} | ending_in(NAN)) / "dump.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    run = probe.open(tmp_path)
    assert [finding.kind for finding in run.findings if finding.severity == "error"] == ["missing_records"]
    assert "was saved with sorted keys" in str(run)


def test_an_empty_dump_is_not_called_clean(tmp_path):
    write(tmp_path, {})
    assert str(probe.open(tmp_path)).startswith("no verdict")


def test_two_dumps_in_one_folder_are_refused(tmp_path):
    for name in ("a", "b"):
        write(tmp_path / name, ending_in(1))
    with pytest.raises(probe.ProbeError, match="several dumps"):
        probe.open(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64, torch.float8_e5m2])
def test_a_saved_tensor_is_read_without_torch(tmp_path, dtype):
    saved = torch.arange(24).reshape(4, 6).to(dtype).T[1:]
    torch.save(saved, tmp_path / "x.pt")
    loaded = tensor_files.load(tmp_path / "x.pt", str(dtype).removeprefix("torch."))
    assert loaded.astype(float).tolist() == saved.double().tolist()


def test_a_tensor_file_never_runs_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    own = write(tmp_path / "dump", {"Torch.abs.0.forward": call([tensor(data_name="x.pt")], [])}, task="tensor")
    (own / "dump_tensor_data").mkdir()
    with zipfile.ZipFile(own / "dump_tensor_data/x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(Maker()))
    assert "only weights are loaded" in str(probe.open(tmp_path / "dump")) and not (tmp_path / "made").exists()


KEYS = st.sampled_from(
    ["input_args", "input_kwargs", "input", "output", "parameters", "shape", "dtype", "Max", "value"]
)
LEAVES = st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.just(tensor()) | st.just(tensor(NAN))
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4))
NAMES = ["Torch.add.0.forward", "Torch.add.0.backward", "Distributed.all_reduce.0.forward", "x.0.debug", "nonsense"]
NAMES += [f"Module.a.Linear.{part}.0" for part in ("forward", "backward", "parameters_grad")]


@pytest.mark.slow
@settings(max_examples=60)
@given(data=st.dictionaries(st.sampled_from(NAMES), st.dictionaries(KEYS, VALUES) | VALUES))
def test_any_content_gives_a_verdict(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("any")
    for rank in range(2):
        write(folder, data, rank=rank, level="mix")
    assert "could not be judged" not in str(probe.open(folder))


def options_of(tmp_path, **content):
    (tmp_path / "config.json").write_text(json.dumps({"dump_path": "./dump"} | content))
    return Capture.from_options({"config": tmp_path / "config.json"})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"level": "L0", "rank": [0, "2-3"], "step": ["4-6"]}, {"level": "module", "ranks": "0,2-3", "steps": "4-6"}),
        ({"task": "tensor", "tensor": {"data_mode": ["forward"]}}, {"task": "tensor", "direction": "forward"}),
        ({"statistics": {"summary_mode": "md5", "list": ["fc2"]}}, {"crc32": True, "include": ["*fc2*"]}),
        ({"task": "overflow_check", "overflow_check": {"overflow_nums": 2}}, {"task": "overflow", "max_overflows": 2}),
        (
            {"task": "free_benchmark", "free_benchmark": {"pert_mode": "to_cpu"}},
            {"task": "self_check", "self_check": {"oracle": "cpu"}},
        ),
        (
            {"task": "free_benchmark", "free_benchmark": {"if_preheat": True, "preheat_step": 15, "max_sample": 20}},
            {"task": "self_check"},
        ),
        ({"task": "tensor", "async_dump": True}, {"task": "tensor", "async_save": True}),
        ({"statistics": {"summary_mode": "hash"}}, {}),
        ({"statistics": {"summary_mode": ["max", "zero count", "md5"]}}, {"crc32": True}),
        (
            {"statistics": {"scope": ["Functional.linear.1.forward", "Tensor.__add__.3.forward"]}},
            {"scope": ["*mm:1", "add:3"]},
        ),
        (
            {"task": "tensor", "level": "L2", "tensor": {"list": ["Torch.relu.0.forward"], "backward_input": "g.pt"}},
            {"task": "kernel", "include": "*relu*", "direction": "backward"},
        ),
        ({"task": "exception_dump", "level": "L2", "step": [3]}, {"task": "kernel", "kernels": {"only": "exception"}}),
        (
            {"level": "L2", "statistics": {"device": "device", "precision": "low", "list": ["name-regex(Default/.+)"]}},
            {
                "task": "kernel",
                "kernels": {
                    "names": "name-regex(Default/.+)",
                    "data": "statistics",
                    "taken_on": "device",
                    "precision": "low",
                },
            },
        ),
        (
            {"level": "L2", "statistics": {"device": "device", "summary_mode": ["hash", "nan count"]}},
            {"task": "kernel", "kernels": {"data": "statistics", "categories": ["min", "max", "hash", "counts"]}},
        ),
    ],
)
def test_a_configuration_is_honoured(tmp_path, theirs, ours):
    assert options_of(tmp_path, **theirs) == Capture.from_options({"level": "op"} | ours)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"risk_level": "CORE"}, "risk_level.*include and exclude"),
        ({"task": "grad_probe"}, "grad_probe.*monitors=1"),
        ({"statistics": {"lsit": []}}, "lsit"),
        ({"statistics": {"summary_mode": ["max", "median"]}}, "summary_mode.*median"),
        ({"statistics": {"scope": ["Torch.relu.0.backward", "Torch.relu.1.backward"]}}, "scope.*forward call"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, theirs, words):
    with pytest.raises(probe.ProbeError, match=words):
        options_of(tmp_path, **theirs)


def monitor_options(tmp_path, content):
    (tmp_path / "monitor.json").write_text(json.dumps(content))
    return Capture.from_options({"config": tmp_path / "monitor.json"})


SERIES = {"every": 1, "spectra": False, "attention": False}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {"targets": {}, "wg_distribution": True, "ops": ["norm"], "format": "csv", "ur_distribution": False},
            {"level": "step", "monitors": SERIES},
        ),
        (
            {"targets": {"0:module.layers.1": {}}, "xy_distribution": True, "forward_only": True, "module_ranks": [2]},
            {"include": "layers.1", "direction": "forward", "ranks": 2, "monitors": SERIES},
        ),
        (
            {"mv_distribution": True, "start_step": 5, "step_interval": 10, "collect_times": 3},
            {"level": "step", "steps": range(5, 35, 10), "monitors": SERIES},
        ),
        (
            {"recording_l2_features": True, "l2_targets": {"attention_hook": ["0:core"], "linear_hook": []}},
            {"level": "step", "monitors": {"every": 1, "attention": {"names": "core", "layout": "s,b,h,d"}}},
        ),
        ({"print_struct": True}, {"task": "structure"}),
        (
            {"rank": [0], "stop_step": 4, "monitors": {"module": {"targets": ["mlp"]}, "param": {"enabled": False}}},
            {"ranks": 0, "steps": "0-3", "include": "*mlp*", "monitors": SERIES},
        ),
        ({"monitors": {"weight_grad": {"enabled": True}}}, {"level": "step", "monitors": SERIES}),
    ],
)
def test_a_monitors_configuration_is_translated(tmp_path, theirs, ours):
    assert monitor_options(tmp_path, theirs) == Capture.from_options(ours)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"ur_distribution": True}, "ur_distribution.*update_ratio"),
        ({"dynamic_on": True}, "dynamic_on"),
        ({"step_interval": 0}, "step_interval.*from 1"),
        ({"targets": ["fc1"]}, "targets.*an object"),
        ({"recording_l2_features": True, "l2_targets": {"moe_router_logit_hook": ["0:gate"]}}, "moe_router_logit"),
        ({"opts": []}, "opts"),
    ],
)
def test_a_monitors_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, theirs, words):
    with pytest.raises(probe.ProbeError, match=words):
        monitor_options(tmp_path, {"wg_distribution": True} | theirs)
