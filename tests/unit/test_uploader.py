"""Every write on the way from journal to run fails once, and nothing is lost or doubled."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from jobs import rows
from journals import write_run

import probe
from probe.storage import layout, manifest
from probe.storage.journal import writer
from probe.storage.layout import RankFiles
from probe.storage.parquet import compactor
from probe.storage.remote import stores
from probe.storage.remote.uploader import Uploader

pytestmark = pytest.mark.slow

ALL = "SELECT step, name, role, hash FROM records ORDER BY seq"


class Killed(BaseException):
    pass


@pytest.fixture
def unsealed(tmp_path, monkeypatch):
    """A run that is still only a journal, with a segment for each step."""
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1)
    write_run(tmp_path / "unsealed", compact=False)
    return probe.open(tmp_path / "unsealed")


def failing_at(patch, failing, error, places):
    calls = itertools.count()

    def fallible(original):
        def call(*args, **kwargs):
            if next(calls) == failing:
                raise error
            return original(*args, **kwargs)

        return call

    for owner, name in places:
        patch.setattr(owner, name, fallible(getattr(owner, name)))
    return calls


def assert_whole(root, expected):
    run = probe.open(root)
    assert run.findings == [] and rows(run, ALL) == expected


@pytest.mark.parametrize("error", [OSError("No space left"), Killed()])
def test_the_nth_write_of_sealing_fails_for_every_n(unsealed, tmp_path, monkeypatch, error):
    expected = rows(unsealed, ALL)
    places = [(os, "fsync"), (Path, "replace"), (Path, "unlink"), (layout, "hidden_beside")]
    for failing in itertools.count():
        files = RankFiles(shutil.copytree(unsealed.path, tmp_path / str(failing)), 0, "default", 0)
        with monkeypatch.context() as patch:
            calls = failing_at(patch, failing, error, places)
            try:
                compactor.compact_remaining(files)
            except type(error):
                assert next(calls) > failing
            else:
                break
        assert_whole(files.root, expected)
        compactor.compact_remaining(files)
        assert_whole(files.root, expected)
        assert not files.journal_segments() and not files.unfinished_files()
    assert failing > 15


@pytest.mark.parametrize("in_pieces", [False, True])
def test_the_nth_shipment_fails_for_every_n(unsealed, tmp_path, monkeypatch, in_pieces):
    expected = rows(unsealed, ALL)
    monkeypatch.setattr("probe.storage.remote.uploader.PIECE_BYTES", 100)
    for failing in itertools.count():
        files = RankFiles(shutil.copytree(unsealed.path, tmp_path / f"spool{failing}"), 0, "default", 0)
        root = tmp_path / f"run{failing}"
        store = stores.Remote(root.as_uri()) if in_pieces else stores.Folder(root)
        manifest.create_run(store)
        uploader = Uploader(files, store)
        with monkeypatch.context() as patch:
            places = [(store, name) for name in ("write", "upload", "append", "delete")]
            calls = failing_at(patch, failing, OSError("gone"), places)
            for prepare in (lambda _: None, compactor.compact_remaining):
                prepare(files)
                try:
                    uploader.upload()
                except OSError:
                    assert (
                        "no error found in 1 rank" not in str(probe.open(root))
                        or rows(probe.open(root), ALL) == expected
                    )
                    uploader.upload()
                assert_whole(root, expected)
        assert not list(root.glob("journal/**/*.journal*"))
        if next(calls) <= failing:
            break
    assert failing > 10
