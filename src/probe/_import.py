"""Opens an msprobe dump where it lies, or converts it to a run."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from probe.interop.msprobe import folders, importer
from probe.interop.msprobe.rows import SavedTensor
from probe.interop.msprobe.view import DumpView, copy_tensor
from probe.report.progress import progress
from probe.storage import layout, manifest
from probe.storage.remote import stores
from probe.storage.remote.stores import Folder, Store
from probe.utils import paths
from probe.utils.errors import ProbeError


def opened(store: Store) -> Store:
    """The store itself, or if it holds a dump, a view that reads like a run."""
    if not isinstance(store, Folder) or not os.path.exists(store.path):
        return store
    if store.names(Path("manifest")) or not folders.holds_dump(store.path):
        return store
    view = DumpView(store.path)
    _convert(store.path, view.path, view.tensors.__setitem__)
    return view


def convert(dump: str, output: str) -> Path:
    """`probe import`. The run appears whole or not at all."""
    source = stores.at(dump)
    target = manifest.check_output(output, may_hold_run=False)
    if not isinstance(source, Folder) or not isinstance(target, Folder):
        raise ProbeError("probe import works on folders. Copy the dump to this host, and the run back afterwards.")
    if paths.resolved(target.path).is_relative_to(paths.resolved(source.path)):
        raise ProbeError(f"{target} is inside the dump, which is never written to. Choose a folder beside it.")
    hidden = layout.hidden_beside(target.path)
    try:
        _convert(source.path, hidden, lambda key, saved: copy_tensor(saved, hidden / key))
        os.replace(hidden, target.path)
    except OSError as error:
        raise manifest.unwritable(target, error) from None
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
    return target.path


def _convert(source: Path, root: Path, on_tensor: Callable[[Path, SavedTensor], None]) -> None:
    dump = folders.find(source)
    num_bytes = 0
    for pieces in dump.values():
        num_bytes += sum(piece.num_bytes for piece in pieces)
    with progress("reading the dump", num_bytes) as advance:
        importer.convert(dump, root, _measure, on_tensor, advance)


def _measure(array: NDArray[Any]) -> Any:
    """The statistics of a dumped tensor, as the recorder would have taken them."""
    from probe.worker_hooks import kernels
    from probe.worker_hooks.kernels.statistics import Statistics

    packed = kernels.measure_array(array)
    return packed and Statistics.unpack(packed)
