"""Installs probe outside the checkout, from a wheel and from a git URL, and runs the example with the first."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from manual import CHECKOUT, PAGES, blocks

EXPECTED = "overflow at step 2: a NaN first appeared on rank 5 in aten.log (Model.gate"
IN_README = blocks("", PAGES[:1])[0].partition("run: ")[0]
INSPECT = """
import sys, probe
from probe.worker_hooks import kernels
assert probe.__file__.startswith(sys.prefix), probe.__file__
assert kernels.IS_NATIVE
"""


def run(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def install(requirement, folder):
    venv.create(folder / "env", with_pip=True)
    python = folder / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", requirement, folder=folder)
    # The dependencies are borrowed from this environment. Its own .pth files, and so its probe, stay out of sight.
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-c", INSPECT, folder=folder)
    assert (packages / "rankprobe.pth").exists()
    print(f"ok: {requirement}")


def check_example(folder):
    shutil.copy(CHECKOUT / "examples/overflow.py", folder)
    assert IN_README in run(folder / "env/bin/python", "overflow.py", folder=folder)
    checked = subprocess.run(
        [folder / "env/bin/probe", "check", *folder.glob("probe-runs/*")], capture_output=True, text=True
    )
    assert checked.returncode == 1 and EXPECTED in checked.stdout, checked
    assert EXPECTED in next(folder.glob("probe-runs/*/report.html")).read_text()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT, folder=folder)
        for label, requirement in (("wheel", next(folder.glob("*.whl"))), ("git", f"git+{CHECKOUT.as_uri()}")):
            (folder / label).mkdir()
            install(requirement, folder / label)
        check_example(folder / "wheel")


if __name__ == "__main__":
    main()
