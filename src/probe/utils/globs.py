"""How a user's pattern matches a recorded name, at capture and when reading alike."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches(glob: str, name: str, *, or_inside: bool = True) -> bool:
    """Whether a glob matches a dotted name, with or without its first part (the model's class, or `aten`).

    With `or_inside`, a glob that matches a module also matches all that is inside it.
    """
    short_name = name.partition(".")[2] or name
    if fnmatchcase(name, glob) or fnmatchcase(short_name, glob):
        return True
    return or_inside and (fnmatchcase(name, f"{glob}.*") or fnmatchcase(short_name, f"{glob}.*"))


class Patterns:
    """Globs that remember whether they ever matched."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs = globs
        self.unmatched = set(globs)

    def match(self, *names: str | None) -> bool:
        """Whether any of the globs matches any of the names."""
        has_match = False
        for glob in self.globs:
            if any(name and matches(glob, name) for name in names):
                self.unmatched.discard(glob)
                has_match = True
        return has_match
