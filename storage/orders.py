"""What the watcher of a job under `attach` tells its ranks, through one small file for each world."""

from pathlib import Path

import pydantic

from probe.storage import manifest
from probe.storage.remote.stores import Store
from probe.utils.errors import DamagedFileError

# The watcher writes the file at least this often, and counts as gone after several misses.
HEARTBEAT_S = 10.0
SILENT_AFTER_S = 60.0


class Cause(pydantic.BaseModel):
    """An error, as far as the verdict of a later attempt tells of it."""

    kind: str
    step: int | None
    ranks: list[int]
    headline: str


class Orders(pydantic.BaseModel):
    """Each version replaces the one before."""

    time_ns: int = 0
    # Every rank's steps before this one have been judged, and these are the steps that findings name.
    judged_step: int = 0
    steps_of_findings: tuple[int, ...] = ()
    errors: list[Cause] = []
    # Why the ranks must stop, if they must.
    stop: str | None = None
    runs_checks: bool = False
    # Every rank has ended, all rows have been judged, and the results of the user's checks are stored.
    is_final: bool = False


def read(store: Store, attempt: int, world: str) -> Orders | None:
    """None if there are none, or they can't be read now."""
    try:
        return Orders.model_validate(manifest.read_json(store, _key(attempt, world)))
    except (DamagedFileError, pydantic.ValidationError):
        return None


def write(store: Store, attempt: int, world: str, orders: Orders) -> None:
    store.write(_key(attempt, world), orders.model_dump_json().encode())


def _key(attempt: int, world: str) -> Path:
    return Path("orders", f"attempt={attempt}", f"world={world}.json")
