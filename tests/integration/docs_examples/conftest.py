"""These tests follow the manual and the examples: `make test-manual`."""

import os

import pytest
import ray

# An example fine-tunes a pretrained model.
os.environ["HF_HUB_OFFLINE"] = "0"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture
def address(cluster, monkeypatch, tmp_path):
    """Whatever a test starts joins the shared Ray, and writes into the test's own folder."""
    monkeypatch.setenv("RAY_ADDRESS", found := ray.get_runtime_context().gcs_address)
    monkeypatch.chdir(tmp_path)
    return found
