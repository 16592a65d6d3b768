"""Spreads the reading of a large run over processes. Each worker holds one object, and runs its methods on request."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

from probe.utils.errors import ProbeError

T = TypeVar("T")

MAX_LOCAL_WORKERS = 16
# Unlike with `multiprocessing`, the user's main module is not run again.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class Worker(Protocol):
    """It takes one call at a time."""

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        """Returns a function that waits for the result."""

    def close(self) -> None: ...


class Pool(Protocol):
    """Where workers run."""

    size: int

    def start(self, index: int) -> Worker:
        """A worker whose first call is `hold`, with its object."""


class Holder:
    """A worker's own side."""

    def __init__(self) -> None:
        self._target: Any = None

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        if method == "hold":
            (self._target,) = args
            return None
        return getattr(self._target, method)(*args)


class ThisProcess:
    """A pool of one, and its worker."""

    size = 1

    def __init__(self) -> None:
        self._holder = Holder()

    def start(self, index: int) -> "ThisProcess":
        return ThisProcess()

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        return functools.partial(self._holder.call, method, args)

    def close(self) -> None:
        pass


class LocalCores:
    """A process for each core that this one may use."""

    def __init__(self) -> None:
        num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # A frozen program's executable is no Python.
        can_start = sys.executable and not getattr(sys, "frozen", False)
        self.size = min(num_cores, MAX_LOCAL_WORKERS) if can_start else 1

    def start(self, index: int) -> Worker:
        return _Process() if self.size > 1 else ThisProcess()


class _Process:
    """It ends when its connection closes, so it does not outlive this one."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        path = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
        environment = {name: value for name, value in os.environ.items() if name != "PROBE_OUTPUT"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
            )

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        with contextlib.suppress(OSError):  # waiting for the result tells of it
            self._connection.send((method, args))
        return self._result

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _result(self) -> Any:
        try:
            result, error = self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            raise ProbeError(f"a process that read the run has ended with {code}. Check the free memory.") from None
        if error is not None:
            raise error
        return result


def serve(descriptor: int) -> None:
    """The main function of a local worker. Ctrl-C is its parent's to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(100_000, 5, 10)
    connection = Connection(descriptor)
    holder = Holder()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            response: tuple[Any, Exception | None]
            try:
                response = (holder.call(*request), None)
            except Exception as error:
                response = (None, error)
            connection.send(response)


def shares(items: Sequence[T], pool: Pool) -> list[Sequence[T]]:
    """Consecutive parts of about equal size, one for each worker that gets any."""
    size = -(-len(items) // pool.size) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]


@contextlib.contextmanager
def holding(targets: Sequence[object], pool: Pool) -> Iterator[list[Worker]]:
    """A worker for each target."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(pool.start(index))) for index in range(len(targets))]
        for result in [worker.submit("hold", target) for worker, target in zip(workers, targets, strict=True)]:
            result()
        yield workers


def call_all(workers: Sequence[Worker], method: str, *args: Any) -> list[Any]:
    """At the same time."""
    return [result() for result in [worker.submit(method, *args) for worker in workers]]
