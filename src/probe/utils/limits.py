"""How large and how deep an option's value may be, whether it comes from a file or from a keyword argument."""

from collections.abc import Mapping

from probe.utils.errors import OptionError

MAX_DEPTH = 32
MAX_VALUES = 120_000
MAX_KEYS = 10_000
MAX_CHARACTERS = 2 << 20
MAX_DIGITS = 100

TOO_DEEP = f"it is nested too deeply, past the limit of {MAX_DEPTH} levels. Remove the levels that no option has"
TOO_MANY = f"it holds more than {MAX_VALUES:,} values. Use ranges and globs in place of long lists"
TOO_WIDE = f"a table has more than {MAX_KEYS:,} keys. Join them with *"
TOO_LONG = f"it holds more than {MAX_CHARACTERS >> 20} MiB of text. Use ranges and globs in place of long lists"
TOO_LARGE = f"it holds a number of more than {MAX_DIGITS} digits. Write a smaller one"
_TOO_LARGE_NUMBER = 10**MAX_DIGITS


def check_size(name: str, value: object) -> None:
    """Raise OptionError if the value of the option `name` is past a limit."""
    if problem := size_problem(value):
        raise OptionError(f"{name} can't be used: {problem}.")


def size_problem(root: object) -> str | None:
    """The limit that a value breaks. A part that occurs twice, as through a YAML alias, counts twice."""
    num_values = 0
    num_characters = 0
    level = [root]
    for _ in range(MAX_DEPTH + 2):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, str):
                num_characters += len(value)
            elif isinstance(value, int):
                if abs(value) >= _TOO_LARGE_NUMBER:
                    return TOO_LARGE
            elif isinstance(value, list | tuple | set | frozenset | Mapping):
                num_values += len(value)
                if num_values > MAX_VALUES:
                    return TOO_MANY
                next_level += value
                if isinstance(value, Mapping):
                    if len(value) > MAX_KEYS:
                        return TOO_WIDE
                    next_level += value.values()
        if num_characters > MAX_CHARACTERS:
            return TOO_LONG
        if not next_level:
            return None
        level = next_level
    return TOO_DEEP
