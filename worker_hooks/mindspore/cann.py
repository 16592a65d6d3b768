"""CANN's dump of single operators, through its C library. MindSpore has no calls of its own for that."""

import ctypes
import functools
import os

import mindspore as ms

from probe.worker_hooks.mindspore import compat

LIBRARY = "libascendcl.so"


def is_in_use() -> bool:
    return ms.get_context("device_target") == "Ascend"


class Cann:
    """The `operator_dumps.Cann` of MindSpore."""

    def synchronize(self) -> None:
        compat.synchronize()

    def init_dump(self) -> None:
        self._call("aclmdlInitDump")

    def set_dump(self, path: str, /) -> None:
        self._call("aclmdlSetDump", os.fsencode(path))

    def finalize_dump(self) -> None:
        self._call("aclmdlFinalizeDump")

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL(LIBRARY)

    def _call(self, name: str, *args: bytes) -> None:
        status = getattr(self._library, name)(*args)
        if status:
            raise RuntimeError(f"{name} returned the error {status}")
