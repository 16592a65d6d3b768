"""What is recorded of modules, under which names, and that the hooks leave nothing behind."""

import copy
import gc
import pickle
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from jobs import Net, batch, column, llama, loop, rows, seeded
from torch import nn

import probe


def test_a_step_has_activations_gradients_and_the_update(record):
    run = record(loop)
    found = rows(run, "SELECT name, role, phase FROM records WHERE step = 1 AND name LIKE 'Net.fc2%' ORDER BY seq")
    assert found == [
        ("Net.fc2", "input", "forward"),
        ("Net.fc2", "output", "forward"),
        ("Net.fc2", "grad_output", "backward"),
        ("Net.fc2", "grad_input", "backward"),
        *(
            (f"Net.fc2.{key}", role, "optimizer")
            for role in ("parameter", "grad", "updated", "state")
            for key in ("weight", "bias")
        ),
    ]
    assert rows(run, "SELECT name, parent, parameters FROM modules WHERE name = 'Net.fc1'") == [
        ("Net.fc1", "Net", ["weight", "bias"])
    ]


def test_level_step_records_only_the_model_and_its_parameters(record):
    run = record(loop, level="step")
    assert column(run, "SELECT DISTINCT name FROM records WHERE kind = 'module'") == ["Net"]
    assert column(run, "SELECT count(*) FROM records WHERE role = 'grad'") == [3 * 4]


@pytest.mark.parametrize("level", ["module", "op"])
def test_statistics_agree_with_float64_on_the_saved_tensors(record, level):
    def train():
        model, tokens = llama(num_hidden_layers=1), torch.randint(0, 64, (2, 8))
        with torch.autocast("cpu", torch.bfloat16):
            model(input_ids=tokens, labels=tokens).loss.backward()
        torch.optim.AdamW(model.parameters()).step()

    from probe.storage.reader.tensor_index import saved_tensors

    run = record(train, level=level, task="tensor")
    records = {row["seq"]: row for row in run.records().to_table().to_pylist() if row["unread"] is None}
    saved = saved_tensors(run._stored, run._stored.ranks[0])
    assert len(saved) == len(records) > 100
    for tensor in saved:
        array, row = tensor.load(), records[tensor.record["seq"]]
        assert (array.dtype.name, list(array.shape)) == (row["dtype"], row["shape"])
        values = array.astype(np.float64)
        finite = values[np.isfinite(values)]
        assert (row["num_nan"], row["num_inf"], row["num_zero"]) == (
            np.isnan(values).sum(),
            np.isinf(values).sum(),
            (values == 0).sum(),
        )
        if finite.size:
            assert (row["min"], row["max"]) == (finite.min(), finite.max())
            assert row["norm"] == pytest.approx(np.linalg.norm(finite), rel=1e-6)
            assert row["mean"] == pytest.approx(finite.mean(), abs=1e-6 * np.abs(finite).max())


def test_gradient_of_a_view_survives_an_in_place_activation(record):
    def train():
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 5), nn.ReLU(inplace=True)))
        output = model(torch.randn(2, 3, 8))
        output.sum().backward()
        return (output > 0).sum().item()

    run = record(train)
    found = rows(run, "SELECT shape, mean * 30 FROM records WHERE name = 'Sequential.0' AND role = 'grad_output'")
    assert found == [([2, 3, 5], pytest.approx(run.results[0]))]


def test_hooks_do_not_pile_up_on_a_leaf(record):
    x = batch(0).requires_grad_()
    run = record(lambda: loop(num_steps=4, data=lambda step: x))
    assert (
        column(run, "SELECT count(*) FROM records WHERE name = 'Net' AND role = 'grad_input' GROUP BY step") == [1] * 4
    )
    assert not x._backward_hooks


def test_an_unused_output_has_no_gradient_record(record):
    class Split(nn.Module):
        def forward(self, x):
            return x.mul(2).unbind()

    run = record(lambda: Split()(torch.ones(2, 3, requires_grad=True))[1].sum().backward())
    assert column(run, "SELECT slot FROM records WHERE role = 'grad_output'") == ["1"]


def test_interleaved_microbatches_keep_their_forward_call(record):
    def train():
        model = seeded()
        outputs = [model(batch(index)) for index in range(3)]
        for index in (2, 0, 1):
            (outputs[index].sum() * (index + 1)).backward()

    query = """SELECT g.microbatch, g.max, f.microbatch AS forward FROM records g JOIN records f USING (call)
               WHERE g.name = 'Net' AND g.role = 'grad_output' AND f.role = 'output' ORDER BY g.seq"""
    assert rows(record(train), query) == [(2, 3.0, 2), (0, 1.0, 0), (1, 2.0, 1)]


def test_calling_forward_directly_keeps_the_whole_names(record):
    model = seeded()
    run = record(lambda: [model.forward(batch(0)) for _ in range(2)])
    assert rows(run, "SELECT step, name FROM calls WHERE kind = 'module' ORDER BY seq") == [
        (step, f"Net.{name}") for step in range(2) for name in ("fc1", "act", "fc2")
    ]


def test_two_models_of_one_class_and_modules_made_on_the_fly(record):
    class Casual(Net):
        def forward(self, x):
            return nn.Softmax(-1)(self.fc1(x))

    def train():
        student, teacher = Casual(), Casual()
        student(batch(0)), teacher(batch(0))

    names = column(record(train), "SELECT name FROM calls WHERE kind = 'module' ORDER BY seq")
    assert names == [f"{model}{part}" for model in ("Casual", "Casual#2") for part in ("", ".fc1", ".Softmax")]


