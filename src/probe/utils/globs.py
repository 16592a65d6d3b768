"""How a user's pattern matches a recorded name, at capture and when reading alike."""

import functools
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?]|\[.*", re.DOTALL)


def matches(glob: str, name: str, *, or_inside: bool = True) -> bool:
    """Whether a glob matches a dotted name, with or without its first part (the model's class, or `aten`).

    With `or_inside`, a glob that matches a module also matches all that is inside it.
    """
    if _required_text(glob) not in name:
        return False
    short_name = name.partition(".")[2] or name
    if fnmatchcase(name, glob) or fnmatchcase(short_name, glob):
        return True
    return or_inside and (fnmatchcase(name, f"{glob}.*") or fnmatchcase(short_name, f"{glob}.*"))


@functools.lru_cache(1 << 16)
def _required_text(glob: str) -> str:
    """What every matching name contains. Looking for it first spares thousands of globs their regular expressions."""
    return max(_WILDCARD.split(glob), key=len)


class Patterns:
    """Globs that remember whether they ever matched."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs = globs
        self.unmatched = set(globs)
        self._required = {glob: _required_text(glob) for glob in globs}

    def match(self, *names: str | None) -> bool:
        """Whether any of the globs matches any of the names."""
        has_match = False
        all_names = " ".join(filter(None, names))
        candidates = [glob for glob, text in self._required.items() if text in all_names]
        for glob in candidates:
            if any(name and matches(glob, name) for name in names):
                self.unmatched.discard(glob)
                has_match = True
        return has_match
