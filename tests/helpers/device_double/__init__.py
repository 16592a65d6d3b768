"""The CPU as a device with a stream, and a back end for it in NCCL's or HCCL's manner. docs/limits.md lists the rules.

It tests what probe does under those rules, and proves nothing about the real libraries.
"""

import fcntl
import functools
import hashlib
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

MANNERS = ("nccl", "hccl")
QUEUE_DEPTH = 1024
_FOLDER = Path(__file__).parent
_MODULE = "device_double_backend"


@functools.cache
def build():
    """The path of the compiled module. It is kept until the sources or torch change."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    inputs = [*sorted(_FOLDER.glob("*.h")), _FOLDER / "backend.cpp", torch_folder / "version.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    library = _FOLDER / "__pycache__" / f"{_MODULE}-{digest}.so"
    library.parent.mkdir(exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(torch_folder, library)
    return library


def _compile(torch_folder, library):
    includes = [
        torch_folder / "include",
        torch_folder / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-w", "-DUSE_DISTRIBUTED", "-DNDEBUG", _FOLDER / "backend.cpp"]
    command += [f"-I{folder}" for folder in includes]
    command += [f"-L{torch_folder}/lib", "-ltorch", "-ltorch_cpu", "-lc10", "-ltorch_python"]
    unfinished = library.with_suffix(".part")
    subprocess.run([*command, "-o", unfinished], check=True)
    unfinished.replace(library)


def install(manner):
    """Turn this process's CPU into the device, for good. Returns the back end's name for `init_process_group`."""
    import torch.distributed as dist

    from probe.worker_hooks.torch.device import device_reader

    spec = importlib.util.spec_from_file_location(_MODULE, build())
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    native.start_device(QUEUE_DEPTH)

    def make_backend(store, rank, size, timeout):
        return native.make_backend(store, rank, size, timeout.total_seconds(), manner == "hccl")

    dist.Backend.register_backend("double", make_backend, devices=["cpu"])
    add_with_operators = device_reader.add_with_operators

    def measure_on_stream(rows, row, piece):
        native.launch_read(piece.tensor, functools.partial(add_with_operators, rows, row, piece))

    def copy_on_stream(rows, num_rows):
        native.launch()
        return device_reader.Rows(rows.floats[:num_rows], rows.integers[:num_rows])

    device_reader.STREAMED = ("cpu",)
    device_reader.add_with_operators = measure_on_stream
    device_reader._copy_to_host = copy_on_stream
    device_reader.enqueued_so_far = lambda device: native.Event()
    return "double"


class PassedEvent:
    query = synchronize = staticmethod(lambda: True)
    elapsed_time = staticmethod(lambda later: 0.0)


def install_without_lag(patch):
    """Only the device's way of reading tensors, with a stream that is never behind. `patch` is a MonkeyPatch."""
    from probe.worker_hooks.torch.device import device_reader

    patch.setattr(device_reader, "STREAMED", ("cpu",))
    patch.setattr(device_reader, "enqueued_so_far", lambda device: PassedEvent)
