"""What only a real GPU can show. CI has none, so run these on a machine that does."""

import json
import time

import pytest
import real_gpu
import torch
import torch.distributed as dist
from jobs import batch, column, llama, loop, only_error, rank, rows, seeded, verdict
from recording import events_of
from tensor_stats import assert_agree, on_host
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import probe
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.torch.reader import TorchReader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LEVELS = ["step", "auto", "module", "op"]


def on_gpu(step):
    return batch(step).cuda()


def weights(model):
    return [getattr(weight, "_local_tensor", weight).flatten().tolist() for weight in model.parameters()]


def busy(seconds):
    torch.cuda._sleep(int(2e9 * seconds))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_large_tensors_agree_with_the_c_kernel(dtype):
    torch.manual_seed(0)
    x = torch.randn(1024, 64, 2112, dtype=dtype, device="cuda").relu() - 0.25
    non_finite = x.clone()
    non_finite[700, 3, 5:8] = torch.tensor([torch.nan, torch.inf, 1e38])
    tensors = [x, non_finite, x.flatten()[:-5], x.transpose(0, 1), x[:64].permute(1, 2, 0), x[..., 1:]]
    reader = TorchReader()
    with reader.devices.sharing_launches():
        futures = [reader.read(tensor)[1] for tensor in tensors]
    for tensor, future in zip(tensors, futures, strict=True):
        expected = on_host(tensor.cpu())
        assert_agree(Statistics.unpack(reader.read_now(tensor)[1]), expected)
        assert_agree(Statistics.unpack(future.result), expected)
    assert reader.devices.triton_failure is None


def test_a_tensor_of_more_than_four_billion_elements():
    x = torch.ones((1 << 32) + 48, dtype=torch.bfloat16, device="cuda")
    x[-1], x[-20] = 7, 0
    found = Statistics.unpack(TorchReader().read_now(x)[1])
    assert (found.min, found.max, found.num_zero, found.mean) == (0, 7, 1, pytest.approx(1))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("setup", ["bf16", "scaler", "fused scaler", "checkpointing", "compiled"])
def test_the_training_is_unchanged(record, level, setup):
    def train():
        model = llama(attention_dropout=0.1, attn_implementation="eager").cuda().train()
        if setup == "checkpointing":
            model.gradient_checkpointing_enable()
        run = torch.compile(model, backend="aot_eager") if setup == "compiled" else model
        optimizer = torch.optim.AdamW(model.parameters(), fused=setup == "fused scaler")
        scaler = torch.amp.GradScaler(init_scale=2.0**20, enabled="scaler" in setup)
        for _ in range(6):
            tokens = torch.randperm(64, device="cuda")[:32].view(2, 16)
            with torch.autocast("cuda", torch.float16 if "scaler" in setup else torch.bfloat16):
                loss = run(input_ids=tokens, labels=tokens).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return weights(model), torch.cuda.get_rng_state().tolist()

    expected, run = train(), record(train, level=level)
    assert run.results == [expected] and run.ok, str(run)
    assert column(run, "SELECT DISTINCT step FROM records WHERE role = 'grad' ORDER BY 1") == list(range(6))


@pytest.mark.parametrize("level", ["step", "module", "op"])
def test_without_replays_the_host_never_waits_for_the_device(record, level):
    def before(step):
        if step == 3:
            busy(2)
            passed.record()
        ahead.append(not passed.query())

    def train():
        data = on_gpu(0)
        loop(seeded().cuda(), 6, data=lambda _: data, before=before)

    passed, ahead = torch.cuda.Event(), []
    run = record(train, level=level, replay=False)
    assert ahead[3:] == [True] * 3 and run.findings == []
    assert column(run, "SELECT step FROM records WHERE role = 'updated' AND name LIKE '%fc1.bias'") == list(range(6))


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_bad_step_is_replayed_and_leaves_the_job_as_it_was(record, backend):
    def train():
        model = seeded(lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), Log())).cuda()
        forward = torch.compile(model, backend=backend) if backend else model
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5):
            loss = forward(on_gpu(step) * (1 + 1e4 * (step == 3))).square().mean()
            loss.backward()
            if loss.isfinite():
                optimizer.step()
            optimizer.zero_grad()
        return model[0].weight.tolist(), torch.cuda.get_rng_state().tolist()

    expected, run = train(), record(train, level="auto")
    assert run.results == [expected]
    assert verdict(run) == ("overflow", 3, [0]) and run.findings[0].where.startswith("aten.log (Sequential.2")


class Log(torch.nn.Module):
    def forward(self, x):
        return (x + 100).log()


