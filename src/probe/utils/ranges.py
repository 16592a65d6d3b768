"""Sets of steps or ranks, as users write them and as the manifest stores them."""

import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

_ENDLESS = 1 << 62
_MAX_ITEMS = 100_000
_SPAN = re.compile(r"(?:(all)|(\d+)(?:\s*([-\u2013])\s*(\d+)?)?)?\s*(?:every\s*(\d+))?")
_FORMS = "write 3, [0, 5], '4-6', '100-', 'every 10' or '100-200 every 10'"


@dataclass(frozen=True)
class Ranges:
    """A set of steps or ranks, which may be endless."""

    spans: tuple[range, ...]

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if value is None:
            return cls((range(_ENDLESS),))
        many = isinstance(value, Iterable) and not isinstance(value, str | bytes | range | dict)
        spans: list[range] = []
        for item in value if many else [value]:
            spans.extend(map(_span, item.split(",")) if isinstance(item, str) else [_span(item)])
            if len(spans) > _MAX_ITEMS:
                raise ValueError(f"it lists more than {_MAX_ITEMS:,} items; {_FORMS}")
        if not any(spans):
            raise ValueError("it selects nothing; leave it out to select all")
        return cls(tuple(span for span in spans if span))

    def __contains__(self, number: int) -> bool:
        return any(number in span for span in self.spans)

    def __str__(self) -> str:
        return "all" if self.spans == (range(_ENDLESS),) else ",".join(map(_text, self.spans))

    def overlaps(self, other: range) -> bool:
        firsts = (span.start + max(0, -((span.start - other.start) // span.step)) * span.step for span in self.spans)
        return any(first in other and first in self for first in firsts)


def _span(item: Any) -> range:
    if isinstance(item, float) and item.is_integer():
        item = int(item)
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        item = range(int(item), int(item) + 1)
    elif isinstance(item, str) and item.strip() and (found := _SPAN.fullmatch(item.strip().lower())):
        _, first, dash, last, every = found.groups()
        stop = int(last) + 1 if last else int(first) + 1 if first and not dash and not every else _ENDLESS
        if stop <= int(first or 0) or (every and not int(every)):
            raise ValueError(f"{item.strip()!r} selects nothing; {_FORMS}")
        item = range(int(first or 0), stop, int(every or 1))
    if not isinstance(item, range) or item.start < 0 or item.step < 0:
        raise ValueError(f"expected whole numbers from 0; {_FORMS}")
    return item


def _text(span: range) -> str:
    if span[0] == span[-1]:
        return str(span.start)
    last = "" if span.stop >= _ENDLESS else span[-1]
    return f"{span.start}-{last}" + (f" every {span.step}" if span.step > 1 else "")
