"""Reads and refuses the keys of msprobe's configurations."""

from collections.abc import Mapping
from typing import Any, NoReturn

from probe.utils.errors import OptionError


def text_list(section: Mapping[str, Any], key: str) -> list[str]:
    values = section.get(key) or []
    if not isinstance(values, list) or not all(isinstance(value, str) and value for value in values):
        refuse(key, values, "a list of texts")
    return values


def refuse(key: str, value: Any, nearest: str) -> NoReturn:
    raise OptionError(f"msprobe's {key!r:.80} can't be honoured as {value!r:.80}. Use {nearest}.")
