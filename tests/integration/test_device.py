"""The accelerator path. Without a GPU, the CPU stands in for one, and Triton's interpreter runs the kernel."""

import itertools

import device_double
import overflow_injection
import pytest
import torch
import torch.distributed as dist
from forked import run_ranks
from jobs import batch, loop, rows, seeded, verdict
from tensor_stats import assert_agree, on_host

import probe
from probe.worker_hooks.kernels import blocks, operators
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture
from probe.worker_hooks.torch import reader
from probe.worker_hooks.torch.device import device_reader, triton_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]


def pretend(patch, kernels):
    if DEVICE == "cpu":
        device_double.install_without_lag(patch)
    patch.setattr(device_reader, "WITH_TRITON", (DEVICE,) if kernels == "triton" else ())
    patch.setattr(device_reader, "WITHOUT_FLOAT64", (DEVICE,) if kernels == "operators in float32" else ())


def samples():
    torch.manual_seed(0)
    x = torch.randn(6, 5, 40) * (torch.rand(6, 5, 40) < 0.9)
    non_finite = x.clone()
    non_finite[0, 0, :6] = torch.tensor([torch.nan, torch.inf, -torch.inf, -torch.inf, 3e38, -3e38])
    yield from (x, non_finite, -x.abs() - 1, torch.full((3,), torch.nan), torch.tensor(2.5), torch.randn(40_000))
    yield from (x.transpose(0, 2), x[:, 1:3, ::3], x[0, 0].expand(3, 40), torch.complex(x, -x)[0])
    yield from (non_finite.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    yield from ((x * 30).to(dtype) for dtype in (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64))
    wide = torch.randn(3, 4, 48)
    for y in (wide, wide.bfloat16(), wide.half()):
        yield from (y, y.transpose(0, 1), y[0].t().contiguous().t(), y[..., :32], y[..., 1:33], y.flatten()[3:])
    yield from (
        wide * 1e-30,
        wide * 1e30,
        wide * 0,
        (wide * 1e-30).bfloat16(),
        torch.randn(2, 3, 4, 2, 3).mT[:, :2, 1:],
    )
    yield from (x.double(), x.to(torch.float8_e4m3fn))


def moved(tensor):
    """With its strides and offset."""
    storage = tensor.untyped_storage().to(device=DEVICE)
    return tensor.new_empty(0, device=DEVICE).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def settled(devices, futures):
    assert all(isinstance(future, StatsFuture) and future.result is None for future in futures)
    devices.start_copy()
    devices.collect(wait=True)
    assert devices.triton_failure is None
    return [Statistics.unpack(future.result) for future in futures]


@pytest.mark.parametrize("kernels", ["triton", "operators", "operators in float32"])
@pytest.mark.parametrize("shares_launches", [False, True])
def test_the_same_counts_and_hash_as_the_c_kernel(monkeypatch, kernels, shares_launches):
    pretend(monkeypatch, kernels)
    monkeypatch.setattr(device_reader, "ROWS_PER_PAGE", 7)
    monkeypatch.setattr(operators, "CHUNK_NUMEL", 10_000)
    tensors = [tensor for tensor in samples() if "float32" not in kernels or tensor.dtype != torch.float64]
    torch_reader = reader.TorchReader()
    with torch_reader.devices.sharing_launches() if shares_launches else torch.no_grad():
        futures = [torch_reader.read(moved(tensor))[1] for tensor in tensors]
    for tensor, got in zip(tensors, settled(torch_reader.devices, futures), strict=True):
        assert_agree(got, on_host(tensor))


@pytest.mark.parametrize("kernels", ["triton", "operators"])
def test_shards_keep_their_global_positions(monkeypatch, kernels):
    pretend(monkeypatch, kernels)
    shard, devices = torch.randn(4, 21), device_reader.DeviceReader()
    layouts = [
        blocks.shard_blocks((9, 21), [[(3, 4)], [(0, 21)]]),
        blocks.shard_blocks((4, 50), [[(0, 4)], [(13, 21)]]),
        blocks.shard_blocks((4, 64), [[(0, 4)], [(16, 21)]]),
        blocks.shard_blocks((9, 50), [[(0, 1), (5, 3)], [(1, 1), (9, 20)]]),
    ]
    with devices.sharing_launches():
        futures = [devices.measure(list(reader._pieces(shard.to(DEVICE), boxes))) for boxes in layouts]
    for boxes, got in zip(layouts, settled(devices, futures), strict=True):
        assert_agree(got, on_host(shard, boxes))


def test_the_kernel_compiles_for_real_gpus(tmp_path):
    import os
    import subprocess
    import sys

    program = """
import torch, triton
from triton.backends.compiler import GPUTarget
from probe.worker_hooks.torch.device import triton_kernel as kernels
for kernel, dtype, is_dense in ((kernels.add_one, torch.bfloat16, False), (kernels.add_many, torch.float32, True)):
    constants = dict(zip(("BITS", "VALUE"), kernels.TYPES[dtype]), THREADS=128, IS_DENSE=is_dense, IS_PACKED=True)
    signature = {name: "constexpr" if name in constants else "i64" for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {k: v for k, v in constants.items() if k in signature})
    code = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
    assert code["cubin"] and "ld.global.v4" in code["ptx"]
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_a_triton_that_fails_gives_way_to_operators(monkeypatch):
    pretend(monkeypatch, "triton")
    monkeypatch.setattr(triton_launches.TritonLaunches, "add_one", lambda *args: 1 / 0)
    monkeypatch.setattr(operators, "CHUNK_NUMEL", 100)
    tensor = torch.randn(350)
    assert_agree(Statistics.unpack(reader.TorchReader().read_now(tensor.to(DEVICE))[1]), on_host(tensor))


class SlowEvent:
    """A device that is some polls behind the host."""

    num_waits = 0

    def __init__(self, _):
        self._polls = itertools.count()

    def query(self):
        return next(self._polls) >= 3

    def synchronize(self):
        SlowEvent.num_waits += 1
        self._polls = itertools.repeat(3)


def test_late_records_get_their_steps_and_the_host_never_waits(record, monkeypatch):
    def train():
        loop(seeded().to(DEVICE), 6, data=lambda step: batch(step).to(DEVICE) / (step != 4), before=waits)

    def waits(step):
        counts.append(SlowEvent.num_waits)

    # Weights are read on the spot only where a NaN is known on the spot.
    query = "SELECT step, name, role, hash, storage IS NULL AS s FROM records WHERE role <> 'weight' ORDER BY seq"
    counts = []
    expected = rows(record(train, replay=False), query)
    pretend(monkeypatch, "operators")
    monkeypatch.setattr(device_reader, "enqueued_so_far", SlowEvent)
    monkeypatch.setattr("probe.storage.journal.writer.SEGMENT_BYTES", 15_000)
    run = record(train, replay=False)
    assert rows(run, query) == expected
    assert verdict(run) == ("overflow", 4, [0])
    # Step 0 looks once whether the weights are updated by hand.
    assert len(set(counts[-5:])) == 1


@pytest.mark.skipif(DEVICE != "cpu", reason="test_cuda.py has the real thing")
@pytest.mark.parametrize("fault", ["log", "derivative", "loss", "transient"])
def test_late_records_trigger_a_replay(record, monkeypatch, fault):
    plan = overflow_injection.Plan(0, fault=fault)
    pretend(monkeypatch, "operators")
    monkeypatch.setattr(device_reader, "enqueued_so_far", SlowEvent)
    run = record(lambda: overflow_injection.train(plan), level="auto")
    assert overflow_injection.score(plan, run) == (True, True), str(run)


@pytest.mark.skipif(DEVICE != "cpu", reason="test_cuda.py has the real thing")
@pytest.mark.parametrize(("fault", "layer"), [("miscompiled", "Model.blocks.1.down"), ("transient", None)])
def test_late_records_name_a_compiled_layer_only_if_the_fault_comes_again(record, monkeypatch, fault, layer):
    plan = overflow_injection.Plan(0, fault=fault, compiled="whole")
    pretend(monkeypatch, "operators")
    monkeypatch.setattr(device_reader, "enqueued_so_far", SlowEvent)
    run = record(lambda: overflow_injection.train(plan), level="auto")
    assert overflow_injection.score(plan, run) == (layer is not None, True), str(run)
    assert run.findings[0].evidence["replay"]["first_nonfinite"] == layer


@pytest.mark.skipif(DEVICE != "cpu", reason="test_cuda.py has the real thing")
@pytest.mark.parametrize("shared_launch", ["works", "fails"])
def test_the_short_path_writes_the_same_records(record_ranks, shared_launch):
    def train():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(seeded(), mesh=dist.init_device_mesh("cpu", (2,)))
        loop(model, 1)

    def on_device():
        patch = pytest.MonkeyPatch()
        device_double.install_without_lag(patch)
        patch.setattr(device_reader, "WITH_TRITON", ("cpu",))
        if shared_launch == "fails":
            patch.setattr(triton_launches.TritonLaunches, "add_many", lambda *args: 1 / 0)
        with probe.attach(folder):
            train()

    query = """SELECT rank, name, role, slot, shape, global_positions, placement IS NULL AS p, hash, min, storage,
        requires_grad FROM records WHERE kind <> 'collective' ORDER BY rank, seq"""
    expected = record_ranks(train, 2)
    folder = expected.path.with_name("on-device")
    run_ranks(on_device, 2)
    assert rows(probe.open(folder), query) == rows(expected, query)
