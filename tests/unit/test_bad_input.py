"""Files, options and paths that users give are read rightly, or refused with the cause and the fix."""

import itertools
import json
import os
from fnmatch import fnmatchcase

import pytest
import yaml
from commands import command
from hypothesis import given, settings
from hypothesis import strategies as st
from journals import write_run

import probe
from probe.msprobe import PrecisionDebugger
from probe.utils import globs
from probe.utils.ranges import Ranges
from probe.worker_hooks.config import Capture
from probe.worker_hooks.config_files import read_mapping
from probe.worker_hooks.config_yaml import parse_yaml


def nested_aliases(template):
    """Nine levels of nine aliases each. `template` holds one level's."""
    lines = ["a0: &a0 {x: y}"]
    for level in range(1, 10):
        aliases = ", ".join(f"k{number}: *a{level - 1}" for number in range(9))
        lines.append(f"a{level}: &a{level} " + template % aliases)
    return "\n".join(lines)


LONG_KEY = ".".join("a" * 40_000)
BAD_FILES = {
    "aliases in lists.yaml": (nested_aliases("[%s]"), "with each alias written out, it holds more than 120,000"),
    "aliases in tables.yaml": (nested_aliases("{%s}"), "with each alias written out, it holds more than 120,000"),
    "aliases of a long text.yaml": ("a: [&a " + "x" * 900 + ", *a" * 9000 + "]", "more than 2 MiB of text"),
    "a list in itself.yaml": ("a: &a [*a]", "refers to no value before it"),
    "bare glob.yaml": ("include: *.mlp", "Put a glob that starts with * in quotes"),
    "tab.yaml": ("# Größe\na:\n\tb: c", r"line 3: nothing can start with '\t'. Indent with spaces"),
    "deep flow.yaml": ("a: " + "[" * 100_000, "nested too deeply"),
    "deep block.yaml": ("- " * 100_000, "nested too deeply"),
    "directives.yaml": ("%TAG !a! x\n" * 101, "%TAG directives"),
    "two documents.yaml": ("a: b\n---\na: c", "line 3: a second document"),
    "long list.yaml": ("a: [" + "a," * 130_000 + "]", "more than 120,000 values"),
    "long list.toml": ("a = [" + "1," * 130_000 + "]", "more than 120,000 values"),
    "long list.json": (json.dumps({"a": [1] * 130_000}), "more than 120,000 values"),
    "many keys.json": (json.dumps(dict.fromkeys(range(10_001))), "more than 10,000 keys"),
    "many keys.toml": ("a.b.c.d = 1\n" * 13_000, "more than 50,000 keys"),
    "long key.toml": (f"{LONG_KEY} = 1", "a dotted key has more than"),
    "long header.toml": (f"[{LONG_KEY}]", "a dotted key has more than"),
    "long inline key.toml": (f"a = {{{LONG_KEY} = 1}}", "a dotted key has more than"),
    "long quoted key.toml": (" . ".join(['"a"'] * 40_000) + " = 1", "a dotted key has more than"),
    "deep.toml": ("a = " + "[" * 40_000, "nested too deeply"),
    "long number.toml": ("a = " + "9" * 100_000, "more than 100 digits"),
    "long hex number.toml": ("a = 0x" + "f" * 1000, "more than 100 digits"),
    "long number.json": ('{"a": ' + "9" * 100_000 + "}", "more than 100 digits"),
    "twice.yaml": ("monitors:\n  every: 1\n  every: 2", "line 3: 'every' is set twice"),
    "twice in a list.yaml": ("replicas: [{names: a, names: b}]", "'names' is set twice"),
    "twice.json": ('{"monitors": {"every": 1, "every": 2}}', "'every' is set twice"),
    "twice.toml": ("[monitors]\nevery = 1\nevery = 2", "a key is set twice"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    write_run(root)
    return root


def refusal(function, *args, **kwargs):
    with pytest.raises(probe.ProbeError) as error:
        function(*args, **kwargs)
    assert len(str(error.value)) < 600
    return str(error.value)


def attach(output, **options):
    with probe.attach(output, **options):
        pytest.fail("it was accepted")


def options_in(path, text):
    path.write_text(text)
    return Capture.from_options({"config": path})


@pytest.mark.parametrize("name", BAD_FILES)
def test_every_reader_of_a_file_refuses_it(tmp_path, run, name):
    text, cause = BAD_FILES[name]
    path = tmp_path / name
    path.write_text(text)
    assert cause in refusal(attach, tmp_path / "run", config=path)
    assert cause in refusal(probe.compare, run, run, names=path)
    assert cause in refusal(PrecisionDebugger, path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "line",
    [
        "steps: 1,000",
        "steps: [1,000]",
        "steps: 0-10,000",
        "steps: 1,500,000",
        "steps: every 1,000",
        "replicas: {names: a, ranks: '1,024'}",
        "first_step: 1,000",
        "keep_steps: 1.000",
        "monitors: 1 000",
    ],
)
def test_a_separator_of_thousands_is_refused(tmp_path, line):
    assert "as in 1000" in refusal(options_in, tmp_path / "a.yaml", line)


@pytest.mark.parametrize(
    ("text", "expected", "is_ambiguous"),
    [
        ("1,0", [0, 1], False),
        ("0,100,200", [0, 100, 200], False),
        ("100,200", [100, 200], False),
        ("1, 500", [1, 500], False),
        ("001,002,010", [1, 2, 10], False),
        ("1,500", [1, 500], True),
    ],
)
def test_a_list_with_commas_stays_a_list(capsys, text, expected, is_ambiguous):
    steps = Capture.from_options({"steps": text}).steps
    assert [step for step in range(2000) if step in steps] == expected
    assert ("For one number, write 1500" in capsys.readouterr().err) == is_ambiguous
    assert Ranges.parse(str(steps)) == steps


def test_what_is_large_but_within_the_limits_is_read(tmp_path):
    options = {"steps": list(range(0, 40_000, 2)), "include": [f"layers.{number}.mlp" for number in range(10_000)]}
    text = "\n".join(f"{key}: {json.dumps(value)}" for key, value in options.items())
    for capture in (options_in(tmp_path / "a.yaml", text), options_in(tmp_path / "a.toml", text.replace(":", " ="))):
        assert list(capture.include) == options["include"]
        assert 39_998 in capture.steps and 39_999 not in capture.steps


def test_dots_in_strings_and_comments_are_no_keys(tmp_path):
    dots = ".".join("a" * 50)
    text = f"""# {dots}\n"{dots}" = '{dots}'\nb = \"""\n"{dots}\\"\"""  # it's {dots}\nc = '''{dots}''''"""
    (tmp_path / "a.toml").write_text(text)
    assert read_mapping(tmp_path / "a.toml", "names", "") == {dots: dots, "b": f'"{dots}"', "c": f"{dots}'"}


def test_aliases_and_merges_are_read(tmp_path):
    text = "include: &own [a, b]\nsave: *own\nshards:\n- &first {names: *own, dim: 0}\n- {<<: *first, dim: 1}"
    capture = options_in(tmp_path / "a.yaml", text)
    assert capture.save == ("a", "b")
    assert [(shards.names, shards.dim) for shards in capture.shards] == [(("a", "b"), 0), (("a", "b"), 1)]


@settings(max_examples=40)
@given(
    st.recursive(
        st.text(max_size=5) | st.integers() | st.none(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("ab.* :#"), inner),
        max_leaves=10,
    ),
    st.booleans(),
)
def test_yaml_reads_as_with_pyyamls_own_loader(value, is_flow):
    text = yaml.safe_dump([value, value], default_flow_style=is_flow)
    assert parse_yaml(text) == yaml.load(text, yaml.BaseLoader)


@given(st.text("ab.*?[]!-", max_size=6), st.text("ab[]!", max_size=4))
def test_the_shortcut_of_a_glob_loses_no_match(glob, name):
    assert globs.matches(glob, name, or_inside=False) == fnmatchcase(name, glob)


def list_in_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": itertools.count()}, "more than 100,000 items"),
        ({"steps": "9" * 101}, "more than 100 digits"),
        ({"steps": "1" + " " * 100_000 + "x"}, "expected whole numbers"),
        ({"include": itertools.cycle("a")}, "more than 10,000 items"),
        ({"include": ["a"] * 100_000}, "more than 10,000 items"),
        ({"level": list_in_itself()}, "nested too deeply"),
        ({"first_step": 10**5000}, "more than 100 digits"),
    ],
    ids=range(7),
)
def test_keywords_have_the_same_limits(tmp_path, options, cause):
    assert cause in refusal(attach, tmp_path / "run", **options)


