"""Small pieces of messages."""

import itertools
import os
from collections.abc import Iterable, Sequence

MAX_SPANS = 12
_ROLES = {"grad_input": "input's gradient", "grad_output": "output's gradient", "state": "optimizer state"}
_ROLES |= dict.fromkeys(("grad", "local_grad", "model_grad"), "gradient") | {"updated": "updated value"}


def numbers(values: Iterable[int]) -> str:
    """As in "0-4, 6-7"."""
    runs = itertools.groupby(enumerate(sorted(set(values))), lambda pair: pair[1] - pair[0])
    spans = [[value for _, value in run] for _, run in runs]
    texts = [str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans]
    more = sum(map(len, spans[MAX_SPANS:]))
    return ", ".join(texts[:MAX_SPANS]) + (f" and {more} more" if more else "")


def ranks(values: Iterable[int]) -> str:
    values = set(values)
    return f"rank{'s' * (len(values) != 1)} {numbers(values)}"


def steps(values: Sequence[int]) -> str:
    return f"step{'s' * (len(values) != 1)} {numbers(values)}"


def verb(values: Iterable[int], singular: str, plural: str) -> str:
    """The ranks as the subject of a verb."""
    values = set(values)
    return f"{ranks(values)} {singular if len(values) == 1 else plural}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def some(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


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
    levels = zip(*((name or "").split(".") for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
