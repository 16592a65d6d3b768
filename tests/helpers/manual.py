"""Finds the commands and snippets of the manual, and scales them down to this machine."""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PROGRAMS = ("probe ", "torchrun ", "python -m probe ", "srun ")
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_SMALLER = {
    r"-n \d+": "-n 1",
    r"--nproc-per-node \d+|(?<=torchrun )\.\.\.": "--nproc-per-node 1",
    r"num_ranks=\d+|(?<=train_fn, )\d+": "num_ranks=1",
    r"(?<=train_fn, )(?=output)": "num_ranks=1, ",
    r'(?<=CPU=)[\d.]+|(?<="CPU": )\d+': "0.5",
    r"--steps 100(-\d+)?": "--steps 1",
    r"\[OPTIONS\] | ARGS| --lr 0.1|\[(?=--)|(?<=0-63)\]|^srun ": "",
    r"(?<= )/shared/": "",
    r"import DUMP": "import dump_path",
    r"(probe-runs/)?\bRUN\b": "runs/a",
    r"\bREFERENCE\b": "runs/single",
}


def smaller(text):
    for pattern, replacement in _SMALLER.items():
        text = re.sub(pattern, replacement, text)
    return text


def blocks(language, pages):
    return [text for page in pages for kind, text in _BLOCK.findall(page.read_text()) if kind == language]


def commands(pages, starts=PROGRAMS):
    """Of shell blocks and of running text."""
    lines = [line for block in blocks("sh", pages) for line in block.splitlines()]
    lines += [span for page in pages for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", page.read_text()))]
    return distinct(line for line in lines if line.startswith(starts))


def distinct(lines):
    return list(dict.fromkeys(shlex.join(shlex.split(smaller(line), comments=True)) for line in lines))
