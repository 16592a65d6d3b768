"""The manifest: what ran, where, and how each rank ended. Each rank has a file of its own, so none needs a lock."""

import json
import os
import re
import tempfile
import uuid
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from probe.storage import layout
from probe.storage.layout import RankFiles
from probe.storage.processes import Process
from probe.storage.remote import stores
from probe.storage.remote.stores import Folder, Store
from probe.storage.schema import FORMAT_VERSION
from probe.utils import paths
from probe.utils.errors import DamagedFileError, ProbeError
from probe.utils.ranges import Ranges

MAX_FILE_BYTES = 4 << 20
MAX_WORLD_SIZE = 1 << 20
# A running rank rewrites its manifest this often, and counts as silent after several misses.
HEARTBEAT_S = 15.0
SILENT_AFTER_S = 60.0
# A manifest is padded by this much, so that an ending fits into it on a full disk.
_PADDING_BYTES = 2048
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SECRET_IN_URI = re.compile(
    r"(?<=://)[^\s/@]*:[^\s@]*@|(?<=[?&])[\w-]*(?:key|token|sig|secret|credential)[^\s&]*", re.I
)

# `stopped` and `interrupted` ranks were ended by the launcher, for a finding or for Ctrl-C, or along with it.
State = Literal["running", "returned", "raised", "died", "stopped", "interrupted"]
_Time = Annotated[int, pydantic.Field(ge=0, lt=1 << 63)]


def redact(text: str | None) -> str | None:
    """Remove credentials in URIs, and secrets from the environment, which an exception's text may quote."""
    if not text:
        return text
    for name, value in list(os.environ.items()):
        if len(value) >= 8 and _SECRET_NAME.search(name) and not value.startswith("/"):
            text = text.replace(value, f"<{name}>")
    return _SECRET_IN_URI.sub("", text)


class Ending(pydantic.BaseModel):
    """How a rank ended, or that it is still running."""

    state: State = "running"
    time_ns: _Time = 0
    error: str | None = None
    source: str | None = None
    traceback: str | None = None
    # The call (a `seq`) that the error came out of: a collective, or else a module or an operator.
    call: int | None = None
    where: str | None = None
    # Of a death that was not the process's own doing.
    cause: Literal["host lost", "terminated"] | None = None
    # As in "SIGSEGV". SIGKILL stands for any death that no handler saw.
    signal: str | None = None


class RankManifest(pydantic.BaseModel):
    """What is stored about one rank beside its rows: its process, its options and its ending."""

    world_size: int = pydantic.Field(ge=1, le=MAX_WORLD_SIZE)
    process: Process | None = None
    launcher: Process | None = None
    # The time of its last heartbeat.
    alive_ns: _Time = 0
    device: str | None = None
    versions: dict[str, str] = {}
    config: dict[str, Any] = {}
    hang_timeout_s: float | None = pydantic.Field(default=None, gt=0)
    # The folder on the rank's host that its files wait in, unless it writes into the run itself.
    spool: str | None = None
    num_segments: int | None = None
    # The rank has closed its journal itself, so that its last segment has an end like the others.
    is_journal_ended: bool = False
    # Why some of its rows may be missing.
    unwritten: str | None = None
    ending: Ending = Ending()
    # The tool whose files these rows were made from.
    imported_from: str | None = None
    # Whether those files may be of some of the job's ranks only, so that `world_size` is only the least it can be.
    may_have_peers: bool = False

    @pydantic.field_validator("config")
    @classmethod
    def _check_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Checks only what the analysis relies on."""
        Ranges.parse(config.get("steps"))
        Ranges.parse(config.get("ranks"))
        if not isinstance(config.get("first_step", 0), int) or not isinstance(config.get("keep_steps"), int | None):
            raise ValueError("first_step and keep_steps must be whole numbers")
        return config

    @property
    def host(self) -> str:
        if self.process is None:
            return "unknown"
        return self.process.host

    @property
    def last_sign_ns(self) -> int:
        """The last time at which the rank is known to have been alive."""
        return max(self.alive_ns, self.ending.time_ns)

    def process_is_alive(self) -> bool | None:
        """None where this host can't tell."""
        if self.process is None:
            return None
        return self.process.is_alive()

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=2).encode()


