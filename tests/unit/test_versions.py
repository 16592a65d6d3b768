"""Versions of torch and Ray that probe can't serve, and the oldest ones that it can."""

import ast
import re
from pathlib import Path

import pytest
import ray
import tomli
import torch

import probe
from probe.orchestrator import cluster
from probe.worker_hooks.torch import versions

CHECKOUT = Path(__file__).parents[2]
ROOTS = {"torch": "torch", "dist": "torch.distributed", "_python_dispatch": "torch.utils._python_dispatch"}


def private_names_used():
    """Outside the block of `compat.py` that looks names up as it is imported."""
    for path in (CHECKOUT / "worker_hooks/torch").rglob("*.py"):
        statements = [node for node in ast.parse(path.read_text()).body if not isinstance(node, ast.Try)]
        nodes = [node for own in statements for node in ast.walk(own) if isinstance(node, ast.Attribute)]
        inner = {node.value for node in nodes}
        for text in (ast.unparse(node) for node in nodes if node not in inner):
            root, _, rest = text.partition(".")
            if root in ROOTS and re.fullmatch(r"[\w.]+", rest) and re.search(r"\b_[a-zA-Z]", rest):
                yield f"{ROOTS[root]}.{rest}"


def test_every_private_name_that_the_hooks_use_is_checked_at_the_start():
    listed = (*versions.PRIVATE_NAMES.items(), *versions.CUDA_NAMES.items())
    # Operators are looked up as their hooks are installed.
    checked = ("torch.ops.", "torch._ops.__file__", *(f"{module}.{name}" for module, names in listed for name in names))
    assert {name for name in private_names_used() if not name.startswith(checked)} == set()


def test_a_torch_that_is_too_old(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")
    with pytest.raises(probe.ProbeError, match=r"torch 2.6.0\+cu124 \(it is too old\). Install torch 2.7 or later"):
        versions.check()


def test_a_torch_that_has_lost_a_private_name(monkeypatch):
    monkeypatch.delattr(torch._C, "_DisableFuncTorch")
    with pytest.raises(probe.ProbeError, match=r"it has no torch._C._DisableFuncTorch"):
        versions.check()


def test_a_ray_that_is_too_old(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.9.3")
    monkeypatch.setattr(ray, "init", None)
    with pytest.raises(probe.ProbeError, match=r"needs Ray 2.44 or later"), cluster.connected(None, None):
        pass


@pytest.mark.parametrize("name", [name for _, name in cluster._PATCHED_INTERNALS])
def test_no_private_ray_starts_that_could_leave_loopback(monkeypatch, name):
    source_of = cluster.inspect.getsource
    monkeypatch.setattr(cluster.inspect, "getsource", lambda module: source_of(module).replace(name, ""))
    monkeypatch.setattr(ray, "init", None)
    with pytest.raises(probe.ProbeError, match="on loopback"), cluster.embedded():
        pass


def test_the_oldest_set_is_what_the_package_asks_for():
    def as_numbers(text):
        return re.sub(r"(\.0)+$", "", text)

    project = tomli.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    floors = {as_numbers(line.replace(">=", "==")) for line in project["dependencies"]}
    assert floors <= set(map(as_numbers, (CHECKOUT / "tests/versions/oldest.txt").read_text().splitlines()))
