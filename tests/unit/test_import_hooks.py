"""Callbacks on modules that the job imports later."""

import gc
import importlib
import importlib.machinery
import sys
import uuid
import weakref

import pytest
import wrapt

from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.patches import Patches


@pytest.fixture
def name(tmp_path, monkeypatch):
    name = f"plugin_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text("is_complete = True")
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


def test_the_module_is_complete_and_keeps_its_loader(name):
    seen = []
    when_imported(name, lambda module: seen.append(module.is_complete), Patches())
    assert not seen
    module = importlib.import_module(name)
    assert seen == [True]
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    when_imported(name, seen.append, Patches())
    assert seen == [True, module]


def test_undone_callbacks_neither_run_nor_pile_up(name, monkeypatch):
    seen, registered, references = [], [], []
    register = wrapt.register_post_import_hook
    monkeypatch.setattr(wrapt, "register_post_import_hook", lambda *args: registered.append(register(*args)))
    for _ in range(3):

        def callback(module):
            seen.append("undone")

        patches = Patches()
        when_imported(name, callback, patches)
        patches.undo()
        references.append(weakref.ref(callback))
        del callback
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    when_imported(name, lambda module: seen.append("live"), Patches())
    importlib.import_module(name)
    assert seen == ["live"] and len(registered) == 1
