"""Tells from a thread's stack whether it is running probe's code or the job's."""

import os
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_HOOKS_FOLDER = os.path.dirname(__file__) + os.sep
# A hook goes through this file to carry out an operator.
_OPERATOR_CALLS = os.path.join("torch", "_ops.py")

_wrappers: set[CodeType] = set()
_device_waits: set[CodeType] = set()


def calls_the_job(function: F) -> F:
    """Marks a wrapper: the Python code that it calls is the job's, unless that is probe's own again."""
    _wrappers.add(function.__code__)
    return function


def waits_for_device(function: F) -> F:
    """Marks a function that waits for the job's queued work. That time is no cost of probe's."""
    _device_waits.add(function.__code__)
    return function


def is_recording(frame: FrameType | None) -> bool:
    """Whether the thread with this innermost frame is spending its time on probe."""
    own = innermost_own_frame(frame)
    return own is not None and own.f_code not in _wrappers and own.f_code not in _device_waits


def is_waiting_for_device(frame: FrameType | None) -> bool:
    """Whether the thread with this innermost frame is in one of the marked waits, or in the framework's own."""
    own = innermost_own_frame(frame)
    if own is not None:
        return own.f_code in _device_waits
    return frame is not None and frame.f_code.co_name == "synchronize" and "-packages/torch" in frame.f_code.co_filename


def innermost_own_frame(frame: FrameType | None) -> FrameType | None:
    """The frame of probe's that the thread is working for, or None if it is working for the job."""
    while frame is not None and frame.f_code.co_filename.endswith(_OPERATOR_CALLS):
        frame = frame.f_back
    innermost = frame
    while frame is not None and not frame.f_code.co_filename.startswith(_HOOKS_FOLDER):
        frame = frame.f_back
    if frame is not None and frame is not innermost and frame.f_code in _wrappers:
        return None
    return frame
