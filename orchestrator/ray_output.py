"""Keeps the messages of a Ray that probe has started off the terminal. They go to probe's logger, at level DEBUG.

Ray writes to its driver's terminal in three ways, and `log_to_driver=False` stops none of them:

- through the Python logger `ray`;
- from a thread that prints the cluster's errors, such as a worker's death, to stdout;
- from C++ to descriptor 2. `RAY_BACKEND_LOG_LEVEL` applies only once `ray.init` has set up that logger.
"""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from ray._private import worker

from probe.utils.logs import get_logger

logger = get_logger(__name__)

_STDERR = 2
# As in "[2025-01-31 12:00:00,000 I 123 123] file.cc:45: message".
_NATIVE_LINE = re.compile(r"\[[\d-]+ [\d:,]+ (?P<level>[A-Z]) \d+ \d+\] (?P<file>\S+):\d+: (?P<message>.*)")


@contextlib.contextmanager
def logger_level(level: int) -> Iterator[None]:
    """Sets the level of Ray's Python logger for a while. `ray.init` would set it for good, and its format too."""
    ray_logger = logging.getLogger("ray")
    previous_level = ray_logger.level
    ray_logger.setLevel(level)
    try:
        with mock.patch.object(worker, "setup_logger"):
            yield
    finally:
        ray_logger.setLevel(previous_level)


@contextlib.contextmanager
def hide_python_output() -> Iterator[None]:
    """For the whole life of the cluster. The verdict says what has happened to a rank."""
    with logger_level(logging.CRITICAL), mock.patch.object(worker, "print_to_stdstream", _log_cluster_error):
        yield


def _log_cluster_error(data: Mapping[str, Any], ignore_prefix: bool) -> None:
    for line in data["lines"]:
        logger.debug("Ray: %s", line)


@contextlib.contextmanager
def hide_native_output() -> Iterator[None]:
    """For the time of `ray.init`. What the program's other threads write to stderr meanwhile is shown after it."""
    try:
        real_stderr = os.dup(_STDERR)
    except OSError:  # the process has no stderr
        yield
        return
    with os.fdopen(real_stderr, "wb", buffering=0), tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(real_stderr, _STDERR)
            captured.seek(0)
            for line in captured.readlines():
                _pass_on(line)


def _pass_on(line: bytes) -> None:
    native = _NATIVE_LINE.match(line.decode(errors="replace"))
    if native is None:
        with contextlib.suppress(OSError):
            os.write(_STDERR, line)
    elif native["file"].startswith("authentication_token") and native["level"] != "I":
        # The token outlives this cluster, so the user must learn that others could read it.
        logger.warning("Ray: %s", native["message"])
    else:
        logger.debug("Ray: %s", native["message"])
