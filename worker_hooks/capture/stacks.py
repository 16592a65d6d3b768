"""Numbers the Python stacks that calls come from, and journals each stack once."""

import itertools
import os
import re
import sysconfig
import threading
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from probe.storage.journal.writer import Journal
from probe.utils.frames import GENERATED
from probe.worker_hooks import kernels

MAX_FRAMES = 200
MAX_STACKS = 50_000
# Symlinks are not resolved, since the file names of frames are not either.
_PROBE_FOLDER = str(Path(__file__).parents[2]) + os.sep
_LAUNCHER_FOLDERS = (_PROBE_FOLDER, os.path.join(sysconfig.get_path("purelib"), "ray") + os.sep)
# These only pass on what the user's code asks for, so the line that asks says more than theirs.
_TRAINER_LIBRARIES = re.compile(r"-packages/(accelerate|lightning|lightning_\w+|pytorch_lightning|torchmetrics)/")
_COLLECTIVE_FILES = ("distributed_c10d.py", "c10d_logger.py", "_functional_collectives.py", "_ops.py")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Stacks:
    """Numbers stacks from 1, and 0 is no stack.

    A stack is stored as its frames in text, outermost first, and its source: the innermost line of the user's code.
    """

    def __init__(self, journal: Journal, framework_folders: tuple[str, ...]) -> None:
        self._journal = journal
        self._framework_folders = framework_folders
        self._counter = itertools.count(1)
        self._numbers: dict[tuple[int, ...], int] = {}
        self._stacks: dict[int, tuple[list[str], str | None]] = {0: ([], None)}
        self._codes: dict[int, CodeType] = {}  # kept alive, since keys hold their ids

    def number(self, frame: FrameType | None, outer: int = 0, outer_code: CodeType | None = None) -> int:
        """The stack of `frame`. It is walked only up to a frame of `outer_code`, where the stack `outer` takes over."""
        key = [outer]
        walked = frame
        while walked is not None:
            code = walked.f_code
            if code is outer_code:
                break
            key += (id(code), walked.f_lasti)
            walked = walked.f_back
        number = self._numbers.get(tuple(key))
        if number is None:
            if len(self._numbers) >= MAX_STACKS:
                return 0
            number = self._add(walk(frame, walked), outer)
            self._numbers[tuple(key)] = number
        return number

    def source(self, number: int) -> str | None:
        """The innermost line of the user's code in this stack, as `path:line`."""
        return self._stacks[number][1]

    def describe(self, lines: Iterable[tuple[FrameType, int]]) -> tuple[list[str], str | None]:
        """Frames as text without probe's own or a compiler's, and the innermost line that is not the framework's."""
        texts = []
        source = None
        for frame, line in lines:
            path = frame.f_code.co_filename
            if is_launcher(path) or GENERATED.search(path):
                continue
            texts.append(f"{path}:{line} in {frame.f_code.co_name}")
            if not self._is_library(path):
                source = f"{path}:{line}"
        return texts[-MAX_FRAMES:], source

    def describe_frames(self, frames: list[FrameType]) -> tuple[list[str], str | None]:
        """As `describe`, with each frame at the line that it is running."""
        return self.describe((frame, frame.f_lineno) for frame in frames)

    def is_users(self, path: str) -> bool:
        """Whether a line of this file can be a stack's source."""
        return not is_launcher(path) and not self._is_library(path)

    def _add(self, frames: list[FrameType], outer: int) -> int:
        for frame in frames:
            self._codes[id(frame.f_code)] = frame.f_code
        texts, source = self.describe_frames(frames)
        outer_texts, outer_source = self._stacks[outer]
        texts = (outer_texts + texts)[-MAX_FRAMES:]
        source = source or outer_source
        number = next(self._counter)
        self._stacks[number] = (texts, source)
        self._journal.row("stacks", stack=number, source=source, frames=texts)
        return number

    def _is_library(self, path: str) -> bool:
        is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
        is_framework = path.startswith((*self._framework_folders, "<frozen")) or GENERATED.search(path) is not None
        return is_standard or is_framework or _TRAINER_LIBRARIES.search(path) is not None


def is_launcher(path: str) -> bool:
    """Whether the file is probe's or Ray's, whose frames are left out of stacks."""
    return path.startswith(_LAUNCHER_FOLDERS)


def caller_of_library(frame: FrameType | None) -> str | None:
    """The innermost line above the functions that only pass a collective call on, as `path:line`."""
    for walked in reversed(walk(frame)):
        path = walked.f_code.co_filename
        if not is_launcher(path) and not path.endswith(_COLLECTIVE_FILES):
            return f"{path}:{walked.f_lineno}"
    return None


def walk(frame: FrameType | None, until: FrameType | None = None) -> list[FrameType]:
    """The frames from `frame` up to, and without, `until`. The outermost comes first."""
    frames = []
    while frame is not None and frame is not until:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def frames_of_other_threads() -> dict[int, FrameType]:
    """With the caller's own frame they would form a cycle, which would keep the job's variables alive."""
    frames = kernels.current_frames()
    del frames[threading.get_ident()]
    return frames


def position(frame: Any) -> tuple[int, int, int] | None:
    """Tells whether a thread is still at the same instruction, without keeping its frame alive."""
    if frame is None:
        return None
    return (id(frame), id(frame.f_code), frame.f_lasti)
