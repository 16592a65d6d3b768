"""The example, and the commands of MindSpore's page in the manual."""

import runpy
import shlex
from pathlib import Path

import manual
import pytest
from commands import command, program

import probe

TRAIN = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from cell_jobs import loop
loop()
"""


def test_the_example(cluster, new_folder, capsys):
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(manual.CHECKOUT / "examples/on_mindspore.py"), run_name="__main__")
    assert "overflow at step 2: a NaN first appeared on rank 1 in SequentialCell.1" in capsys.readouterr().out


@pytest.mark.parametrize("line", manual.commands([manual.CHECKOUT / "docs/mindspore.md"], ("probe run", "python -m")))
def test_a_command(cluster, new_folder, line):
    Path("train.py").write_text(TRAIN)
    args = shlex.split(line.partition("probe ")[2])
    done = (command if args[0] == "run" else program)(*args)
    assert done.returncode == 0, done
    assert probe.open(*Path("probe-runs").iterdir()).records().count_rows()
