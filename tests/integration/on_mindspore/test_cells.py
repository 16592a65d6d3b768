"""One MindSpore process."""

import importlib.util
import os
import subprocess
import sys
import threading

import mindspore as ms
import numpy as np
import pytest
from cell_jobs import Net, batch, bits, checked, loop, rows, verdict
from mindspore import amp, mint, nn, ops

import probe
from probe.storage.tensors import numpy_dtype
from probe.worker_hooks import kernels
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.mindspore.reader import MindSporeReader

STEPS = "SELECT ended_by FROM steps ORDER BY step"


def test_the_extra_needs_no_torch_and_says_what_is_missing(new_folder):
    assert importlib.util.find_spec("torch") is None
    with pytest.raises(probe.ProbeError, match=r"^torch is not installed. Run: pip install 'rankprobe\[torch\]'$"):
        probe.ray.launch(print, 2, output=new_folder())


def samples():
    values = np.random.default_rng(0).normal(0, 20, (4, 5, 6))
    for name in ("float16", "float32", "float64", "bfloat16", "int8", "int16", "int32", "int64", "uint8", "bool"):
        tensor = ms.Tensor(values, ms.float32).astype(getattr(ms, name))
        yield from ((name, view) for view in (tensor, tensor.transpose(2, 0, 1), tensor[1:, ::2]))
    yield from ((name, ms.Tensor(abs(values).astype(name))) for name in ("uint16", "uint32", "uint64"))
    yield from ((name, ms.Tensor((values * 1j + 1).astype(name))) for name in ("complex64", "complex128"))
    yield from (("float32", ms.Tensor(value, ms.float32)) for value in (2.5, [np.nan, -np.inf, 1], np.ones((2, 3))))
    yield "float32", ms.Parameter(ms.Tensor(values, ms.float32))


def test_every_dtype_and_layout_has_the_hash_and_sketch_of_its_values():
    """The kernel that torch's tensors go through is given the same values as an array."""
    reader = MindSporeReader()
    for name, tensor in samples():
        (layout, packed), array = reader.read(tensor), reader.to_array(tensor)
        assert (layout.dtype, layout.shape, array.dtype) == (name, tuple(tensor.shape), numpy_dtype(name))
        own, expected = Statistics.unpack(packed), Statistics.unpack(kernels.measure_array(array))
        assert (own.hash, own.min, own.num_nan) == (expected.hash, expected.min, expected.num_nan)
        assert own.sketch == pytest.approx(expected.sketch, abs=1e-3)
    lazy = ms.Tensor(shape=(2,), dtype=ms.float32, init=ms.common.initializer.Normal())
    reasons = [reader.read(tensor)[0].unread for tensor in (lazy, ms.Tensor(np.array(["a"])), ops.zeros((0, 3)))]
    assert reasons == ["lazy parameter", "dtype string", None] and lazy.has_init


def with_train_cell():
    model = nn.SequentialCell([Net(), nn.BatchNorm1d(4), nn.Dropout(p=0.0)])
    step = nn.TrainOneStepCell(nn.WithLossCell(model, nn.MSELoss()), nn.Adam(model.trainable_params())).set_train()
    for number in range(3):
        step(batch(number), ops.ones((6, 4)))
    return bits(model)


def with_clipping():
    model = Net()
    optimizer = ms.experimental.optim.AdamW(model.trainable_params(), lr=0.01)
    return loop(model, optimizer=optimizer, reduce=lambda gradients: ops.clip_by_global_norm(gradients, 0.1))


def with_recompute():
    model = Net()
    model.gate.recompute()
    return loop(model)


def with_jit():
    model = Net()
    model.gate.construct = ms.jit(model.gate.construct)
    return loop(model)


@pytest.mark.parametrize("level", ["step", "auto", "module", "op"])
@pytest.mark.parametrize("train", [loop, with_train_cell, with_clipping, with_recompute, with_jit])
def test_the_training_is_unchanged_and_its_steps_are_found(record, train, level):
    expected, run = train(), record(train, level=level)
    assert run.results == [expected] and run.ok and (train is with_jit or run.findings == []), str(run)
    assert rows(run, STEPS) == [("update",)] * 3 + [("exit",)]
    assert rows(run, "SELECT count(*) FROM records WHERE role = 'grad' AND name LIKE '%fc1.weight'") == [(3,)]


