"""`probe.compare` on checkpoints that torch and safetensors have written."""

import argparse
import json
import os
import shutil
import tracemalloc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from commands import command
from forked import run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import loop, seeded
from safetensors.torch import save_file
from torch import nn

import probe
from probe.comparison.numerics import exact


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(exact, "CHUNK_NUMEL", 50)


def weights():
    return seeded().state_dict()


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


@pytest.fixture
def reference(tmp_path):
    return saved(tmp_path / "reference.safetensors", weights())


def differences(comparison):
    rows = comparison.table.to_pylist()
    return {row["name"]: row["difference"] for row in rows if row["difference"] != "identical"}


def assert_identical(comparison, num_tensors=4):
    assert str(comparison).startswith(f"bit-identical in {num_tensors} tensors\nrun: "), str(comparison)


def test_every_dtype_and_view_is_read_as_torch_has_it(tmp_path):
    x = torch.randn(6, 5, 8) * 20
    names = ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "bool", "int8", "int64"]
    tensors = {name: x.to(getattr(torch, name)) for name in names}
    tensors |= {"uint16": x.abs().to(torch.uint16), "scalar": x[1, 2, 3], "empty": x[:0], "nan": x.log()}
    tensors |= {"transposed": x.permute(2, 0, 1), "sliced": x[2:, 1:4, ::3], "expanded": x[3, 0].expand(9, 8)}
    dense = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    run = saved(tmp_path / "a.pt", tensors)
    assert_identical(probe.compare(run, saved(tmp_path / "b.safetensors", dense)), len(tensors))
    wide = {name: tensor.to(torch.complex128) for name, tensor in dense.items()}
    comparison = probe.compare(run, saved(tmp_path / "c.pt", wide))
    assert comparison.ok and set(comparison.table["max_abs_error"].to_pylist()) == {0}, str(comparison)