def check_output(output: str | os.PathLike[str], *, may_hold_run: bool) -> Store:
    """Make sure that a run can be written at `output`, and change nothing that is there."""
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise ProbeError(f"output must be the path of a folder, or a URI, not {output!r:.80}.")
    store = stores.at(output)
    if isinstance(store, Folder):
        paths.check_utf8(store.path)
    try:
        # Ranks of one job may be creating the run now, and the manifest is what they create first.
        others = [name for name in store.names(Path()) if not name.startswith(".")]
        if others and store.exists(layout.MANIFEST):
            if not may_hold_run:
                raise ProbeError(f"{store} already holds a run. Choose another output folder, or remove this one.")
            check_run(store)
        elif others:
            raise ProbeError(f"{store} is not empty (it holds {others[0]}). Choose a new or empty output folder.")
        if isinstance(store, Folder):
            _check_writable(store.path)
    except OSError as error:
        raise unwritable(store, error) from None
    return store


def unwritable(store: Store, error: OSError) -> ProbeError:
    """The error to show the user when a write to `store` has failed."""
    fix = "Choose another output folder" if isinstance(store, Folder) else "Check its bucket, endpoint and credentials"
    reason = str(error.strerror or error).rstrip(".")
    return ProbeError(f"can't write to {store}: {reason}. {fix}.")


def _check_writable(root: Path) -> None:
    nearest_existing = next(path for path in (root, *root.parents) if path.exists())
    with tempfile.TemporaryFile(dir=nearest_existing, prefix="."):
        pass


def create_run(store: Store, identity: str | None = None) -> bool:
    """Write the run's header, `manifest.json`. Returns False if there was a run already."""
    header = {
        "format": "probe",
        "format_version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(),
        "id": identity or uuid.uuid4().hex,
    }
    return store.create(layout.MANIFEST, json.dumps(header, indent=2).encode())


def upgrade_run(store: Store) -> None:
    """Raise an older run's format version before adding to it, so that older releases refuse it and don't misread it.

    Each version reads the files of the earlier ones, so only the header changes. Ranks that do this at the same time
    write the same bytes, atomically.
    """
    try:
        header = json.loads(store.read(layout.MANIFEST, MAX_FILE_BYTES))
    except ValueError:
        # Without hard links, a header is empty for a moment while another rank of this job creates it.
        return
    if header["format_version"] < FORMAT_VERSION:
        header["format_version"] = FORMAT_VERSION
        store.write(layout.MANIFEST, json.dumps(header, indent=2).encode())


def check_run(store: Store) -> None:
    """Raise a ProbeError unless `store` holds a run whose format this version can read."""
    if isinstance(store, Folder):
        paths.check_utf8(store.path)
    if not store.exists(layout.MANIFEST):
        fix = "Give the folder that was the `output` of a probe run, or an msprobe dump."
        if isinstance(store, Folder) and not store.path.is_dir():
            raise ProbeError(f"{store} is not a folder. {fix}")
        raise DamagedFileError(f"{store} has no {layout.MANIFEST}. {fix}")
    header = read_json(store, layout.MANIFEST)
    if header.get("format") != "probe" or not isinstance(header.get("format_version"), int):
        raise DamagedFileError(
            f"{store.name(layout.MANIFEST)} was not written by probe. Give the `output` of a probe run."
        )
    if header["format_version"] > FORMAT_VERSION:
        raise ProbeError(
            f"{store} has format version {header['format_version']}, and this probe reads up to {FORMAT_VERSION}. "
            "Upgrade rankprobe."
        )


def read_rank(store: Store, files: RankFiles) -> RankManifest:
    """Read a rank's manifest. Raises DamagedFileError."""
    key = files.keys.manifest
    try:
        return RankManifest.model_validate(read_json(store, key))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise DamagedFileError(f"{store.name(key)}: {field}: {problem['msg']}") from None


def write_rank(files: RankFiles, manifest: RankManifest) -> None:
    """Replace a rank's manifest atomically, or in place if the disk is full."""
    content = manifest.encode()
    if not manifest.ending.time_ns:
        content += b" " * _PADDING_BYTES
    try:
        Folder(files.root).write(files.keys.manifest, content)
    except OSError:
        if not _overwrite_in_place(files.manifest, manifest):
            raise


def _overwrite_in_place(path: Path, manifest: RankManifest) -> bool:
    """This takes no new space on the disk, and leaves out the traceback. Returns False if the rest does not fit."""
    if not path.exists():
        return False
    short_ending = manifest.ending.model_copy(update={"traceback": None})
    content = manifest.model_copy(update={"ending": short_ending}).encode()
    room = path.stat().st_size
    if len(content) > room:
        return False
    with path.open("r+b") as file:
        file.write(content.ljust(room))
    return True


def read_json(store: Store, key: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object. Raises DamagedFileError."""
    try:
        content = json.loads(store.read(key, MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedFileError(f"{store.name(key)} can't be read: {error}") from None
    if not isinstance(content, dict):
        raise DamagedFileError(f"{store.name(key)} does not hold a JSON object")
    return content
