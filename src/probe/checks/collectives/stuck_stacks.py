"""Says what a stuck rank is doing, from its stack."""

import re
from typing import NamedTuple

from probe.storage.events import Stall

# They only lead from a module's call to its `forward`.
_PLUMBING = re.compile(r" in (_wrapped_call_impl|_call_impl|decorate_context|wrapper|inner)$")


class Activity(NamedTuple):
    """A part of a library that ranks get stuck in."""

    pattern: str
    name: str
    advice: str


# The outermost that a stack is in says the most, and they are in about that order.
_ACTIVITIES = (
    Activity(
        r"utils/data/dataloader\.py|mindspore/dataset/",
        "in a DataLoader",
        "look in the log for an error of its workers, check their storage and shared memory, and give it a timeout",
    ),
    Activity(
        r"torch/serialization\.py|distributed/checkpoint/|safetensors/",
        "in a checkpoint",
        "check the file system that it is on",
    ),
    Activity(
        r"_inductor/(compile_fx|async_compile|codecache)\.py|_dynamo/convert_frame\.py",
        "in the compiler",
        "look for a stale lock in the compiler's cache, and give each host a cache of its own",
    ),
    Activity(r"/(socket|ssl)\.py", "on the network", "give that request a timeout"),
    Activity(r"/subprocess\.py", "on a child process", "see what that process waits for"),
    Activity(r"/(threading|queue)\.py", "on another thread", "see whether that thread has ended, and why"),
)


def activity_of(stall: Stall) -> Activity | None:
    inner = "\n".join(_split(stall)[1])
    return next((activity for activity in _ACTIVITIES if re.search(activity.pattern, inner)), None)


def telling_frames(stall: Stall) -> list[str]:
    """The user's line and its caller. Of the library below, the way in, the part that is known, and the innermost."""
    outer, inner = _split(stall)
    activity = activity_of(stall)
    known = [frame for frame in inner if activity and re.search(activity.pattern, frame)]
    return list(dict.fromkeys([*outer[-2:], *inner[:1], *known[-1:], *inner[-1:]]))


def _split(stall: Stall) -> tuple[list[str], list[str]]:
    """The frames up to the user's line, and those that it has called."""
    frames = [frame for frame in stall.frames if frame.startswith(f"{stall.source} ") or not _PLUMBING.search(frame)]
    end = max((index + 1 for index, frame in enumerate(frames) if frame.startswith(f"{stall.source} ")), default=0)
    return frames[:end], frames[end:]
