"""Decides where the HTML page of a run or a comparison goes, and writes it there."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from probe.interop.msprobe.view import DumpView
from probe.storage import layout
from probe.storage.reader.stored_run import StoredRun
from probe.storage.remote.stores import Folder
from probe.utils import paths
from probe.utils.errors import OptionError, ProbeError


def write(make: Callable[[], str], path: Any, run: StoredRun, stem: str) -> Path | str:
    """Write the page that `make` returns, and return where it is.

    Without a `path` it goes into the run. A dump is never written to, so its page goes into the working directory.
    """
    store = run.store
    key = Path(f"{stem}.html")
    if run.attempt != max(run.attempts, default=0):
        key = Path(f"{stem}-{run.attempt}.html")
    if path is None and isinstance(store, DumpView):
        path = _name_outside_dump(store, key)
    target = store.name(key) if path is None else checked(path)
    try:
        content = make().encode()
        if isinstance(target, Path):
            with layout.atomic_write(target) as hidden:
                hidden.write_bytes(content)
            return target
        store.write(key, content)
    except OSError as error:
        problem = error.strerror or error
        raise ProbeError(f"can't write {target}: {problem}. Give another path for the page, as with -o.") from None
    if isinstance(store, Folder):
        return store.path / key
    return target


def _name_outside_dump(dump: DumpView, key: Path) -> str:
    source = dump.source.resolve()
    folder = source if source.is_dir() else source.parent
    if Path.cwd().resolve().is_relative_to(folder):
        raise ProbeError(f"{dump} is a dump, which is never written to. Give a path for the page, as with -o.")
    return f"{source.name}-{key}"


def checked(path: Any) -> Path:
    """The path, if it is that of an HTML file."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"a page can't be {str(path)!r:.200}. Give a file's name that ends in .html.")
    return paths.file_to_write(path)