def test_wrappers_leave_no_trace_in_names(record):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    run = record(lambda: loop(nn.Sequential(checkpoint_wrapper(seeded()))))
    query = "SELECT name FROM calls WHERE kind = 'module' AND step = 0 AND phase = 'forward' ORDER BY seq"
    assert column(run, query) == [
        "Sequential",
        "Sequential.0",
        *(f"Sequential.0.{name}" for name in ("fc1", "act", "fc2")),
    ]


def test_a_hooked_model_can_be_copied_pickled_converted_and_freed(record):
    def train():
        model = loop()
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(clone(batch(0)), model(batch(0)))
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.double()
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        reference = weakref.ref(model.fc1.weight)
        del model
        gc.collect()
        return reference()

    assert record(train, level="op").results == [None]


def test_activations_are_freed_without_the_garbage_collector(record):
    def train():
        gc.disable()
        try:
            output = seeded()(batch(0))
            output.sum().backward()
            reference = weakref.ref(output)
            del output
            return reference()
        finally:
            gc.enable()

    assert record(train, level="op").results == [None]


def test_threads_keep_their_own_nesting(record):
    def train():
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters())
        threads = [threading.Thread(target=lambda: [model(batch(0)) for _ in range(50)]) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        return optimizer

    query = "SELECT count(*), count(DISTINCT c.parent) FROM calls c JOIN calls p ON c.parent = p.seq AND p.name = 'Net'"
    assert rows(record(train), query) == [(600, 200)]


class Transformed(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return nn.Softsign()(batch(index)[0])


@pytest.mark.parametrize("level", ["module", "op"])
def test_forked_loader_workers_record_nothing(record, level):
    def train():
        loader = iter(torch.utils.data.DataLoader(Transformed(), 4, num_workers=2, multiprocessing_context="fork"))
        loop(data=lambda step: next(loader))

    run = record(train, level=level)
    assert run.findings == []
    assert rows(run, "SELECT * FROM calls WHERE name ILIKE '%softsign%'") == []
    assert column(run, "SELECT count(*) = count(DISTINCT seq) FROM records") == [True]


def hook_state(model):
    from torch.optim import optimizer
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    return (
        nn.Module.__call__,
        torch.autograd._engine_run_backward,
        torch.amp.GradScaler.step,
        vars(torch.distributed.Work)["wait"],
        vars(torch._C.Future)["wait"],
        [cell.cell_contents for cell in torch.nn.utils.clip_grad._get_total_norm.__closure__],
        [cell.cell_contents for cell in torch.nn.utils.clip_grad_value_.__closure__],
        torch.distributed.distributed_c10d._new_process_group_helper,
        torch._C._dispatch_dump("c10d::allreduce_"),
        len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks),
        _get_current_dispatch_mode_stack(),
        [bool(weight._post_accumulate_grad_hooks or weight._backward_hooks) for weight in model.parameters()],
        sorted(vars(model)),
        [thread.name for thread in threading.enumerate() if thread.name.startswith("probe")],
    )


def test_leaving_attach_removes_every_hook(record_ranks, tmp_path):
    from forked import run_ranks

    def train():
        model = seeded()
        before = hook_state(model)
        with probe.attach(tmp_path / "run", level="op"):
            loop(model)
            during = hook_state(model)
        return [a == b for a, b in zip(before, during, strict=True)].count(False), before == hook_state(model)

    assert run_ranks(train, 1) == [(13, True)]


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps(record):
    """Rows wait in memory between two flushes, so the least of a hundred steps counts."""
    sizes = {1000: 1e9, 1900: 1e9}

    def measure(step):
        if step in sizes:
            gc.collect()
        if (first := step // 100 * 100) in sizes:
            sizes[first] = min(sizes[first], tracemalloc.get_traced_memory()[0])
        if step == 900:
            tracemalloc.start()

    try:
        run = record(lambda: loop(num_steps=2000, before=measure))
    finally:
        tracemalloc.stop()
    assert sizes[1900] - sizes[1000] < 45_000
    assert column(run, "SELECT count(DISTINCT step) FROM records") == [2000]


@pytest.mark.parametrize(
    "broken",
    [
        "adapter.dtype_name reader.TorchReader.read",
        "module_registry.ModuleRegistry.register",
        "hooks.operators.describe_operator",
    ],
)
def test_a_failure_inside_probe_is_said_once_and_never_reaches_the_training(tmp_path, monkeypatch, capsys, broken):
    def fail(*args):
        raise ZeroDivisionError("planted")

    expected = loop().fc1.weight
    for name in broken.split():
        monkeypatch.setattr(f"probe.worker_hooks.torch.{name}", fail)
    with probe.attach(tmp_path / "run", level="op"):
        assert torch.equal(loop().fc1.weight, expected)
    said = capsys.readouterr().err.splitlines()
    assert len(said) == len(set(said)) > 0
    run = probe.open(tmp_path / "run")
    assert {(finding.kind, finding.severity) for finding in run.findings} == {("missing_records", "warning")}
    assert "what was recorded" in str(run) and "planted" in str(run)
    assert column(run, "SELECT count(*) FROM steps WHERE ended_by = 'update'") == [3]
