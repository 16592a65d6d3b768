"""Names a process so that a reader on the same host can tell, later, whether it still lives."""

import hashlib
import os
import socket
import time
from pathlib import Path

import pydantic


class Process(pydantic.BaseModel, frozen=True):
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
        return _start(self.pid) == self.start


def this_process() -> Process:
    return Process(host=socket.gethostname(), pid=os.getpid(), namespace=_namespace(), start=_start(os.getpid()))


def start_time_ns() -> int:
    """When this process began, or 0 if that is not known."""
    ticks = _start(os.getpid())
    if ticks is None:
        return 0
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + ticks * 10**9 // os.sysconf("SC_CLK_TCK")


def _namespace() -> str | None:
    try:
        text = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _start(pid: int) -> int | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])
