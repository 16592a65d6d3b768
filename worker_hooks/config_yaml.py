"""Parses YAML in time and memory that are linear in its length.

PyYAML's loaders keep the last of two equal keys, and the fast one overflows the C stack on deep nesting. So values are
built here, from the parser's events.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from probe.utils import limits

# libyaml's parser is 20 times faster, and only a PyYAML that was built from source may lack it.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_MERGE_KEY = "<<"
# libyaml compares each %TAG with all earlier ones.
_MAX_DIRECTIVES = 100


def parse_yaml(text: str) -> Any:
    """Scalars stay text until validation: YAML would read the steps 010 as eight, and 1:30 as ninety."""
    if text.count("%TAG") > _MAX_DIRECTIVES:
        raise ValueError(f"it has more than {_MAX_DIRECTIVES} %TAG directives. Remove them, since tags are ignored")
    events = yaml.parse(text, _LOADER)
    builder = _Builder(events)
    documents: list[Any] = []
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                if documents:
                    raise _error_at(event, "a second document starts here. Remove the --- before it")
                documents.append(builder.build(event, depth=0))
    except yaml.YAMLError as error:
        raise ValueError(_describe(error, text)) from None
    return documents[0] if documents else None


def _describe(error: yaml.YAMLError, text: str) -> str:
    """libyaml names neither the character that it stopped at, nor the fix."""
    problem = str(error).replace('in "<unicode string>",', "in")
    if "nesting depth" in problem:
        return limits.TOO_DEEP
    if "alias" in problem:
        return f"{problem}. Put a glob that starts with * in quotes"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark and "cannot start any token" in problem:
        mark = error.problem_mark
        character = text[mark.index : mark.index + 1]
        fix = "Indent with spaces" if character == "\t" else "Remove it, or put the value in quotes"
        return f"line {mark.line + 1}: nothing can start with {character!r}. {fix}"
    return problem


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Any] = {}
        self._num_values = 0

    def build(self, event: Any, depth: int) -> Any:
        """The value that starts with `event`. An alias gives the anchor's own object, and no copy."""
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"*{event.anchor:.80} refers to no value before it. Put a glob that starts with * in quotes"
                raise _error_at(event, problem)
            return self._anchors[str(event.anchor)]
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
        elif depth > limits.MAX_DEPTH:
            raise ValueError(limits.TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.build(start, depth + 1) for start in self._entries()]
        else:
            value = self._build_mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _entries(self) -> Iterator[Any]:
        """The first event of each item or key, until the open collection ends."""
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            self._count(1)
            yield event

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for start in self._entries():
            key = self.build(start, depth)
            if not isinstance(key, str):
                raise _error_at(start, "a key must be a name. Put it in quotes")
            if key in mapping:
                raise _error_at(start, f"{key!r:.80} is set twice. Remove one")
            mapping[key] = self.build(next(self._events), depth)
            if key == _MERGE_KEY:
                merged = self._merge(mapping[key], start)
        mapping.pop(_MERGE_KEY, None)
        return merged | mapping

    def _merge(self, value: Any, event: Any) -> dict[str, Any]:
        """Of several mappings, the first that has a key wins."""
        sources = value if isinstance(value, list) else [value]
        merged: dict[str, Any] = {}
        for source in reversed(sources):
            if not isinstance(source, dict):
                raise _error_at(event, f"{_MERGE_KEY} merges only mappings. Give the alias of one")
            self._count(1 + len(source))
            merged |= source
        return merged

    def _count(self, num_values: int) -> None:
        self._num_values += num_values
        if self._num_values > limits.MAX_VALUES:
            raise ValueError(limits.TOO_MANY)


def _error_at(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")
