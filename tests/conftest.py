import os

import pytest
import torch
from hypothesis import settings
from recording import new_folder, record, record_ranks  # noqa: F401

os.environ.setdefault("HF_HUB_OFFLINE", "1")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cluster():
    from probe.orchestrator.cluster import embedded

    with embedded():
        yield
