"""Options that choose what is recorded and saved, and the files that they come from."""

import json

import pytest
import torch
from jobs import batch, column, loop, rows, seeded
from torch import nn

import probe
from probe.utils.ranges import Ranges
from probe.worker_hooks.config import Capture

MODULES = "SELECT DISTINCT name FROM records WHERE kind = 'module' ORDER BY 1"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (3, [3]),
        ("3", [3]),
        ([0, "4-6"], [0, 4, 5, 6]),
        ("1, 7 - 8", [1, 7, 8]),
        (range(2, 9, 3), [2, 5, 8]),
        ("8-", [8, 9]),
        ("every 4", [0, 4, 8]),
        ("1-7 every 3", [1, 4, 7]),
        ("ALL", list(range(10))),
    ],
)
def test_numbers(given, expected):
    numbers = Ranges.parse(given)
    assert [number for number in range(10) if number in numbers] == expected
    assert [number for number in range(10) if number in Ranges.parse(str(numbers))] == expected
    assert all(numbers.overlaps(range(n, n + 2)) == bool({n, n + 1} & set(expected)) for n in range(9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levle": "op"}, "unknown option 'levle'. Did you mean 'level'?"),
        ({"level": "modul"}, "Did you mean 'module'?"),
        ({"task": 3}, "Choose from: statistics"),
        ({"steps": "6-4"}, "selects nothing"),
        ({"steps": []}, "leave it out"),
        ({"steps": -1}, "whole numbers from 0"),
        ({"ranks": True}, "whole numbers from 0"),
        ({"scope": "fc1"}, "two names"),
        ({"scope": ["relu:0", "fc2"]}, 'needs level="op"'),
        ({"first_step": "soon"}, "first_step can't be 'soon'"),
        ({"replicas": [{"name": "x"}]}, "names"),
        ({"config": "missing.toml"}, "No such file"),
        ({"config": "options.ini"}, "must end in .toml"),
    ],
)
def test_bad_options_name_the_cause_and_write_nothing(tmp_path, options, message):
    with pytest.raises(probe.ProbeError) as error, probe.attach(tmp_path / "run", **options):
        pass
    assert message in str(error.value)
    assert not (tmp_path / "run").exists()


FILES = {
    "toml": 'level = "op"\nsteps = [1, "4-6"]\nfirst_step = "10"\ninclude = "é*"\n',
    "yaml": "level: op\nsteps: [1, 4-6]\nfirst_step: 010\ninclude: é*\nexclude:\n",
    "json": '{"level": "op",\n"steps": [1, "4-6"], "first_step": "10", "include": ["é*"]}\n',
}


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_files_read_alike_however_they_were_saved(tmp_path, suffix, encoding):
    path = tmp_path / f"probe.{suffix}"
    path.write_bytes(FILES[suffix].replace("\n", "\r\n").replace(" ", "\xa0", 1).encode(encoding))
    expected = Capture.from_options({"level": "step", "steps": "1,4-6", "first_step": 10, "include": ["é*"]})
    assert Capture.from_options({"config": path, "level": "step"}) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "stepz = 1", "a.toml: unknown option 'stepz'. Did you mean 'steps'?"),
        ("a.toml", "level = op", "line 1"),
        ("a.yaml", "level: op\nlevel: step", "'level' is set twice"),
        ("a.yaml", "- op", "must map option names"),
        ("a.yaml", "stepz:", "unknown option 'stepz'"),
        ("a.json", '{"level": "op", "level": "step"}', "'level' is set twice"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", " " * 2_000_000, "larger than the limit"),
    ],
    ids=range(8),
)
def test_bad_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(probe.ProbeError) as error:
        Capture.from_options({"config": tmp_path / name})
    assert message in str(error.value)


def test_steps_and_ranks(record_ranks):
    run = record_ranks(
        lambda: loop(nn.parallel.DistributedDataParallel(seeded()), 4) and None, 2, steps=[1, 3], ranks=1
    )
    assert rows(run, "SELECT DISTINCT rank, step FROM records ORDER BY 2") == [(1, 1), (1, 3)]
    assert column(run, "SELECT count(DISTINCT (rank, step)) FROM collectives") == [8]
    assert {finding.severity for finding in run.findings} == {"info"}


def test_a_scope_between_two_calls_of_operators(record):
    run = record(loop, level="op", scope=("tanh:0", "addmm:1"))
    query = "SELECT name FROM calls WHERE kind = 'op' AND phase = '{}' AND name <> 'aten.detach' ORDER BY seq"
    assert column(run, query.format("forward")) == ["aten.tanh", "aten.t", "aten.addmm"] * 3
    in_backward = column(run, query.format("backward"))
    assert in_backward.count("aten.tanh_backward") == 3 and "aten.pow" not in in_backward
    assert run.findings == []
    (finding,) = record(loop, level="op", scope=("tanh:1", "fc2")).findings
    assert "'tanh:1' in scope matched nothing" in finding.message


