"""Small pieces of messages."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence

MAX_SPANS = 12
MAX_ERROR_LENGTH = 200
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ROLES = {
    "grad_input": "input's gradient",
    "grad_output": "output's gradient",
    "grad": "gradient",
    "local_grad": "gradient",
    "model_grad": "gradient",
    "state": "optimizer state",
    "updated": "updated value",
}


def printable(text: str) -> str:
    """Names and error messages come from the job, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def error_summary(error: BaseException) -> str:
    """Its type, and the start of its first line."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:MAX_ERROR_LENGTH]}"


def numbers(values: Iterable[int]) -> str:
    """As in "0-4, 6-7"."""
    spans: list[list[int]] = []
    for value in sorted(set(values)):
        if spans and value == spans[-1][-1] + 1:
            spans[-1].append(value)
        else:
            spans.append([value])
    text = ", ".join(map(_span, spans[:MAX_SPANS]))
    num_hidden = sum(map(len, spans[MAX_SPANS:]))
    return f"{text} and {num_hidden} more" if num_hidden else text


def _span(values: list[int]) -> str:
    return str(values[0]) if len(values) == 1 else f"{values[0]}-{values[-1]}"


def plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def ranks(values: Iterable[int]) -> str:
    values = set(values)
    return f"{plural('rank', len(values))} {numbers(values)}"


def steps(values: Sequence[int]) -> str:
    return f"{plural('step', len(values))} {numbers(values)}"


def samples(values: Sequence[int]) -> str:
    return f"{plural('sample', len(values))} {numbers(values)}"


def batch(microbatch: int) -> str:
    return f"that rank's microbatch {microbatch}" if microbatch else "that rank's batch"


def verb(values: Iterable[int], for_one: str, for_many: str) -> str:
    """The ranks as the subject of a verb."""
    values = set(values)
    return f"{ranks(values)} {for_one if len(values) == 1 else for_many}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {plural(noun, number)}"


def size(num_bytes: float) -> str:
    """As in "1.25 GB"."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if num_bytes >= factor:
            return f"{float(f'{num_bytes / factor:.3g}'):,g} {unit}"
    return f"{num_bytes / 1e3:.0f} kB"


def some(names: Sequence[str], limit: int = 3) -> str:
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit} more" if len(names) > limit else text


def line(source: str | None) -> str | None:
    """A source line without its folder."""
    return source and os.path.basename(source)


def role(name: str) -> str:
    """Of a record, as in "the output's gradient of Net.head"."""
    return _ROLES.get(name, name)


def place(name: str, *details: str | None) -> str:
    """As in "aten.log (Net.gate, model.py:41)"."""
    shown = [detail for detail in dict.fromkeys(details) if detail and detail != name]
    return f"{name} ({', '.join(shown)})" if shown else name


def lines(*texts: str | None) -> str:
    return "\n".join(text for text in texts if text)


def without_model(name: str) -> str:
    """Ranks may give one model different names, if they have met other models before it."""
    return name.partition(".")[2] or name


def common_module(*names: str | None) -> str:
    """The innermost module that holds all of these."""
    paths = [(name or "").split(".") for name in names]
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    return ".".join(level[0] for level in shared)