def test_the_driver_tells_of_the_gpus_health(record):
    run = record(lambda: loop(seeded().cuda(), data=on_gpu), level="auto")
    health = [json.loads(event["data"]) for event in events_of(run) if event["kind"] == "device_health"]
    assert (health[0]["device"], health[0]["uuid"]) == ("cuda:0", f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def test_a_tensor_is_read_on_the_stream_that_made_it(record):
    def train():
        layer, x, side = torch.nn.Identity(), torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            busy(0.3)
            layer(x.add_(1)).add_(1)

    assert rows(record(train), "SELECT min, max FROM records") == [(1, 1), (1, 1)]


@pytest.mark.parametrize("level", LEVELS)
def test_a_whole_step_can_be_captured_as_a_graph(record, level):
    def train():
        model, data, graph = seeded().cuda(), on_gpu(0), torch.cuda.CUDAGraph()
        optimizer, side = torch.optim.Adam(model.parameters(), capturable=True), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loop(model, optimizer=optimizer, data=lambda _: data)
        with torch.cuda.graph(graph, stream=side):
            loop(model, 1, optimizer=optimizer, data=lambda _: data, after_backward=lambda _: time.sleep(0.6))
        for _ in range(3):
            graph.replay()
        return weights(model)

    expected, run = train(), record(train, level=level)
    assert run.results == [expected] and run.ok and "replay of a CUDA graph" in str(run)
    assert column(run, "SELECT DISTINCT step FROM records WHERE role = 'updated' AND hash IS NOT NULL ORDER BY 1") == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gives_the_same_weights(record, mode):
    def train():
        torch._dynamo.reset()
        return weights(loop(torch.compile(seeded().cuda(), mode=mode), 5, data=on_gpu))

    expected, run = train(), record(train)
    assert run.results == [expected] and run.ok


@pytest.mark.parametrize("level", ["module", "op"])
def test_an_overflow_is_placed(record, level):
    def train():
        model = seeded().cuda()
        loop(model, 4, data=on_gpu, before=lambda step: step == 2 and setattr(model.act, "forward", torch.log))

    run = record(train, level=level)
    assert verdict(run) == ("overflow", 2, [0]) and "act" in only_error(run).where


def test_an_exception_loses_no_record(record):
    def train():
        loop(seeded().cuda(), 4, data=on_gpu, after_backward=lambda step: step == 3 and (busy(0.2), 1 / 0))

    run = record(train, raises=ZeroDivisionError)
    assert [finding.kind for finding in run.findings] == ["crash"]
    assert column(run, "SELECT step FROM records WHERE role = 'loss' ORDER BY 1") == [0, 1, 2, 3]


def test_a_failed_device_keeps_the_steps_before(new_folder):
    from forked import run_ranks

    def train():
        model = loop(seeded().cuda(), data=on_gpu)
        time.sleep(0.6)
        model(on_gpu(0))[torch.tensor([99], device="cuda")].sum().item()

    run_ranks(train, 1, folder := new_folder(), may_fail=True)
    run = probe.open(folder)
    assert verdict(run) == ("crash", 3, [0]) and "device had not finished" in str(run)
    assert column(run, "SELECT DISTINCT step FROM records WHERE role = 'updated' ORDER BY 1") == [0, 1, 2]


def nccl():
    real_gpu.share_among_ranks(rank())
    torch.cuda.set_device(0)
    group = dist.new_group(backend="nccl")
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    return group


def parallel(kind, group):
    model = seeded().cuda()
    if kind == "ddp":
        return DistributedDataParallel(model, process_group=group)
    mesh = dist.DeviceMesh.from_group(group, "cuda")
    for part in (model.fc1, model.fc2, model):
        fully_shard(part, mesh=mesh)
    return model


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_nccl_training_is_unchanged_and_clean(record_ranks, kind):
    from forked import run_ranks

    def train():
        return weights(loop(parallel(kind, nccl()), data=on_gpu))

    run = record_ranks(train, 2, level="op")
    assert run.results == run_ranks(train, 2) and run.findings == [], str(run)
    assert column(run, "SELECT count(*) FROM aligned WHERE completed_ns IS NULL") == [0]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_overflow_is_traced_through_nccl(record_ranks, kind):
    def train():
        loop(parallel(kind, nccl()), data=lambda step: on_gpu(step) / ((step, rank()) != (1, 1)))

    assert verdict(record_ranks(train, 2)) == ("overflow", 1, [1])


def test_a_flipped_bit_makes_replicas_diverge_under_nccl(record_ranks):
    def train():
        def flip(step):
            if (step, rank()) == (2, 1):
                model.module.fc2.weight.data.view(torch.int32)[0, 0] ^= 1

        model = parallel("ddp", nccl())
        loop(model, 4, data=on_gpu, before=flip)

    assert verdict(record_ranks(train, 3)) == ("divergence", 2, [1])


def test_a_rank_that_leaves_its_peers_in_nccl_is_named(record_ranks):
    def train():
        model = parallel("ddp", nccl())
        loop(model, 2 if rank() == 2 else 4, data=on_gpu)
        weights(model)

    error = only_error(record_ranks(train, 3, may_fail=True))
    assert error.ranks == [2], error.message


def test_launch_gives_a_rank_its_gpu_and_nccl(cluster, new_folder):
    def train():
        loop(DistributedDataParallel(seeded().cuda()), data=lambda step: on_gpu(step) / (step != 1))
        return dist.get_backend(), torch.cuda.current_device()

    run = probe.ray.launch(train, 1, output=new_folder())
    assert run.results == [("nccl", 0)] and verdict(run) == ("overflow", 1, [0])


def test_records_are_those_of_the_cpu(record):
    def train(device):
        layer = torch.nn.Identity()
        for x in (batch(0), batch(1).t(), batch(2).flatten()[1:], batch(3).bfloat16(), batch(4) / 0):
            layer(torch.empty_like(x, device=device).copy_(x))

    query = "SELECT role, dtype, shape, min, max, num_inf, hash, storage IS NULL AS s FROM records ORDER BY seq"
    assert rows(record(lambda: train("cuda")), query) == rows(record(lambda: train("cpu")), query)
