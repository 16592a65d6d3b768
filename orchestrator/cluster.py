"""Connects to Ray, or starts one that stays on loopback and sends nothing off the machine."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants

from probe.storage.manifest import redact
from probe.utils.errors import ProbeError

CONNECT_TIMEOUT_S = 4.0
# Ray's sockets live below its temporary folder, and a socket's path has at most 107 bytes.
MAX_TEMP_FOLDER_LENGTH = 20
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])

_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every listener on loopback
    "RAY_memory_monitor_refresh_ms": "0",  # Ray must not kill a rank that the kernel would have let live
    "RAY_worker_niceness": "0",  # by default any other process on the host starves the ranks
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


@contextmanager
def connected(address: str | None, runtime_env: Mapping[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Leaves Ray as it found it. Yields the options that actors need for `runtime_env`."""
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current):
            raise ProbeError(
                f"address={address!r}, but this process is already connected to Ray at {current}. "
                "Leave address out, or call ray.shutdown() first."
            )
        folders = [runtime_env.get("working_dir"), *runtime_env.get("py_modules", ())] if runtime_env else []
        if any(each and "://" not in str(each) for each in folders):
            raise ProbeError(
                "Ray uploads local folders only as it connects. Give this runtime_env to ray.init instead."
            )
        yield {"runtime_env": dict(runtime_env)} if runtime_env else {}
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        if (
            threading.current_thread() is threading.main_thread()
            and (handler := signal.getsignal(signal.SIGTERM)) is not None
        ):
            stack.callback(signal.signal, signal.SIGTERM, handler)
        is_own = address in (None, "", "local")
        try:
            stack.enter_context(embedded(runtime_env=runtime_env) if is_own else _joined(str(address), runtime_env))
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise ProbeError(f"Ray can't use runtime_env: {redact(str(error).strip().splitlines()[-1])}") from None
        yield {}


@contextmanager
def embedded(**options: Any) -> Iterator[None]:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= MAX_TEMP_FOLDER_LENGTH else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="probe-", dir=parent, ignore_cleanup_errors=True) as folder,
        _environment(_EMBEDDED_ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        try:
            # Even without a dashboard, the API server queries cloud metadata addresses. Nothing needs the autoscaler.
            with mock.patch.multiple(node.Node, start_api_server=_do_nothing, start_monitor=_do_nothing):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                    **options,
                )
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


@contextmanager
def _joined(address: str, runtime_env: Any) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    try:
        ray.init(address=address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        ray.shutdown()
        raise ProbeError(f"can't connect to Ray at {address}: {str(error).strip().splitlines()[0]}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    fix = "Give the head node's host:port, as `ray start --head` printed it, or no address to run on this machine."
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ProbeError(f"{address!r} is not a Ray address. {fix}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S) as connection:
            connection.sendall(_HTTP2_GREETING)
            is_grpc = connection.recv(9)[3:4] == b"\x04"
    except (OSError, UnicodeError) as error:
        raise ProbeError(f"can't reach Ray at {address}: {getattr(error, 'strerror', None) or error}. {fix}") from None
    if not is_grpc:
        raise ProbeError(f"what listens at {address} is not Ray's control service. {fix}")
