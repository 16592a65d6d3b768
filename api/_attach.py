"""Recording a process without Ray."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .storage import manifest
from .worker_hooks import session
from .worker_hooks.config import Capture
from .worker_hooks.recorder import say


@contextmanager
def attach(output: str | os.PathLike[str], **capture: Any) -> Iterator[None]:
    """Record this process into the folder `output`, which all ranks of a job share. It never ends a job.

    Enter it at the same point of the program on every rank. Read the result with `probe.open` or `probe check`.
    """
    options = Capture.from_options(capture)
    root = manifest.check_output(output, may_hold_run=True)
    if session.current is not None:
        say(f"this process is already being recorded, so nothing is written to {root}")
        yield
        return
    recording = session.Session(root, options, "torch")
    recording.start()
    try:
        yield
    except BaseException as error:
        recording.close(error)
        raise
    recording.close()