def test_what_a_step_records(record):
    run = record(lambda: loop(num_steps=1), level="op")
    assert rows(run, "SELECT role FROM records WHERE name = 'Net.gate' ORDER BY seq") == [
        (role,) for role in ("input", "output", "grad_output", "grad_input")
    ]
    of_weight = rows(run, "SELECT role, slot, hash FROM records WHERE name = 'Net.fc1.weight' ORDER BY seq")
    roles = ["initial", "local_grad", "parameter", "grad", "updated", "state"]
    assert [row[0] for row in of_weight] == roles and of_weight[-1][1] == "momentum_buffer"
    assert of_weight[1][2] == of_weight[3][2]
    query = """SELECT DISTINCT phase, module, source LIKE '%cell_jobs.py:10' FROM calls JOIN stacks USING (stack)
        WHERE name IN ('ops.Log', 'ops.Div') AND module = 'Net.gate' ORDER BY 1"""
    assert rows(run, query) == [("backward", "Net.gate", False), ("forward", "Net.gate", True)]
    assert rows(run, "SELECT arguments FROM calls WHERE kind = 'update'")[0][0].startswith('[{"lr":0.05,"momentum":0.9')


def test_every_interface_is_an_operator(record):
    def train():
        x = batch(0)
        ops.Sqrt()(ops.exp(mint.abs(x)).tanh())
        ops.AddN()([x, x])

    names = rows(record(train, level="op"), "SELECT name, count(*) FROM records GROUP BY ALL ORDER BY min(seq)")
    assert names[-5:] == [("ops.Abs", 2), ("ops.Exp", 2), ("ops.Tanh", 2), ("ops.Sqrt", 2), ("ops.AddN", 3)]


@pytest.mark.parametrize(("level", "place"), [("module", "Net.gate"), ("op", "ops.Log (Net.gate")])
def test_an_overflow_is_placed_and_saved(record, level, place):
    run = record(lambda: loop(spoilt_at=(1, 0)), level=level, task="overflow", keep_batches=1)
    assert verdict(run)[:3] == ("overflow", 1, [0]) and verdict(run)[3].startswith(place)
    assert np.isnan(run.tensor(place.partition(" ")[0], step=1)).any()
    assert np.array_equal(run.batch()["input.0"], batch(1, (1, 0)).asnumpy())


def test_level_auto_names_the_block_and_says_that_it_cannot_replay(record):
    run = record(lambda: loop(spoilt_at=(2, 0)), level="auto")
    assert verdict(run)[:3] == ("overflow", 2, [0]) and "before Net.norm" in verdict(run)[3]
    assert "it was not replayed" in run.findings[0].message
    roles = rows(run, "SELECT role FROM records WHERE name = 'Net.fc2.weight' AND step = 1 AND role <> 'local_grad'")
    assert sorted(roles) == [("grad",), ("updated",)]


class ScalingOnCpu(nn.TrainOneStepWithLossScaleCell):
    def get_overflow_status(self, status, gradients):
        """The original asks an NPU."""
        return ops.logical_not(amp.all_finite(gradients))


@pytest.mark.parametrize("interface", ["functions", "cell"])
def test_a_loss_scaler_that_finds_its_scale_is_no_error(record, interface):
    def train():
        model = Net()
        model.fc2.to_float(ms.float16)
        optimizer, loss_of = nn.SGD(model.trainable_params(), 0.01), nn.WithLossCell(model, nn.MSELoss())
        if interface == "cell":
            step = ScalingOnCpu(loss_of, optimizer, nn.DynamicLossScaleUpdateCell(2**26, 256, 99))
            return [bool(step(batch(number), ops.ones((6, 4)))[1]) for number in range(5)]
        scaler, skipped = amp.DynamicLossScaler(2**26, 256, 99), []
        gradients_of = ms.grad(lambda x: scaler.scale(loss_of(x, ops.ones((6, 4)))), None, optimizer.parameters)
        for number in range(5):
            gradients = scaler.unscale(gradients_of(batch(number)))
            skipped.append(not (is_finite := amp.all_finite(gradients)))
            if is_finite:
                optimizer(gradients)
            scaler.adjust(is_finite)
        return skipped

    run = record(train)
    assert run.results == [[True, True, False, False, False]] and run.findings == [], str(run)
    assert rows(run, STEPS) == [("skip",)] * 2 + [("update",)] * 3 + [("exit",)]
    assert rows(run, "SELECT max FROM records WHERE role = 'loss_scale' ORDER BY seq")[1:3] == [(2**18,), (2**10,)]