def test_each_kind_of_difference_and_its_metrics(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(12, 12)
    nudged = x.clone()
    nudged[11, 11] += 1e-3
    changed = {
        "cast": x.bfloat16(),
        "last bit": torch.nextafter(x, x + 1),
        "transposed": x.t(),
        "nudged": nudged,
        "scaled": x * 1.5,
        "nan": x.where(x < 2, torch.nan),
        "cut": x[1:],
    }
    reference = dict.fromkeys(changed, x) | {"count": torch.tensor(2**60)}
    run = saved(tmp_path / "a.pt", changed | {"count": torch.tensor(2**60 + 1)})
    comparison = probe.compare(run, saved(tmp_path / "b.pt", reference))
    kinds = ["dtype", "rounding", "order", "values", "values", "non-finite", "shape", "values"]
    assert differences(comparison) == dict(zip(reference, kinds, strict=True))
    errors = [(finding.evidence["cause"], finding.where) for finding in comparison.findings[:4]]
    assert errors == [("shape", "cut"), ("non-finite", "nan"), ("order", "transposed"), ("values", "scaled")]
    assert "2 more of 8 differ so: nudged, count" in str(comparison) and not comparison.ok
    row = comparison.table.to_pylist()[4]
    measured = [row[name] for name in ("distance", "factor", "cosine", "max_abs_error", "reference_norm")]
    assert measured == pytest.approx([1 / 3, 1.5, 1, x.abs().max().item() / 2, x.norm().item()], rel=1e-5)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_objects_and_wrappers_are_looked_through_and_no_code_runs(tmp_path, reference):
    state = {f"module._orig_mod.{name}": nn.Parameter(tensor) for name, tensor in weights().items()}
    content = {"args": argparse.Namespace(lr=0.1), "trap": Trap(tmp_path / "ran"), "model": state, "loop": []}
    content["loop"].append(content)
    assert_identical(probe.compare(saved(tmp_path / "nested.ckpt", content), reference))
    assert not (tmp_path / "ran").exists()
    assert_identical(probe.compare(saved(tmp_path / "module.pt", seeded()), reference))


def test_what_is_not_compared_is_named(tmp_path, reference):
    state = weights() | {"extra": torch.ones(2)}
    state["fc1.weight"] = state["fc1.weight"].to_sparse()
    comparison = probe.compare(saved(tmp_path / "a.pt", state), reference)
    unmatched = {row["name"]: row["reason"] for row in comparison.unmatched.to_pylist()}
    assert unmatched == {"fc1.weight": "it is a sparse tensor", "extra": "only in the run"}
    assert comparison.ok and "warning: 2 tensors could not be compared" in str(comparison)

    renamed = saved(tmp_path / "b.pt", {name.replace("fc", "layer"): tensor for name, tensor in weights().items()})
    assert [finding.kind for finding in probe.compare(renamed, reference).findings] == ["too_little_overlap"]
    assert_identical(probe.compare(renamed, reference, names={"layer1": "fc1", "layer2": "fc2"}))


def test_noise_allows_what_a_rerun_differs_by(tmp_path, reference):
    def noisy(name, size):
        return saved(tmp_path / name, {key: value * (1 + size) for key, value in weights().items()})

    noise = noisy("noise.pt", 1e-4)
    assert probe.compare(noisy("near.pt", 3e-4), reference, noise=noise).ok
    assert not probe.compare(noisy("far.pt", 5e-4), reference, noise=noise).ok


def save_sharded(folder):
    """FSDP2 over tensor parallelism, with uneven shards, in three ways."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = seeded(odd_net)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    state = fully_shard(model, mesh=mesh["dp"]).state_dict()
    dcp.save({"model": state, "step": 3}, checkpoint_id=folder / "dcp")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), save_distributed=True))
    saved(folder / "ranks" / f"model_rank_{dist.get_rank()}.pt", state)


def odd_net():
    return nn.Sequential(nn.Linear(7, 16), nn.Linear(16, 5), nn.Linear(5, 1))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    run_ranks(lambda: save_sharded(folder), 4)
    return folder


@pytest.mark.parametrize("layout", ["dcp", "safetensors", "ranks"])
def test_shards_are_joined_where_their_files_say(sharded, tmp_path, layout):
    state = seeded(odd_net).state_dict()
    assert_identical(probe.compare(sharded / layout, saved(tmp_path / "whole.pt", state)), 6)
    assert_identical(probe.compare(sharded / "dcp", sharded / layout), 6)
    state["1.weight"][4, 15] *= 2
    assert differences(probe.compare(saved(tmp_path / "other.pt", state), sharded / layout)) == {"1.weight": "values"}


@pytest.mark.parametrize(("layout", "file"), [("dcp", "__1_0.distcp"), ("ranks", "model_rank_1.pt")])
def test_a_missing_shard_gives_no_verdict(sharded, tmp_path, layout, file):
    shutil.copytree(sharded / layout, tmp_path / "copy", ignore=shutil.ignore_patterns(file))
    with pytest.raises(probe.ProbeError, match=r"(missing|of its \d+ elements).*all its files"):
        probe.compare(tmp_path / "copy", sharded / "dcp")


def as_megatron(folder, num_shards, num_stages, spoil=None):
    torch.manual_seed(0)
    layers = [{"up": torch.randn(24, 6), "down": torch.randn(6, 24), "norm": torch.randn(6)} for _ in range(4)]
    for stage in range(num_stages):
        for shard in range(num_shards):
            state = {}
            for index, layer in enumerate(layers[stage * 4 // num_stages : (stage + 1) * 4 // num_stages]):
                state[f"decoder.layers.{index}.up"] = layer["up"].chunk(num_shards, 0)[shard]
                state[f"decoder.layers.{index}.down"] = layer["down"].chunk(num_shards, 1)[shard]
                state[f"decoder.layers.{index}.norm"] = layer["norm"] + ((shard, stage, index) == spoil)
            name = f"mp_rank_{shard:02}_{stage:03}" if num_stages > 1 else f"mp_rank_{shard:02}"
            saved(folder / name / "model_optim_rng.pt", {"model": state})
    return folder


@pytest.mark.parametrize("layout", [(1, 1), (2, 2), (3, 4)])
def test_plain_shards_and_stages_are_joined_by_their_shapes(tmp_path, layout):
    reference = as_megatron(tmp_path / "reference", *layout)
    assert_identical(probe.compare(as_megatron(tmp_path / "run", 2, 2), reference), 12)
    comparison = probe.compare(as_megatron(tmp_path / "spoilt", 2, 2, spoil=(1, 1, 0)), reference)
    assert differences(comparison) == {"model.decoder.layers.2.norm": "values"}
    assert "the run's is in mp_rank_01_001/model_optim_rng.pt" in str(comparison)


def test_a_folder_of_transformers(tmp_path, reference):
    files = {name: f"model-{index // 2}.safetensors" for index, name in enumerate(weights())}
    for file in set(files.values()):
        saved(tmp_path / "hf" / file, {name: tensor for name, tensor in weights().items() if files[name] == file})
    saved(tmp_path / "hf/optimizer.pt", {"state": torch.ones(1)})
    (tmp_path / "hf/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_identical(probe.compare(tmp_path / "hf", reference))
    (tmp_path / "hf/model-1.safetensors").unlink()
    with pytest.raises(probe.ProbeError, match=r"lists model-1\.safetensors, which is missing"):
        probe.compare(tmp_path / "hf", reference)


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(exact, "CHUNK_NUMEL", 1 << 13)
    x = torch.randn(512, 2048)
    run, reference = saved(tmp_path / "a.pt", {"x": x * 2}), saved(tmp_path / "b.safetensors", {"x": x})
    probe.compare(reference, reference)  # for its imports
    tracemalloc.start()
    try:
        assert not probe.compare(run, reference).ok
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()


@settings(max_examples=60, deadline=None)
@given(suffix=st.sampled_from([".pt", ".safetensors"]), at=st.integers(0, 700), byte=st.binary(max_size=1))
def test_a_damaged_file_gives_a_verdict_or_a_clear_error(tmp_path_factory, suffix, at, byte):
    good = saved(tmp_path_factory.mktemp("damaged") / f"good{suffix}", weights())
    content = good.read_bytes()
    bad = good.with_stem("bad")
    bad.write_bytes(content[:at] + byte + (content[at + 1 :] if byte else b""))
    try:
        assert probe.compare(bad, good).findings is not None and byte
    except probe.ProbeError as error:
        assert str(bad) in str(error)


def test_the_command(tmp_path, reference, record):
    trained = saved(tmp_path / "trained.pt", loop().state_dict())
    assert command("compare", reference, reference).returncode == 0
    done = command("compare", trained, reference, "--json", "-o", tmp_path / "table.csv")
    assert done.returncode == 1 and json.loads(done.stdout)["findings"][0]["evidence"]["cause"] == "values"
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 5
    torch.save(weights(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    for arguments, words in [
        (("compare", record(loop).path, reference), "is no checkpoint"),
        (("compare", tmp_path / "none.pt", reference), "no such file"),
        (("compare", tmp_path / "old.pt", reference), "since torch 1.6"),
        (("compare", saved(tmp_path / "bare.pt", {"step": 1}), reference), "holds no tensor"),
        (("compare", trained, reference, "--steps", "1"), "has no steps"),
        (("report", trained, reference), "has no page"),
    ]:
        done = command(*arguments)
        assert done.returncode == 2 and words in done.stderr, done
