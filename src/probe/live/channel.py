"""A socket between two processes of one host: rank 0 and its watcher, or a rank and its aggregator."""

import pickle
import select
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("!Q")
# A job may have asked to die of SIGPIPE, which `multiprocessing.connection` would raise in it.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """Once the other side is gone, it is closed, and carries nothing."""

    def __init__(self, end: socket.socket, timeout_s: float | None = None) -> None:
        """`timeout_s` is for a message that has been begun."""
        self.is_closed = False
        self._socket = end
        end.settimeout(timeout_s)

    def send(self, message: object) -> bool:
        content = pickle.dumps(message)
        try:
            self._socket.sendall(_LENGTH.pack(len(content)) + content, _NO_SIGNAL)
        except OSError:
            return False
        return True

    def receive(self, timeout_s: float | None) -> Any:
        """None if nothing has come."""
        if self.is_closed:
            return None
        if timeout_s is not None:
            ready = select.poll()
            ready.register(self._socket, select.POLLIN)
            if not ready.poll(max(0, 1000 * timeout_s)):
                return None
        message = self.read()
        if message is None:
            self.close()
        return message

    def read(self) -> Any:
        """Wait for the next message. None if the other side is gone, and the socket is then still to be closed."""
        try:
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            return pickle.loads(self._read(length))
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self.is_closed = True
        self._socket.close()

    def _read(self, num_bytes: int) -> bytearray:
        content = bytearray()
        while len(content) < num_bytes:
            piece = self._socket.recv(num_bytes - len(content))
            if not piece:
                raise EOFError
            content += piece
        return content