def test_selection_and_the_marks(record):
    def train():
        def forward(x):
            probe.save("hidden", {"h": (hidden := model.fc1(x))})
            with probe.pause():
                return model.gate(hidden).sum()

        model = Net()
        for step in range(3):
            ms.grad(forward, None, model.fc1.trainable_params())(batch(step))
            model.fc1.bias.set_data(model.fc1.bias + 1)
            probe.step()

    run = record(train, steps=1, exclude="*.fc2")
    assert rows(run, "SELECT DISTINCT step FROM records") == [(1,)] and rows(run, STEPS)[:3] == [("update",)] * 3
    assert rows(run, "SELECT name FROM records WHERE name LIKE '%gate' OR name LIKE '%fc2%'") == []
    assert run.tensor("hidden").shape == run.tensor("hidden", role="gradient").shape == (6, 16)


def test_an_error_that_surfaces_late_still_reaches_the_job(record):
    class Picks(nn.Cell):
        def construct(self, x):
            return ops.gather_elements(x, 0, ms.Tensor([[99] * 8]))

    run = record(lambda: nn.Tanh()(Picks()(batch(0))).asnumpy(), raises=Exception)
    assert verdict(run)[0] == "crash" and "Picks" in str(run)


def test_cells_on_several_threads(record):
    def train():
        models = [Net() for _ in range(3)]
        for model in models:
            model(batch(0))
        threads = [threading.Thread(target=lambda m=model: [m(batch(1)) for _ in range(4)]) for model in models]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    query = """SELECT count(*), count(*) FILTER (starts_with(c.name, p.name || '.'))
        FROM calls c JOIN calls p ON p.seq = c.parent WHERE c.kind = 'module'"""
    assert rows(record(train), query) == [(60, 60)]


def test_a_step_that_is_compiled_whole(record):
    def train(spoilt_at=None):
        model = Net()
        optimizer, loss_of = nn.SGD(model.trainable_params(), 0.05), nn.WithLossCell(model, nn.MSELoss())
        gradients_of = ms.value_and_grad(loss_of, None, optimizer.parameters)

        @ms.jit
        def train_step(x, y):
            loss, gradients = gradients_of(x, y)
            optimizer(gradients)
            return loss

        for step in range(3):
            train_step(batch(step, spoilt_at), ops.ones((6, 4)))
        return bits(model)

    expected, run = train(), record(train)
    assert run.results == [expected] and run.ok and "inside a compiled graph is not recorded" in str(run)
    assert rows(run, "SELECT step FROM records WHERE name = 'Net.fc1.bias' AND role = 'updated'") == [(0,), (1,), (2,)]
    *found, where = verdict(record(lambda: train((1, 0))))
    assert found == ["overflow", 1, [0]] and where.startswith("jit.train_step (test_cells.py")


def test_a_scope_between_two_calls_of_operators(record):
    run = record(loop, level="op", scope=("Log:0", "Log:0"), steps=1)
    assert rows(run, "SELECT name FROM calls WHERE kind = 'op' AND phase = 'forward'") == [("ops.Log",)]


def python(executable, program, *args):
    paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return subprocess.run([executable, *program, *map(str, args)], env=environment, capture_output=True, text=True)


GRAPH_MODE = """
import mindspore as ms
from cell_jobs import *
ms.set_context(mode=ms.GRAPH_MODE)
model = Net()
model.fc2.to_float(ms.float16)
step = nn.TrainOneStepCell(nn.WithLossCell(model, nn.MSELoss()), nn.SGD(model.trainable_params(), 0.05))
for number in range(4):
    step(batch(number, (2, 0)), ops.ones((6, 4)))
"""


def test_a_graph_dump_is_read_back_and_its_overflow_placed(new_folder, tmp_path, monkeypatch):
    (tmp_path / "job.1").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "job.1"))  # MindSpore refuses a path with a dot
    (tmp_path / "train.py").write_text(GRAPH_MODE)
    (tmp_path / "probe.toml").write_text('task = "kernel"\nkernels.names = ["Log", "MatMul", "Add", "Div", "SGD"]')
    options = ["-m", "probe", "--config=probe.toml", "--steps=1-2", "-o"]
    done = python(sys.executable, options, folder := new_folder(), "train.py")
    assert done.returncode == 0, done.stderr
    run = checked(probe.open(folder))
    assert verdict(run) == ("overflow", 2, [0], "ops.Log (Net.gate)")
    assert rows(run, "SELECT * FROM calls WHERE name = 'ops.LayerNorm'") == []
    phases = rows(run, "SELECT DISTINCT step, phase FROM calls WHERE kind = 'op' ORDER BY ALL")
    assert phases == [(step, phase) for step in (1, 2) for phase in ("backward", "forward", "optimizer")]


