"""Checks the paths that users give."""

import os
from pathlib import Path

from probe.utils.errors import OptionError


def expanded(given: str | os.PathLike[str]) -> Path:
    """The path with `~` replaced by the home folder. Raises OptionError if no file can have that name."""
    text = os.fsdecode(given)
    try:
        if b"\0" in os.fsencode(text):
            raise OptionError(f"{text!r:.200} is no path, since it holds a null character. Remove that.")
        return Path(text).expanduser()
    except UnicodeError:
        raise OptionError(f"{text!a:.200} has characters that no path can have here. Choose another name.") from None
    except RuntimeError:
        raise OptionError(f"{text!r:.200} starts with a home folder that is unknown. Write the path in full.") from None


def resolved(path: Path) -> Path:
    """The path without its links. Raises OptionError if they never end."""
    try:
        return path.resolve()
    except RuntimeError:
        raise OptionError(f"{path} is a link that leads back to itself. Give the folder that it should name.") from None


def check_utf8(folder: Path) -> None:
    """pyarrow and DuckDB open no other paths."""
    if os.fsencode(folder).decode(errors="replace") != str(folder):
        raise OptionError(
            f"the path {os.fsencode(folder)!r:.300} is not UTF-8, as that of a run must be. "
            "Choose another folder, or rename this one."
        )


def file_to_write(given: str | os.PathLike[str]) -> Path:
    """A new file is moved into this place, which must not remove a pipe or a device."""
    path = expanded(given)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OptionError(f"can't write {path}: it is a folder, a pipe or a device. Give the name of a plain file.")
    return path


def cache_folder() -> Path:
    """probe's own, for this user on this host."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "probe")
