"""Each figure against a direct computation in float64."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import batch, fingerprint, loop, rows, seeded
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from text_data import learn, small_llama
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import probe
from probe import _export


def figures(run, name, tensor, step=0, rank=0, slot=""):
    query = f"""SELECT metric, value FROM series
        WHERE (name, tensor, slot, step, rank) = ('{name}', '{tensor}', '{slot}', {step}, {rank})"""
    return dict(rows(run, query))


def direct(tensor):
    x, limits = tensor.detach().double(), torch.finfo(tensor.dtype)
    return {
        "norm": x.norm().item(),
        "zero_share": (x == 0).double().mean().item(),
        "headroom_bits": math.log2(limits.max / x.abs().max()),
        "underflow_bits": math.log2(x[x != 0].square().mean().sqrt() / limits.tiny),
    }


def spectrum(matrix):
    values = torch.linalg.svdvals(matrix.detach().double())
    return values[0].item(), (values.square().sum() / values[0] ** 2).item()


def test_the_figures_of_records(record):
    def train():
        model, kept = seeded(lambda: nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))), {}
        optimizer, weight = torch.optim.Adam(model.parameters(), 1e-2), model[0].weight
        for step in range(3):
            optimizer.zero_grad()
            outputs = [model(batch(step, seed=part)) for part in (0, 1)]
            for output in outputs:
                output.retain_grad()
                output.square().mean().backward()
            kept = {"weight": weight.detach().clone(), "grad": weight.grad.clone()}
            kept |= {
                "hidden": torch.cat(
                    [F.relu(F.linear(batch(step, seed=part), weight, model[0].bias)) for part in (0, 1)]
                )
            }
            optimizer.step()
        kept |= {"activation_grad": torch.cat([output.grad for output in outputs]), **optimizer.state[weight]}
        return kept, ((weight - kept["weight"]).double().norm() / kept["weight"].double().norm()).item()

    run = record(train, monitors={"every": 2, "spectra": False})
    kept, ratio = run.results[0]
    assert rows(run, "SELECT DISTINCT step FROM monitors ORDER BY step") == [(0,), (2,)]
    of_weight = figures(run, "Sequential.0.weight", "weight", 2)
    assert 0.57 < of_weight.pop("update_ratio") / ratio < 1.39  # a sketch's range
    assert of_weight == pytest.approx(direct(kept["weight"]), rel=1e-6)
    for name, tensor, slot, expected in [
        ("Sequential.1", "activation", "", kept["hidden"]),
        ("Sequential", "activation_grad", "", kept["activation_grad"]),
        ("Sequential.0.weight", "grad", "", kept["grad"]),
        *(("Sequential.0.weight", "state", key, kept[key]) for key in ("exp_avg", "exp_avg_sq")),
    ]:
        assert figures(run, name, tensor, 2, slot=slot) == pytest.approx(direct(expected), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("kind", "tolerance"), [("random", 0.03), ("trained", 1e-4), ("rank one", 1e-4), ("tiny", 1e-4)]
)
def test_spectra(record, dtype, kind, tolerance):
    torch.manual_seed(0)
    layer = nn.Linear(3, 2, dtype=dtype) if kind == "tiny" else nn.Linear(300, 500, dtype=dtype)
    x = torch.randn(4, 50, layer.in_features).to(dtype) + (kind != "random")
    if kind in ("trained", "rank one"):
        layer.weight.data.mul_(kind == "trained").add_(torch.randn(500, 1) * torch.randn(300) / 50)
    state = torch.get_rng_state()
    run = record(lambda: layer(x), monitors=1)
    assert torch.equal(state, torch.get_rng_state())
    top, stable_rank = spectrum(layer.weight)
    expected = {"singular_value": top, "stable_rank": stable_rank}
    assert figures(run, "Linear.weight", "weight") == pytest.approx(expected, rel=tolerance)
    top, stable_rank = spectrum(x.flatten(0, 1))
    expected = {"eigenvalue": top**2 / 200, "stable_rank": stable_rank}
    assert figures(run, "Linear", "input") == pytest.approx(expected, rel=tolerance)


def of_attention(q, k, visible, bias=0.0, scale=None):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q.double() @ k.double().mT * (scale or q.shape[-1] ** -0.5) + bias
    logits = logits.masked_fill(~visible, -math.inf)
    p, is_seen = logits.softmax(-1), visible.expand(logits.shape).any(-1)
    entropy = -torch.xlogy(p, p).sum(-1).where(is_seen, math.nan)
    return {
        "entropy": entropy.nanmean().item(),
        "min_head_entropy": entropy.nanmean((0, 2)).min().item(),
        "max_softmax": p.amax(-1)[is_seen].mean().item(),
        "max_logit": logits.max().item(),
    }


class Attends(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, mask=None):
        return self.function(q, k, mask)


def fused_attention(query, key, *, hidden):
    return query


@pytest.mark.parametrize("case", ["plain", "causal", "boolean", "additive", "padding", "bfloat16"])
def test_attention_is_found_unaided(record, case):
    torch.manual_seed(0)
    q, k = (3 * torch.randn(2, heads, 300, 8) for heads in (4, 2))
    visible, bias, mask = torch.ones(300, 300, dtype=torch.bool), 0.0, None
    if case == "causal":
        visible = visible.tril()
    elif case == "boolean":
        mask = visible = (torch.rand(2, 1, 300, 300) < 0.5) & (torch.arange(300) != 7)[:, None]
    elif case == "padding":
        mask = visible = (torch.arange(300) < torch.tensor([300, 100])[:, None])[:, None, None]
    elif case == "additive":
        visible, bias = visible.tril(), torch.randn(4, 300, 300)
        mask = bias.masked_fill(~visible, torch.finfo().min)
    elif case == "bfloat16":
        q, k = q.bfloat16(), k.bfloat16()
    options = {"is_causal": case == "causal", "scale": 0.2, "enable_gqa": True}
    module = Attends(lambda q, k, mask: scaled_dot_product_attention(q, k, k, mask, **options))
    run = record(lambda: module(q, k, mask), monitors=1)
    assert torch.equal(run.results[0], module(q, k, mask))
    assert figures(run, "Attends", "attention") == pytest.approx(of_attention(q, k, visible, bias, 0.2), rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "order"), [("b,h,s,d", (0, 1, 2, 3)), ("BSHD", (0, 2, 1, 3)), ("s,b,h,d", (2, 0, 1, 3))]
)
@pytest.mark.parametrize(
    "named", [{"names": "Attends", "mask": 2}, {"function": f"{__name__}.fused_attention", "mask": "hidden"}]
)
def test_attention_that_the_user_names(record, layout, order, named):
    torch.manual_seed(0)
    q, k, hidden = torch.randn(2, 4, 20, 8), torch.randn(2, 1, 30, 8), torch.rand(2, 1, 20, 30) < 0.3
    module, original = Attends(lambda q, k, mask: fused_attention(q, k, hidden=mask)), fused_attention
    declared = named | {"layout": layout, "mask_hides": True}
    run = record(lambda: module(q.permute(order), k=k.permute(order), mask=hidden), monitors={"attention": declared})
    assert figures(run, "Attends", "attention") == pytest.approx(of_attention(q, k, ~hidden), rel=1e-4)
    assert run.findings == [] and fused_attention is original


def test_a_long_sequence_is_never_held_whole():
    from probe.worker_hooks.monitors import attention
    from probe.worker_hooks.torch.hooks.monitors import arrays_of
    from probe.worker_hooks.torch.reader import TorchReader

    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **kwargs or {})
            self.numel = max(self.numel, output.numel())
            return output

    q = torch.randn(1, 2, 2048, 4)
    with Largest() as largest:
        attention.measure(attention.Scores(q, q, is_causal=True), arrays_of(TorchReader()))
    assert largest.numel <= 1 << 17


@pytest.mark.parametrize("layout", ["fsdp", "tensor parallel"])
def test_shards_give_the_whole_tensors_figure(record_ranks, layout):
    def train():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        model = seeded()
        if layout == "fsdp":
            for module in (model.fc1, model):
                fully_shard(module, mesh=init_device_mesh("cpu", (3,)))
        else:
            plan = {"fc1": parallel.ColwiseParallel(), "fc2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"], plan)
        before = [model.fc1.weight.full_tensor().detach(), model.fc2.weight.full_tensor().detach()]
        loop(model, 1, data=lambda step: batch(step, seed=dist.get_rank() * (layout == "fsdp")))
        return before, model.fc1.weight.grad.full_tensor(), model.fc1.weight.full_tensor().detach()

    run = record_ranks(train, 3 if layout == "fsdp" else 4, monitors=1)
    (fc1, fc2), gradient, after = run.results[0]
    own = figures(run, "Net.fc1.weight", "weight", rank=1)
    assert 0.57 < own.pop("update_ratio") / ((after - fc1).norm() / fc1.norm()) < 1.39
    top, stable_rank = spectrum(fc1) if layout == "fsdp" else (None, None)  # a shard can't tell the whole's
    assert [own.pop("singular_value"), own.pop("stable_rank")] == [
        value and pytest.approx(value, rel=1e-4) for value in (top, stable_rank)
    ]
    assert own == pytest.approx(direct(fc1), rel=1e-6)
    assert figures(run, "Net.fc1.weight", "grad", rank=1) == pytest.approx(direct(gradient), rel=1e-6)
    if layout == "fsdp":
        assert figures(run, "Net.fc2.weight", "weight")["singular_value"] == pytest.approx(spectrum(fc2)[0], rel=1e-4)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_llama_is_unchanged_and_its_series_reach_tensorboard(record, tmp_path, autocast):
    def train():
        model = small_llama(attention_dropout=0.1)
        model.activation_checkpointing_enable()
        return fingerprint(model, learn(model, 3, autocast=autocast))

    expected, run = train(), record(train, monitors=2, level="step" if autocast else "module")
    assert run.results == [expected] and run.findings == [], str(run)
    _export.to_tensorboard(run, tmp_path / "board")
    board = EventAccumulator(str(tmp_path / "board" / "rank0")).Reload()
    name = "LlamaForCausalLM.model.layers.1.self_attn"
    assert [(event.step, event.value) for event in board.Scalars(f"attention_entropy/{name}")] == [
        (step, pytest.approx(figures(run, name, "attention", step)["entropy"])) for step in (0, 2)
    ]
    assert {"loss_mean/backward:0", f"exp_avg_sq_norm/{name}.q_proj.weight"} <= set(board.Tags()["scalars"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitors": 0}, "monitors.every can't be 0"),
        ({"monitors": {"evry": 3}}, "unknown option 'evry'. Did you mean 'every'"),
        ({"monitors": {"attention": {"names": "a", "layout": "hsd"}}}, "monitors.attention.layout can't be"),
        ({"monitors": {"attention": {"names": "a", "casual": True}}}, "Did you mean 'causal'"),
        ({"self_check": {"fix": "mm"}}, 'no effect without task="self_check"'),
    ],
)
def test_bad_options(new_folder, options, message):
    with pytest.raises(probe.ProbeError, match=message), probe.attach(new_folder(), **options):
        pass