ORIGINAL = """
import sys, numpy as np, torch, probe
from torch import nn
class Gate(nn.Module):
    def forward(self, x):
        return torch.log(x + 9)
class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.gate, self.norm, self.fc2 = nn.Linear(8, 16), Gate(), nn.LayerNorm(16), nn.Linear(16, 4)
    def forward(self, x):
        return self.fc2(self.norm(self.gate(self.fc1(x))))
model, rng = Original(), np.random.default_rng(0)
for parameter in (*model.fc1.parameters(), *model.fc2.parameters()):
    parameter.data = torch.tensor(rng.normal(0, 0.3, parameter.shape)).float()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
with probe.attach(sys.argv[1]):
    for step in range(3):
        model(torch.tensor(np.random.default_rng(step).normal(0, 1, (6, 8))).float()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_port_from_torch_compares_clean_and_a_wrong_epsilon_is_placed(record, new_folder):
    done = python(os.environ["TORCH_PYTHON"], ["-c", ORIGINAL], original := new_folder())
    assert done.returncode == 0, done.stderr
    comparison = probe.compare(record(loop), original)
    assert [finding for finding in comparison.findings if finding.severity != "info"] == [], str(comparison)
    first = {row["name"]: row["difference"] for row in comparison.table.to_pylist()[::-1] if row["role"] == "parameter"}
    assert first["Net.norm.gamma"] == first["Net.fc1.weight"] == "identical"
    # MindSpore's default is 1e-7, and torch's 1e-5.
    assert verdict(probe.compare(record(lambda: loop(Net(1e-7))), original)) == ("difference", 0, [0], "Net.norm")


# The layer in mindnlp 0.5.1 was made for MindSpore 2.7, whose generator took no arguments. Nothing else is replaced.
TORCH_LAYER = """
import sys, unittest.mock, numpy as np, mindspore as ms
ms.ops.operations._inner_ops.Generator = lambda: unittest.mock.Mock(
    set_device=lambda _: unittest.mock.Mock(return_value=[ms.Tensor(0)] * 3))
import mindtorch, torch
class Gate(torch.nn.Module):
    def forward(self, x):
        return torch.log(x + 9)
class Descent(torch.optim.Optimizer):  # the layer's own have no kernels on a CPU
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["last"] = parameter.grad
            parameter.assign_value(parameter - 0.05 * parameter.grad)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), Gate(), torch.nn.Linear(16, 4))
rng = np.random.default_rng(0)
for parameter in model.parameters():
    parameter.assign_value(ms.Tensor(rng.normal(0, 0.3, tuple(parameter.shape)), ms.float32))
optimizer = Descent(model.parameters(), {"lr": 0.05})
backward = torch.autograd.value_and_grad(lambda x: model(x).mean(), list(model.parameters()))
for step in range(3):
    model.zero_grad()
    print(backward(torch.tensor(rng.normal(0, 100 if step == 2 else 1, (6, 8)).astype("float32"))).item())
    optimizer.step()
"""


def test_pytorch_code_on_mindspore(new_folder, tmp_path):
    (tmp_path / "train.py").write_text(TORCH_LAYER)
    plain = python(sys.executable, ["train.py"])
    probed = python(sys.executable, ["-m", "probe", "-o"], folder := new_folder(), "train.py")
    assert (plain.returncode, probed.returncode, probed.stdout) == (0, 0, plain.stdout), plain.stderr + probed.stderr
    run = checked(probe.open(folder))
    assert verdict(run) == ("overflow", 2, [0], "Sequential.1 (train.py:7)") and len(run.findings) == 1
    assert rows(run, "SELECT role FROM records WHERE name = 'Sequential.0.bias' AND step = 1 ORDER BY seq") == [
        (role,) for role in ("local_grad", "parameter", "grad", "updated", "state")
    ]
    assert rows(run, "SELECT count(*) FROM records WHERE name = 'Sequential.1' AND role = 'grad_input'") == [(3,)]


def test_the_variable_records_an_unchanged_script(new_folder, monkeypatch):
    monkeypatch.setenv("PROBE_OUTPUT", str(folder := new_folder()))
    done = python(sys.executable, ["-c", GRAPH_MODE.replace("ms.GRAPH_MODE", "ms.PYNATIVE_MODE")])
    assert done.returncode == 0 and "probe: overflow at step 2" in done.stderr, done.stderr
    assert verdict(checked(probe.open(folder)))[:3] == ("overflow", 2, [0])
