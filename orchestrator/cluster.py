"""Connects to Ray, or starts one that stays on loopback and sends nothing off the machine."""

import inspect
import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, services, worker

from probe.orchestrator import ray_output
from probe.storage.manifest import redact
from probe.utils.errors import ProbeError

OLDEST_RAY = (2, 44)
CONNECT_TIMEOUT_S = 4.0
SHUTDOWN_TIMEOUT_S = 30.0
# Ray's sockets live below its temporary folder, and a socket's path has at most 107 bytes.
MAX_TEMP_FOLDER_LENGTH = 20
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_HTTP2_FRAME_HEADER_BYTES = 9
_HTTP2_SETTINGS_FRAME = b"\x04"

_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every listener on loopback
    "RAY_memory_monitor_refresh_ms": "0",  # Ray must not kill a rank that the kernel would have let live
    "RAY_worker_niceness": "0",  # by default any other process on the host starves the ranks
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # errors would go to stderr too, and the log files are removed unread
}
# Where Ray uses what `embedded` patches or sets.
_PATCHED_INTERNALS = (
    (services, "ray_constants.ENABLE_RAY_CLUSTER"),
    (ray_constants, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),
    (node, "self.start_api_server("),
    (node, "self.start_monitor("),
)


@contextmanager
def connected(address: str | None, runtime_env: Mapping[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Uses the Ray that is connected, or the one at `address`, or else starts one. Leaves Ray as it found it.

    Yields the options that actors need for `runtime_env`.
    """
    if tuple(map(int, ray.__version__.split(".")[:2])) < OLDEST_RAY:
        raise ProbeError(
            f"launch needs Ray {OLDEST_RAY[0]}.{OLDEST_RAY[1]} or later, and this is {ray.__version__}. "
            "Upgrade it, or record the job with PROBE_OUTPUT or probe.attach."
        )
    if ray.is_initialized():
        _check_same_cluster(address)
        yield _actor_options(runtime_env)
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with _sigterm_handler_kept(), ExitStack() as stack:
        try:
            if address and address != "local":
                stack.enter_context(_joined(address, runtime_env))
            else:
                stack.enter_context(embedded(runtime_env=runtime_env))
        except ray.exceptions.RuntimeEnvSetupError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ProbeError(f"Ray can't use runtime_env: {redact(cause)}") from None
        yield {}


def _check_same_cluster(address: str | None) -> None:
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current):
        raise ProbeError(
            f"address={address!r}, but this process is already connected to Ray at {current}. "
            "Leave address out, or call ray.shutdown() first."
        )


def _actor_options(runtime_env: Mapping[str, Any] | None) -> dict[str, Any]:
    """In a Ray job that has already begun, only an actor can have a `runtime_env` of its own."""
    if not runtime_env:
        return {}
    for folder in (runtime_env.get("working_dir"), *runtime_env.get("py_modules", ())):
        if folder and "://" not in str(folder):
            raise ProbeError(
                "Ray uploads local folders only as it connects. Give this runtime_env to ray.init instead."
            )
    return {"runtime_env": dict(runtime_env)}


@contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """`ray.init` installs its own, and `ray.shutdown` leaves that in place."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def embedded(**options: Any) -> Iterator[None]:
    """A private Ray on this machine, which prints nothing. `options` go to `ray.init`."""
    _check_internals()
    with (
        tempfile.TemporaryDirectory(prefix="probe-", dir=_short_temp_folder(), ignore_cleanup_errors=True) as folder,
        _environment(_EMBEDDED_ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ray_output.hide_python_output(),
    ):
        try:
            # Even without a dashboard, the API server queries cloud metadata addresses. Nothing needs the autoscaler.
            with (
                mock.patch.multiple(node.Node, start_api_server=_do_nothing, start_monitor=_do_nothing),
                ray_output.hide_native_output(),
            ):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    log_to_driver=False,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                    **options,
                )
            yield
        finally:
            _shut_down()


def _check_internals() -> None:
    """Without these, a private Ray would listen on every interface, and query cloud metadata addresses."""
    for module, name in _PATCHED_INTERNALS:
        if name not in inspect.getsource(module):
            raise ProbeError(
                f"probe can't keep a private Ray {ray.__version__} on loopback, since {module.__name__} has no {name}. "
                "Start Ray yourself and give its address, or install a newer rankprobe."
            )


def _shut_down() -> None:
    """Ray's folder is removed next, so its processes must be gone. Only newer versions wait for them."""
    started = [info.process for infos in getattr(worker._global_node, "all_processes", {}).values() for info in infos]
    ray.shutdown()
    for process in started:
        with suppress(subprocess.TimeoutExpired):
            process.wait(SHUTDOWN_TIMEOUT_S)


def _short_temp_folder() -> str:
    folder = tempfile.gettempdir()
    if len(folder) > MAX_TEMP_FOLDER_LENGTH:
        return "/tmp"
    return folder


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Restores only these variables, where `mock.patch.dict` would also undo what the program has set meanwhile."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _joined(address: str, runtime_env: Any) -> Iterator[None]:
    """A connection to the user's cluster, whose errors stay visible."""
    if address != "auto":
        _check_reachable(address)
    with ray_output.logger_level(logging.ERROR):
        try:
            with ray_output.hide_native_output():
                ray.init(address=address, runtime_env=runtime_env, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            ray.shutdown()
            cause = str(error).strip().splitlines()[0]
            raise ProbeError(f"can't connect to Ray at {address}: {cause}") from None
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
            frame_type = connection.recv(_HTTP2_FRAME_HEADER_BYTES)[3:4]
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ProbeError(f"can't reach Ray at {address}: {cause}. {fix}") from None
    # A gRPC server answers the greeting with its settings.
    if frame_type != _HTTP2_SETTINGS_FRAME:
        raise ProbeError(f"what listens at {address} is not Ray's control service. {fix}")