def test_a_configuration_of_msprobes_monitor_gives_series(tmp_path):
    content = {"output_dir": str(tmp_path / "run"), "start_step": 1, "monitors": {"module": {"targets": ["fc2"]}}}
    (tmp_path / "monitor.json").write_text(json.dumps(content))
    with probe.attach(None, config=tmp_path / "monitor.json", live=False):
        loop()
    query = "SELECT DISTINCT name || ' ' || step FROM series WHERE tensor = 'activation' ORDER BY ALL"
    assert column(probe.open(tmp_path / "run"), query) == ["Net.fc2 1", "Net.fc2 2"]


def test_include_exclude_and_scope(record):
    assert column(record(loop, include="fc*", exclude="Net.fc2"), MODULES) == ["Net.fc1"]
    run = record(loop, level="op", scope=("act", "fc2"))
    assert column(run, MODULES) == ["Net.act", "Net.fc2"]
    assert set(column(run, "SELECT module FROM records WHERE kind = 'op'")) == {"Net.act", "Net.fc2"}
    run = record(loop, level="op", include="aten.tanh*")
    assert set(column(run, "SELECT name FROM records WHERE kind = 'op'")) == {"aten.tanh", "aten.tanh_backward"}


@pytest.mark.parametrize(
    ("options", "roles"),
    [
        ({"direction": "forward"}, {"input", "output"}),
        ({"direction": "backward"}, {"grad_input", "grad_output"}),
        ({"side": "inputs"}, {"input", "grad_input"}),
        ({"side": "outputs", "direction": "forward"}, {"output"}),
    ],
)
def test_direction_and_side(record, options, roles):
    assert set(column(record(loop, **options), "SELECT role FROM records WHERE kind = 'module'")) == roles


@pytest.mark.parametrize("option", ["include", "exclude", "save"])
def test_a_pattern_that_matched_nothing_earns_a_warning(record, option):
    (finding,) = record(loop, **{option: ["fc1", "decoder.*"]}).findings
    assert (finding.kind, finding.severity) == ("unmatched_pattern", "warning")
    assert "'decoder.*'" in finding.message


def test_steps_that_never_came_earn_a_warning(record):
    findings = record(loop, steps=50).findings
    assert [(finding.severity, finding.where) for finding in findings] == [("warning", "steps")]


def test_named_tensors_are_saved_whole_and_the_rest_gets_statistics(record):
    run = record(loop, save="fc2.weight")
    assert torch.equal(torch.from_numpy(run.tensor("fc2.weight", step=2)), run.results[0].fc2.weight)
    with pytest.raises(probe.ProbeError, match=r"Did you mean 'Net\.fc2\.weight'"):
        run.tensor("Net.fc1.weight")
    with pytest.raises(probe.ProbeError, match=r"only with .*\[0, 1, 2\]"):
        run.tensor("fc2.weight", step=7)


def test_the_disk_budget_is_said_aloud(record, capsys):
    run = record(loop, task="tensor", disk_budget_mb=0.005)
    assert 4000 < column(run, "SELECT sum(num_bytes) FROM tensors")[0] <= 5000
    assert capsys.readouterr().err.count("disk_budget_mb=0.005 is used up") == 1
    assert [finding.where for finding in run.findings] == ["budget"]
    assert column(run, "SELECT max(step) FROM records") == [2]


def test_task_overflow_saves_only_births_up_to_a_count(record):
    def job():
        x = torch.tensor([1.0, -1.0])
        x.clone().log_().exp().sum()
        x.sqrt()
        x.acosh()

    run = record(job, level="op", task="overflow", max_overflows=2)
    saved = rows(run, "SELECT r.name, r.role FROM tensors t JOIN records r ON t.record = r.seq ORDER BY r.seq")
    assert saved == [(name, role) for name in ("aten.log_", "aten.sqrt") for role in ("input", "output")]
    assert run.tensor("aten.log_", role="input").tolist() == [1, -1]


def test_task_structure_reads_no_tensor(record, monkeypatch):
    monkeypatch.setattr("probe.worker_hooks.torch.reader.TorchReader.read", None)
    run = record(loop, task="structure")
    assert column(run, "SELECT name FROM calls WHERE kind = 'module' AND step = 2 ORDER BY seq") == [
        "Net",
        "Net.fc1",
        "Net.act",
        "Net.fc2",
    ]
    assert rows(run, "SELECT shape, hash FROM records WHERE name = 'Net' AND role = 'output' LIMIT 1") == [
        ([6, 4], None)
    ]


def test_pause_and_save(record):
    def train():
        model = seeded()
        with probe.pause():
            loop(model, 1)
        hidden = model.fc1(batch(0))
        probe.save("hidden", {"layers": [hidden], "note": "first"})
        (3 * hidden).sum().backward()
        return hidden.detach()

    run = record(train)
    assert column(run, "SELECT DISTINCT step FROM records") == [1]
    assert (run.tensor("hidden", slot="layers.0") == run.results[0].numpy()).all()
    assert (run.tensor("hidden", role="gradient") == 3).all()


def test_marks_do_nothing_without_a_probe():
    x = torch.ones(2, requires_grad=True)
    with probe.pause():
        probe.save("x", x)
        probe.step()
    assert x._backward_hooks is None
