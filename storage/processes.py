"""Identifies a process so that a reader on the same host can tell, later, whether it still lives."""

import hashlib
import os
import socket
import time
from pathlib import Path

import pydantic


class Process(pydantic.BaseModel, frozen=True):
    """The identity of a process. Its id alone would not do, since ids are reused."""

    host: str
    pid: int = pydantic.Field(ge=0)
    # Containers may share a host's name and not its process ids.
    namespace: str | None = None
    # In clock ticks since boot, which tells it from a later process with its id.
    start: int | None = None

    def is_alive(self) -> bool | None:
        """None where this host can't tell."""
        if self.start is None or (self.host, self.namespace) != (socket.gethostname(), _namespace()):
            return None
        return _start_ticks(self.pid) == self.start


def this_process() -> Process:
    pid = os.getpid()
    return Process(host=socket.gethostname(), pid=pid, namespace=_namespace(), start=_start_ticks(pid))


def start_time_ns() -> int:
    """When this process began, or 0 if that is not known."""
    ticks = _start_ticks(os.getpid())
    if ticks is None:
        return 0
    boot_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return boot_ns + ticks * 10**9 // os.sysconf("SC_CLK_TCK")


def _namespace() -> str | None:
    try:
        text = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _start_ticks(pid: int) -> int | None:
    """None if the process is gone, or is a zombie."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    # The command's name comes before these, in parentheses, and may hold spaces.
    fields = stat.rpartition(b")")[2].split()
    if fields[0] == b"Z":
        return None
    return int(fields[19])
