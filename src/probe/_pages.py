"""Where a page goes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from probe.interop.msprobe.view import DumpView
from probe.storage import layout
from probe.storage.reader.stored_run import StoredRun
from probe.storage.remote.stores import Folder
from probe.utils.errors import OptionError, ProbeError


def write(make: Callable[[], str], path: Any, run: StoredRun, stem: str) -> Path | str:
    """By default into the run. A dump is never written to, so its page goes into the working directory."""
    store = run.store
    key = Path(f"{stem}.html" if run.attempt == max(run.attempts, default=0) else f"{stem}-{run.attempt}.html")
    if path is None and isinstance(store, DumpView):
        source = store.source.resolve()
        if Path.cwd().resolve().is_relative_to(source if source.is_dir() else source.parent):
            raise ProbeError(f"{store} is a dump, which is never written to. Give a path for the page, as with -o.")
        path = f"{source.name}-{key}"
    target = store.name(key) if path is None else checked(path)
    try:
        content = make().encode()
        if isinstance(target, Path):
            with layout.appearing(target) as hidden:
                hidden.write_bytes(content)
            return target
        store.write(key, content)
    except OSError as error:
        problem = error.strerror or error
        raise ProbeError(f"can't write {target}: {problem}. Give another path for the page, as with -o.") from None
    return store.path / key if isinstance(store, Folder) else target


def checked(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"a page can't be {str(path)!r:.200}. Give a file's name that ends in .html.")
    return Path(path).expanduser()