def test_a_name_that_is_mapped_both_quoted_and_nested_is_refused(tmp_path, run):
    (tmp_path / "names.toml").write_text('"a.b" = "c"\na.b = "d"')
    assert "two rules for 'a.b'" in refusal(probe.compare, run, run, names=tmp_path / "names.toml")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (os.fsdecode(b"caf\xe9"), "is not UTF-8"),
        ("\ud800", "no path can have"),
        ("a\0", "null character"),
        ("~no-such-user/a", "home folder that is unknown"),
        ("loop", "symbolic links"),
        ("file://[", "no valid URI"),
    ],
    ids=range(6),
)
def test_a_path_that_no_run_can_have_is_refused(tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    assert cause in refusal(attach, path)
    assert cause in refusal(probe.ray.launch, print, output=path)
    assert cause in refusal(probe.open, path)
    assert command("import", path, "-o", "run").returncode == 2
    assert os.listdir() == ["loop"]


def test_a_working_directory_that_is_not_utf8_is_named(tmp_path, monkeypatch):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    monkeypatch.chdir(folder)
    assert r"caf\xe9/run' is not UTF-8" in refusal(attach, "run")


def test_a_pipe_is_neither_waited_for_nor_replaced(tmp_path, run):
    pipe = tmp_path / "a.json"
    os.mkfifo(pipe)
    assert "a pipe" in refusal(attach, tmp_path / "run", config=pipe)
    assert "a pipe" in command("query", run, "SELECT 1", "-o", pipe).stderr
    assert pipe.is_fifo()


def test_an_option_without_its_task_is_refused_with_the_file_that_has_it(tmp_path):
    path = tmp_path / "probe.yaml"
    path.write_text("kernels: {data: statistics}")
    with pytest.raises(probe.ProbeError, match=r"probe\.yaml: kernels has no effect"):
        Capture.from_options({"config": path})
    with pytest.raises(probe.ProbeError, match=r"^kernels has no effect"):
        Capture.from_options({"config": path, "kernels": {"data": "statistics"}})
