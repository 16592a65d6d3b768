"""Fixtures that suites with a process of their own share with the main one."""

import contextlib
import itertools
import json

import pytest

import probe
from probe.storage.reader.datasets import dataset


def slow(*values):
    """A case of a parametrized test that is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def new_folder(tmp_path):
    numbers = itertools.count()
    return lambda: tmp_path / f"run-{next(numbers)}"


@pytest.fixture
def record(new_folder):
    """Run a function under `probe.attach` in this process. A hook that fails is a failed test."""

    def record(train_fn, *, raises=None, **capture):
        folder = new_folder()
        capture.setdefault("live", False)  # the test judges the run itself
        with pytest.raises(raises) if raises else contextlib.nullcontext(), probe.attach(folder, **capture):
            result = train_fn()
        return _opened(folder, [None if raises else result])

    return record


@pytest.fixture
def record_ranks(new_folder):
    from forked import run_ranks

    def record_ranks(train_fn, num_ranks, **options):
        folder = new_folder()
        return _opened(folder, run_ranks(train_fn, num_ranks, folder, **options))

    return record_ranks


def _opened(folder, results):
    run = probe.open(folder)
    run.results = results
    for event in events_of(run):
        traceback = json.loads(event["data"]).get("traceback")
        assert traceback is None, traceback
    return run


def events_of(run):
    """The rows of `events`, each rank's in order. Starting DuckDB for them would take as long as a small job."""
    rows = dataset(run._stored, "events").to_table(use_threads=False).to_pylist()
    return sorted(rows, key=lambda row: row["seq"])
