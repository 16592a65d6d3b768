"""A signal handler's exception reaches the job, whatever its type and wherever the signal lands."""

import ctypes
import signal
import threading

import pytest
import torch
from jobs import column, loop, rows, seeded

from probe.storage.journal.writer import Journal
from probe.worker_hooks.capture.stacks import Stacks

# Each is called by a hook, whose `except Exception` would take the handler's for a failure of its own.
INSIDE_HOOKS = [(Stacks, "number"), (Journal, "_append"), (Journal, "commit")]


@pytest.fixture
def handle():
    earlier = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, earlier)


def once_inside(monkeypatch, owner, name, action):
    """Returns a function that arms `action` for the main thread's next call of this method."""
    original = getattr(owner, name)
    armed = []

    def method(*args, **kwargs):
        if armed and threading.current_thread() is threading.main_thread():
            armed.pop()()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, method)
    return lambda: armed.append(action)


def train_through(arm, error_type):
    model = seeded()
    loop(model, 1)
    arm()
    with pytest.raises(error_type):
        loop(model, 2)
    assert torch.is_grad_enabled()
    loop(model, 2)


def assert_whole(run):
    assert run.findings == []
    assert rows(run, "SELECT count(*) - count(DISTINCT seq) FROM records") == [(0,)]
    assert len(column(run, "SELECT step FROM steps WHERE ended_by = 'update'")) >= 3


@pytest.mark.parametrize(("owner", "name"), INSIDE_HOOKS)
@pytest.mark.parametrize(("error_type", "level"), [(OSError, "module"), (RuntimeError, "op"), (SystemExit, "op")])
def test_a_handler_raises_while_a_hook_runs(record, monkeypatch, handle, owner, name, error_type, level):
    def handler(*_):
        raise error_type("preempted")

    handle(handler)
    arm = once_inside(monkeypatch, owner, name, lambda: signal.raise_signal(signal.SIGUSR1))
    assert_whole(record(lambda: train_through(arm, error_type), level=level))


def test_a_handler_runs_once_and_sees_the_jobs_own_state(record, monkeypatch, handle):
    seen = []

    def handler(*_):
        seen.append(torch.is_grad_enabled())

    arm = once_inside(monkeypatch, Stacks, "number", lambda: signal.raise_signal(signal.SIGUSR1))

    def train():
        handle(handler)
        assert signal.getsignal(signal.SIGUSR1) is handler
        loop(before=lambda step: step == 1 and arm())

    assert_whole(record(train))
    assert seen == [True]
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_an_exception_that_another_thread_sends(record, monkeypatch):
    def send():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeoutError)
        )

    arm = once_inside(monkeypatch, Stacks, "number", send)
    assert_whole(record(lambda: train_through(arm, TimeoutError)))
