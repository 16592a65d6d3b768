"""The arguments of `probe.compare`, and the export of its table."""

import csv

import openpyxl
import pyarrow.parquet as pq
import pytest
from comparisons import problems
from run_builder import RunBuilder, Tensor
from simulated_training import Training

import probe
from probe.comparison.pairing.name_rules import NameRules


def test_bad_arguments_name_the_fix(tmp_path):
    job = Training()
    job.train(1)
    run = job.write()
    for options, words in [
        ({"names": {"a*": "b"}}, "whole parts"),
        ({"names": {"a": "*"}}, r"more \*"),
        ({"names": {"a": 3}}, "must map a name"),
        ({"names": ["a"]}, "names must be the path"),
        ({"names": tmp_path / "none.json"}, "given as names"),
        ({"steps": "soon"}, "steps can't be"),
        ({"noise": tmp_path}, "has no manifest"),
    ]:
        with pytest.raises(probe.ProbeError, match=words):
            probe.compare(run, run, **options)
    assert "matched nothing" in problems(probe.compare(run, run, names={"ffn": "mlp"}))[0]


def test_name_rules_replace_whole_parts_and_the_longest_wins():
    rename = NameRules({"blocks": "stack", "blocks.*.ffn": "layers.*.mlp", "wrapper": "", "head": "lm_head"})
    assert rename("Net.wrapper.blocks.3.ffn.weight") == "Net.layers.3.mlp.weight"
    assert rename("Net.blocks.3.ffn_norm") == "Net.stack.3.ffn_norm"
    assert rename("Net.header") == "Net.header"
    assert rename.unused == {"head"}


def test_names_stay_text_in_every_export(tmp_path):
    names = ["=1+1", "{=SUM(A1)}", "@x", "-2", "007", "http://example.invalid", 'a,"b"\nü']
    job = RunBuilder()
    (rank,) = job.ranks
    for name in names:
        with rank.call("saved", name, "user") as call:
            rank.record(call, "value", Tensor())
    rank.end_step()
    run = job.write()
    comparison = probe.compare(run, run)

    assert pq.read_table(comparison.export(tmp_path / "new" / "t.parquet")).equals(comparison.table)
    with comparison.export(tmp_path / "t.CSV").open(encoding="utf-8-sig", newline="") as file:
        in_csv = [row["name"] for row in csv.DictReader(file)]
    assert in_csv == ["'=1+1", "{=SUM(A1)}", "'@x", "'-2", *names[4:]]
    header, *rows = openpyxl.load_workbook(comparison.export(tmp_path / "t.xlsx")).active.rows
    column = [cell.value for cell in header].index("name")
    cells = [row[column] for row in rows]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(name, "s", None) for name in names]
    with pytest.raises(probe.ProbeError, match=r"ends in \.csv, "):
        comparison.export(tmp_path / "t.xls")
