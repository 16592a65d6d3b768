"""Task `kernel`: records what MindSpore has dumped of a graph's kernels, as operators."""

import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe.worker_hooks.calls import BACKWARD, FORWARD, OPTIMIZER
from probe.worker_hooks.capture.module_registry import ModuleRegistry
from probe.worker_hooks.mindspore import dump_files
from probe.worker_hooks.mindspore.dump_files import DumpedTensor
from probe.worker_hooks.recorder import Recorder


class KernelDump:
    """Reads the dump folder after each run of a graph, and finds the cell and the phase of each kernel."""

    def __init__(self, recorder: Recorder, registry: ModuleRegistry, folder: Path) -> None:
        self._recorder = recorder
        self._registry = registry
        self._folder = folder
        # By a kernel's name in the files, the parts of its full name.
        self._scopes: dict[str, list[str]] = {}
        # The checksums of tensors that are dumped as float16, but hold float32.
        self._float32_checksums: set[int] = set()

    def read_back(self, *, is_wanted: bool) -> None:
        """Record all that was dumped since the last call, if it is wanted. The files are deleted in any case."""
        folders = list(self._folder.glob("rank_*/probe/*/*"))
        if is_wanted:
            self._record_all(dump_files.list_tensors(folders))
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _record_all(self, tensors: list[DumpedTensor]) -> None:
        options = self._recorder.capture.kernels
        if not tensors and not options.only:
            message = "MindSpore dumped no kernel of a graph. Enter attach before communication.init and any compile"
            if options.names:
                message += ", and check the names in kernels"
            self._recorder.diagnostics.warn("kernels", message)
        self._float32_checksums.clear()
        by_kernel: dict[str, list[DumpedTensor]] = {}
        for tensor in tensors:
            by_kernel.setdefault(tensor.kernel, []).append(tensor)
        # Kernels run concurrently, but none begins before those that it depends on have ended.
        for kernel_tensors in by_kernel.values():
            self._record_kernel(kernel_tensors)

    def _record_kernel(self, tensors: list[DumpedTensor]) -> None:
        recorder = self._recorder
        policy = recorder.policy
        first = tensors[0]
        scope = self._scope(first.kernel)
        phase = _phase_of(scope)
        site = policy.sites.get("op", f"ops.{first.op_type}", self._module(scope))
        # Also for a kernel that is not recorded: its result may be the mislabelled input of one that is.
        arrays = self._load_arrays(tensors) if isinstance(first.content, Path) else []
        is_wanted = policy.wants_backward if phase == BACKWARD else policy.wants_forward
        if not (site.is_selected and is_wanted):
            return
        arguments = json.dumps({"args": [], "kwargs": {"kernel": "/".join(scope)}})
        call = recorder.writer.begin(site, phase, recorder.clock.microbatch, 0, arguments)
        for index, tensor in enumerate(tensors):
            if isinstance(tensor.content, Path):
                recorder.writer.record(call, tensor.role, tensor.slot, arrays[index])
            else:
                meta, summary = dump_files.parse_summary(tensor.content, tensor.dtype)
                recorder.writer.record_summary(call, tensor.role, tensor.slot, meta, summary)

    def _load_arrays(self, tensors: list[DumpedTensor]) -> list[NDArray[Any]]:
        arrays: list[NDArray[Any]] = []
        input_dtypes: set[str] = set()
        for tensor in tensors:
            assert isinstance(tensor.content, Path)
            array = dump_files.load_array(tensor.content, tensor.dtype)
            if array.dtype == np.float16:
                array = self._correct_float16(array, tensor, input_dtypes)
            if tensor.role == "input":
                input_dtypes.add(array.dtype.name)
            arrays.append(array)
        return arrays

    def _correct_float16(self, array: NDArray[Any], tensor: DumpedTensor, input_dtypes: set[str]) -> NDArray[Any]:
        """A CPU runs some float16 kernels in float32, and half of each result is then dumped as if it were float16."""
        ran_in_float32 = "float32" in input_dtypes and "float16" not in input_dtypes
        if tensor.role == "output" and tensor.op_type != "Cast" and ran_in_float32:
            self._float32_checksums.add(zlib.crc32(array.tobytes()))
            self._recorder.diagnostics.warn("widened", "MindSpore dumps only half of some float16 kernels' results")
        if self._float32_checksums and zlib.crc32(array.tobytes()) in self._float32_checksums:
            even_size = array.size // 2 * 2
            return array.reshape(-1)[:even_size].view(np.float32)
        return array

    def _scope(self, kernel: str) -> list[str]:
        """The parts of a kernel's full name. A file's name has underscores for the slashes between them."""
        if kernel not in self._scopes:
            self._read_execution_order()
            cell, _, last = kernel.rpartition("_")  # the casts that are inserted last are not listed
            self._scopes.setdefault(kernel, [*self._scopes.get(cell, ()), last])
        return self._scopes[kernel]

    def _read_execution_order(self) -> None:
        """It lists the full names. Keep those of the kernels and of their cells."""
        for path in self._folder.glob("rank_*/execution_order/ms_execution_order_*.csv"):
            for line in path.read_text().splitlines():
                parts = line.split("/")
                for scope in (parts, parts[:-1]):
                    self._scopes["_".join(scope).replace(".", "_")] = scope

    def _module(self, scope: list[str]) -> str | None:
        """The name of the cell that a kernel belongs to. In a scope, cells appear as `attribute-Class`."""
        attributes = []
        classes = []
        for part in scope[:-1]:
            if "-" in part:
                attribute, _, class_name = part.rpartition("-")
                attributes.append(attribute)
                classes.append(class_name)
        if not classes:
            return None

        models = {model.site.name for model in self._registry.models}
        for index, class_name in enumerate(classes):
            if class_name in models:
                return ".".join([class_name, *attributes[index + 1 :]])
        # No model's class is in the scope, so look for a model that has these attributes.
        known = {entry.site.name for entry in self._registry.known.values()}
        for model_name in sorted(models):
            path = ".".join([model_name, *attributes])
            if path in known:
                return path
        return classes[-1]


def _phase_of(scope: list[str]) -> int:
    if scope[0] == "Gradients":
        return BACKWARD
    if any(part.startswith("optimizer-") for part in scope):
        return OPTIMIZER
    return FORWARD
