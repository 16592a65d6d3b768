"""Default arguments that equal their plain values, and can still be told from the same values given by hand."""

from typing import Any


class _Text(str):
    pass


class _Number(int):
    pass


ON_ERROR: str = _Text("continue")
HANG_TIMEOUT_S: float = _Number(1800)


def is_given(value: Any) -> bool:
    """Then it wins over a file of options."""
    return not isinstance(value, _Text | _Number)
