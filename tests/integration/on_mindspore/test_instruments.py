"""The monitors, the self-check and msprobe's calls."""

import mindspore as ms
import numpy as np
import pytest
from cell_jobs import Net, batch, loop, rows, verdict
from mindspore import nn, ops

import probe


def metrics(run, name, tensor):
    return dict(rows(run, f"SELECT metric, value FROM series WHERE (name, tensor, step) = ('{name}', '{tensor}', 0)"))


def test_the_series_and_a_layer_in_no_optimizer(record):
    def train():
        model = Net()
        trained = [weight for weight in model.trainable_params() if "fc2" not in weight.name]
        return loop(model, 4, optimizer=nn.Adam(trained))

    expected, run, weight = train(), record(train, monitors=2), Net().fc1.weight.asnumpy().astype(np.float64)
    assert run.results == [expected]
    assert [(finding.kind, finding.where) for finding in run.findings] == [("untrained", "Net.fc2")]
    own, top = metrics(run, "Net.fc1.weight", "weight"), np.linalg.norm(weight, 2)
    assert [own[key] for key in ("norm", "singular_value", "stable_rank")] == pytest.approx(
        [np.linalg.norm(weight), top, np.square(weight).sum() / top**2], rel=1e-4
    )
    top = np.linalg.norm(batch(0).asnumpy().astype(np.float64), 2)
    assert metrics(run, "Net.fc1", "input")["eigenvalue"] == pytest.approx(top**2 / 6, rel=1e-4)


def test_attention_is_found_unaided(record):
    layer, x = nn.MultiheadAttention(8, 2), ms.Tensor(np.random.default_rng(0).normal(0, 3, (9, 2, 8)), ms.float32)
    mask = ms.Tensor(np.triu(np.ones((9, 9), bool), 1))
    run = record(lambda: layer(x, x, x, attn_mask=mask, average_attn_weights=False)[1].asnumpy(), monitors=1)
    p, own = run.results[0].astype(np.float64), metrics(run, "MultiheadAttention", "attention")
    entropy = -(p * np.log(p.clip(1e-300))).sum(-1).mean()
    assert [own["entropy"], own["max_softmax"]] == pytest.approx([entropy, p.max(-1).mean()], rel=1e-4)


class Cube(nn.Cell):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def construct(self, x):
        return x * x * x

    def bprop(self, x, output, gradient):
        return (self.factor * x * x * gradient,)


@pytest.mark.parametrize(("factor", "suspects"), [(3, []), (2, ["function.Cube"])])
def test_a_wrong_backward_is_found_and_a_healthy_job_is_clean(record, factor, suspects):
    def train():
        model = Net()
        model.gate = Cube(factor)
        return loop(model, 2)

    expected, run = train(), record(train, task="self_check", steps=1)
    assert run.results == [expected]
    places = [finding.where.partition(" ")[0] for finding in run.findings if finding.severity != "info"]
    assert places == suspects, str(run)


def test_a_float16_sum_is_found_and_fixed(record):
    def compute():
        return ops.cumsum(ops.ones(3000, ms.float16), 0).asnumpy()[-1]

    run = record(compute, task="self_check")
    assert run.results == [2048] and run.findings[0].where.startswith("ops.CumSum"), str(run)
    assert record(compute, task="self_check", self_check={"fix": "CumSum"}).results == [3000]


def test_msprobes_calls(tmp_path):
    from probe.msprobe import PrecisionDebugger, seed_all

    seed_all(1)
    debugger, model = PrecisionDebugger(level="L0", dump_path=tmp_path / "run"), Net()

    def next_step(step):
        if step:
            debugger.stop()
            debugger.step()
        debugger.start(model)

    try:
        loop(model, before=next_step, spoilt_at=(1, 0))
    finally:
        debugger._finish()
    assert verdict(probe.open(tmp_path / "run"))[:3] == ("overflow", 1, [0])
