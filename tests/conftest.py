"""Fixtures and settings of the whole suite. Under pytest-xdist, each worker has its own Ray and its own fork server."""

import gc
import os

import pytest
from browser import show  # noqa: F401
from hypothesis import settings
from recording import new_folder, record, record_ranks  # noqa: F401

# Idle OpenMP threads would spin on the cores that the ranks need. This is read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_finish():
    """Every `attach` and every full collection walks all objects. This spares them the ones that imports made."""
    gc.freeze()


@pytest.fixture(scope="session")
def cluster():
    from probe.orchestrator.cluster import embedded

    with embedded():
        yield
