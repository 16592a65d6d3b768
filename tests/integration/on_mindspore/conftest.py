"""These tests run in an environment with MindSpore and without torch: `make test-mindspore`."""

import contextlib
import itertools
import os

import pytest

import probe

os.environ.setdefault("GLOG_v", "3")


@pytest.fixture(scope="session")
def cluster():
    from probe.orchestrator.cluster import embedded

    with embedded():
        yield


@pytest.fixture
def new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MindSpore leaves files where it runs
    numbers = itertools.count()
    return lambda: tmp_path / f"run-{next(numbers)}"


@pytest.fixture
def record(new_folder):
    from cell_jobs import checked

    def record(train_fn, *, raises=None, **capture):
        folder, result = new_folder(), None
        with pytest.raises(raises) if raises else contextlib.nullcontext(), probe.attach(folder, **capture):
            result = train_fn()
        run = checked(probe.open(folder))
        run.results = [result]
        return run

    return record
