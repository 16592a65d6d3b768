"""Sets of steps or ranks, as users write them and as the manifest stores them."""

import functools
import itertools
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from probe.utils import limits
from probe.utils.logs import get_logger

logger = get_logger(__name__)

_ENDLESS = 1 << 62
_MAX_ITEMS = 100_000
_SPAN = re.compile(r"(?:all|(?P<first>\d+)(?:\s*(?P<dash>[-\u2013])\s*(?P<last>\d+)?)?)?\s*(?:every\s*(?P<every>\d+))?")
_FORMS = "write 3, [0, 5], '4-6', '100-', 'every 10' or '100-200 every 10'"
_NOT_NUMBERS = f"expected whole numbers from 0; {_FORMS}"
_TOO_MANY = f"it lists more than {_MAX_ITEMS:,} items; {_FORMS}"
_TOO_LARGE = f"a number has more than {limits.MAX_DIGITS} digits; {_FORMS}"
_TOO_LARGE_NUMBER = 10**limits.MAX_DIGITS
_LONG_NUMBER = re.compile(rf"(?<!\d)\d{{{limits.MAX_DIGITS + 1}}}")
# 1,500 may be a list of two, but 1,000 and 1,050 are not: no one pads only a later number with zeros.
_THOUSANDS = re.compile(r"(?<!\d)[1-9]\d*(?:,00)?(?:,0\d\d|, +000)(?!\d)")
_PERHAPS_THOUSANDS = re.compile(r"(?<![\d,])[1-9]\d?,\d{3}(?![\d,])")
_PADDED = re.compile(r"\s*0\d")


@dataclass(frozen=True)
class Ranges:
    """A set of steps or ranks, which may be endless."""

    spans: tuple[range, ...]

    @classmethod
    def parse(cls, value: Any) -> Self:
        """From a number, a range, a text such as "4-6, 100- every 10", or a list of those. None selects all."""
        if isinstance(value, cls):
            return value
        if value is None:
            return cls((range(_ENDLESS),))
        items = value
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | range | dict):
            items = [value]
        items = list(itertools.islice(items, _MAX_ITEMS + 1))
        # YAML has split [1,000] into two texts.
        _check_text(", ".join(item for item in items if isinstance(item, str)))
        spans: list[range] = []
        for item in items:
            if isinstance(item, str):
                spans += map(_parse_text, item.split(","))
            else:
                spans.append(_parse_value(item))
            if len(spans) > _MAX_ITEMS:
                raise ValueError(_TOO_MANY)
        if not any(spans):
            raise ValueError("it selects nothing; leave it out to select all")
        return cls(tuple(filter(None, spans)))

    @classmethod
    def from_option(cls, value: Any) -> Self:
        """Like `parse`, and warns where a user may have meant a comma to separate thousands."""
        ranges = cls.parse(value)
        if isinstance(value, str) and (match := _PERHAPS_THOUSANDS.search(value)):
            one, other = match[0].split(",")
            logger.warning(f"{match[0]} is read as {one} and {other}. For one number, write {one}{other}")
        return ranges

    def __contains__(self, number: int) -> bool:
        return number in self._singles or any(number in span for span in self._longer_spans)

    @functools.cached_property
    def _singles(self) -> frozenset[int]:
        """A long list of steps must not be searched at every step."""
        return frozenset(span.start for span in self.spans if span[0] == span[-1])

    @functools.cached_property
    def _longer_spans(self) -> list[range]:
        return [span for span in self.spans if span[0] != span[-1]]

    def __str__(self) -> str:
        if self.spans == (range(_ENDLESS),):
            return "all"
        return ",".join(map(_format, self.spans))

    def overlaps(self, other: range) -> bool:
        """Whether any of the consecutive numbers in `other` is in this set."""
        for span in self.spans:
            # The span's first number from the start of `other` on, if the span had no end.
            num_skipped = max(0, -((span.start - other.start) // span.step))
            first = span.start + num_skipped * span.step
            if first in other and first in span:
                return True
        return False


def _check_text(text: str) -> None:
    if text.count(",") >= _MAX_ITEMS:
        raise ValueError(_TOO_MANY)
    if _LONG_NUMBER.search(text):
        raise ValueError(_TOO_LARGE)
    thousands = _THOUSANDS.search(text)
    if thousands and not _PADDED.match(text):
        raise ValueError("a comma separates items, and not thousands; write numbers without one, as in 1000")


def _parse_value(value: Any) -> range:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = range(int(value), int(value) + 1)
    if not isinstance(value, range) or value.start < 0 or value.step < 0:
        raise ValueError(_NOT_NUMBERS)
    if max(value.start, value.step) >= _TOO_LARGE_NUMBER:
        raise ValueError(_TOO_LARGE)
    return value


def _parse_text(text: str) -> range:
    if text.isdecimal():
        return range(int(text), int(text) + 1)
    text = " ".join(text.split())  # the pattern would backtrack over a long run of spaces
    match = _SPAN.fullmatch(text.lower())
    if not text or match is None:
        raise ValueError(_NOT_NUMBERS)
    start = int(match["first"] or 0)
    step = int(match["every"] or 1)
    if match["last"]:
        stop = int(match["last"]) + 1
    elif match["first"] and not match["dash"] and not match["every"]:
        stop = start + 1
    else:
        stop = _ENDLESS
    if stop <= start or step == 0:
        raise ValueError(f"{text!r} selects nothing; {_FORMS}")
    return range(start, stop, step)


def _format(span: range) -> str:
    if span[0] == span[-1]:
        return str(span.start)
    text = f"{span.start}-"
    if span.stop < _ENDLESS:
        text += str(span[-1])
    if span.step > 1:
        text += f" every {span.step}"
    return text
