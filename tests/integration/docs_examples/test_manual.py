"""Every command and snippet of the manual and of `--help` is run, with fewer ranks, among small runs and scripts."""

import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import manual
import pytest
from commands import command, program, torchrun
from forked import run_ranks

import probe
from probe import cli

TRAIN = """
import torch
import torch.distributed as dist


@torch.library.custom_op("my_package::log", mutates_args=())
def log(x: torch.Tensor) -> torch.Tensor:
    return x.log()


class Gate(torch.nn.Module):
    def forward(self, x):
        return log(x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.head = Gate(), torch.nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.gate(x))


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        model(torch.rand(2, 4) - int(step == 2)).sum().backward()
        optimizer.step()
        if dist.is_initialized():
            dist.barrier()
"""
SCRIPT = "import sys\nsys.path.insert(0, {folder!r})\nfrom my_package.ops import train\ntrain()\n"
# MindSpore's suite follows its own page, and Ascend's needs an NPU.
PAGES = [page for page in manual.PAGES if page.name not in ("mindspore.md", "ascend.md")]
HELP = [
    line.strip()
    for name in cli._COMMANDS
    for line in command(name, "--help").stdout.partition("Examples:")[2].splitlines()
]
# That one would change the user's shell.
COMMANDS = [
    each for each in manual.distinct([*manual.commands(PAGES), *filter(None, HELP)]) if "--install-" not in each
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "my_package").mkdir()
    (folder / "my_package/ops.py").write_text(TRAIN)
    for name in ("train.py", "my_package/train.py"):
        (folder / name).write_text(SCRIPT.format(folder=str(folder)))
    options = {"level": "op", "task": "overflow", "monitors": 1, "save": "gate"}
    run_ranks(lambda: runpy.run_path(str(folder / "train.py")) and None, 2, folder / "runs/a", **options)
    for name in ("runs/single", "runs/tp2", "runs/bf16", "runs/fp32", "probe-runs/train"):
        shutil.copytree(folder / "runs/a", folder / name)
    for name in ("dump_path", "golden"):
        assert command("export", folder / "runs/a", "--format", "msprobe", "-o", folder / name).returncode == 0
    return folder


@pytest.fixture(autouse=True)
def workplace(originals, address, tmp_path):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command(line, address):
    first, *args = shlex.split(line.replace("head:6379", address).replace("python -m probe", "probe record"))
    if "-o" in args:
        shutil.rmtree(args[args.index("-o") + 1], ignore_errors=True)
    if len(args) == 1:  # only its name is mentioned
        done = command(*args, "--help")
    elif first == "torchrun":
        done = torchrun(*args)
    elif args[0] == "replay":  # the operator is unknown until it is imported
        done = program(*args, "--import", "my_package.ops")
    else:
        done = (program if args[0] == "record" or "--working-dir" in args else command)(*args)
    assert done.returncode in (0, 1) and "Traceback" not in done.stdout + done.stderr, done


@pytest.mark.parametrize("snippet", manual.blocks("python", PAGES), ids=lambda text: text[:40])
def test_a_snippet(snippet, address, tmp_path):
    text = manual.smaller(snippet).replace("head:6379", address)
    text = re.sub(r'"s3://.*?"', repr((tmp_path / "bucket").as_uri()), text)
    given = f"""
import probe, pyarrow.dataset, runpy
run, output = probe.open("runs/a"), "runs/new"
train_fn = lambda: runpy.run_path({str(tmp_path / "train.py")!r}) and None
"""
    if "runtime_env" in text:  # which must be given as Ray connects
        done = program("-c", given + text, through=[sys.executable])
        assert done.returncode == 0, done.stderr
    else:
        exec(given + text, {})


@pytest.mark.parametrize("text", manual.blocks("toml", PAGES), ids=lambda text: text[:20])
def test_a_file(text):
    Path("file.toml").write_text(text)
    if text.startswith("["):
        with probe.attach("runs/new", config="file.toml"):
            pass
    else:
        assert probe.compare("runs/a", "runs/single", names="file.toml").table.num_rows


def test_what_is_named_exists():
    targets = re.findall(r"^([\w-]+):", (manual.CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    assert {each.split()[1] for each in manual.commands(manual.PAGES, "make ")} <= set(targets)
    extras = tomllib.loads((manual.CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {re.search(r"\[(\w+)\]", each)[1] for each in manual.commands(manual.PAGES, "pip ")} <= extras.keys()
    for page in manual.PAGES:
        for path, _, anchor in (each.partition("#") for each in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                page,
                anchor,
            )
