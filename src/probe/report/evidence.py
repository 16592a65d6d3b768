"""Sorts a finding's evidence into the parts that have a table or a chart, and the rest, which is shown as text.

A user's check may put any JSON under any key. So a key counts as known only if its value has the expected shape.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from probe.checks.collectives.waiting import RankError
from probe.checks.nonfinite.replays import ReplayEvidence

MAX_TEXT_LENGTH = 2000


class TensorSummary(BaseModel):
    """One record on the path of an overflow."""

    rank: int
    step: int
    phase: str | None
    name: str | None
    module: str | None
    role: str
    slot: str | None
    dtype: str | None
    shape: list[int | None] | None
    min: float | None
    max: float | None
    num_nan: int | None
    num_inf: int | None


class Stage(BaseModel):
    """A part of a step that an overflow went through."""

    name: str
    step: int
    ranks: list[int]
    first: TensorSummary | None
    last: TensorSummary | None
    call: str | None


class ReplicaSet(BaseModel):
    """Parameters that should be equal on several ranks. `versions` groups those ranks by the bits that they hold."""

    parameters: list[str]
    step: int
    versions: list[list[int]]
    cause: str | None


class Distance(BaseModel):
    """How far the replicas are apart at one step, over their norm."""

    step: int
    relative_distance: FiniteFloat | None


class Wait(BaseModel):
    """Ranks that wait in the same call for the same other ranks."""

    ranks: list[int]
    call: str = Field(alias="in")
    awaited: list[int] = Field(alias="for")
    source: str | None


class Stack(BaseModel):
    """The frames that these ranks have in common, innermost last."""

    ranks: list[int]
    frames: list[str]


class Call(BaseModel):
    """What one side of a collective mismatch has called."""

    ranks: list[int]
    call: str
    source: str | None


class Consequence(BaseModel):
    """A later finding that was folded into its cause."""

    headline: str
    evidence: dict[str, Any]


class Known(BaseModel):
    """The keys of `Finding.evidence` that the page can draw. One that is absent, or has another shape, is empty."""

    inputs: list[TensorSummary] = []
    path: list[TensorSummary] = []
    stages: list[Stage] = []
    replay: ReplayEvidence | None = None
    replicas: list[ReplicaSet] = []
    distances: list[Distance] = []
    waits: list[Wait] = []
    stacks: list[Stack] = []
    stack: list[str] = []
    errors: list[RankError] = []
    calls: list[Call] = []
    traceback: str = ""
    consequences: list[Consequence] = []
    # The parameters or other names that a warning is about.
    parameters: list[str] = []
    names: list[str] = []
    # These go with `path`.
    path_length: int = 0
    birth: TensorSummary | None = None
    damage_step: int | None = None
    damaged_ranks: list[int] = []


@dataclass
class Evidence:
    """A finding's evidence, sorted."""

    known: Known
    # By key, the other values as text.
    other: dict[str, str]


def parse(evidence: Mapping[str, Any]) -> Evidence:
    """Never fails, whatever the values are."""
    given = {key: value for key, value in evidence.items() if key in Known.model_fields}
    if not given.get("path"):
        given = _without(given, {"path_length", "birth", "damage_step", "damaged_ranks"})
    try:
        known = Known.model_validate(given)
    except ValidationError as error:
        misshapen = {str(problem["loc"][0]) for problem in error.errors()}
        known = parse(_without(given, misshapen)).known
    other = _without(evidence, known.model_fields_set)
    return Evidence(known, {str(key): _as_text(value) for key, value in other.items()})


def _without(values: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _as_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > MAX_TEXT_LENGTH:
        return f"{text[:MAX_TEXT_LENGTH]}…"
    return text
