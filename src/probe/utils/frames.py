"""Tells the user's frames from those of libraries, in stacks that are only text. A frame is `path:line in function`."""

import re

# Code that a compiler has written, whose lines mean nothing to a person.
GENERATED = re.compile(r"^<eval_with_key|/torchinductor[^/]*/|/\.?triton/|/[a-z2-7]{2}/c[a-z2-7]{51}\.py")
_LIBRARY = re.compile(
    r"^<frozen|/lib(64)?/python3[.0-9]*t?/|-packages/|/probe/(_\w+\.py|cli/|orchestrator/|worker_hooks/)"
)


def is_users(frame: str) -> bool:
    """A guess from the path alone. A living rank knows better, and names its `source`."""
    return not _LIBRARY.search(frame) and not GENERATED.search(frame)


def source_of(frame: str) -> str:
    return frame.rpartition(" in ")[0]


def function_of(frame: str) -> str:
    return frame.rpartition(" in ")[2]
