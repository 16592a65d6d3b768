"""How a user's pattern matches a recorded name, at capture and when reading alike."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches(glob: str, name: str, *, or_inside: bool = True) -> bool:
    """The first part of the name (the model's class, or `aten`) may be left out. A module's name covers its insides."""
    globs = (glob, f"{glob}.*") if or_inside else (glob,)
    return any(fnmatchcase(candidate, each) for each in globs for candidate in (name, name.partition(".")[2] or name))


class Patterns:
    """Globs that remember whether they ever matched."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs = globs
        self.unmatched = set(globs)

    def match(self, *names: str | None) -> bool:
        found = [glob for glob in self.globs if any(name and matches(glob, name) for name in names)]
        self.unmatched.difference_update(found)
        return bool(found)
