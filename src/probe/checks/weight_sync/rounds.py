"""The uses of a copy that its lag is judged by."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Round(NamedTuple):
    """A copy is used, and it or its trainer has changed since the last time."""

    time_ns: int
    # The copy's process's own step.
    own_step: int | None
    # None if it holds no version that was logged.
    version: int | None
    trainer_version: int
    trainer_step: int
    is_flawed: bool

    @property
    def lag(self) -> int:
        return 0 if self.version is None else max(0, self.trainer_version - self.version)


@dataclass
class Lapse:
    """Rounds in a row in which the copy was behind."""

    cause: Literal["skipped", "restored", "stalled", "behind peers", "loads without effect"]
    first: Round
    last: Round
    num_rounds: int = 1
    is_over: bool = False
    # The version that it had before it went back.
    former_version: int | None = None

    def extend(self, round_: Round) -> None:
        self.last = round_
        self.num_rounds += 1
