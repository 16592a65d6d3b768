"""What is known of a rank apart from its steps."""

from typing import Any, NamedTuple, TypeVar

from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.collective_call import Group
from probe.storage.events import Event, Gap, NotRecorded
from probe.storage.manifest import RankManifest

E = TypeVar("E", bound=Event)

_FRAMEWORK_PACKAGES = ("torch.", "mindspore.", "mindtorch.", "msadapter.")


class Notice(NamedTuple):
    """An event about the recording itself, such as a gap."""

    step: int
    event: Event


class RankMetadata:
    """A rank's manifest, its lookup tables, and what is known to be missing from its rows."""

    def __init__(self, number: int, manifest: RankManifest) -> None:
        self.number = number
        self.manifest = manifest
        # By stack, the user's line and its function.
        self.sources: dict[int | None, str | None] = {}
        self.functions: dict[int | None, str | None] = {}
        self.groups: dict[str, Group] = {}
        self.placements: dict[int, Row] = {}
        self.modules: dict[str, Row] = {}
        self.notices: list[Notice] = []
        # What was found wrong with its files.
        self.damage: list[str] = []
        self._latest_events: dict[type[Event], Any] = {}

    @property
    def config(self) -> dict[str, Any]:
        """Its capture options."""
        return self.manifest.config

    @property
    def state(self) -> str:
        """Whether it is running, or how it has ended."""
        return self.manifest.ending.state

    @property
    def first_step(self) -> int:
        return self.config.get("first_step", 0)

    @property
    def is_monitored(self) -> bool:
        return bool(self.config.get("monitors"))

    @property
    def has_lost_collectives(self) -> bool:
        """Then nothing can be concluded from a call that it seems not to have made."""
        if self.damage:
            return True
        return any(isinstance(event, Gap | NotRecorded) and event.lost_collectives for _, event in self.notices)

    def latest(self, event_type: type[E]) -> E | None:
        """The last event of this type, up to the step that is being judged."""
        return self._latest_events.get(event_type)

    def source_of(self, call: Row | None) -> str | None:
        """The user's line that made a call."""
        return self.sources.get(call["stack"]) if call else None

    def source_of_module(self, name: str) -> str | None:
        """Where a module's forward is defined, unless it is one of the framework's own layers."""
        module = self.modules.get(name)
        if module is None or module["type"].startswith(_FRAMEWORK_PACKAGES):
            return None
        return module["source"]
