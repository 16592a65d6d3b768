"""The manifest: what ran, where, and how each rank ended. Each rank has a file of its own, so none needs a lock."""

import json
import os
import re
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from probe.storage import layout
from probe.storage.layout import RankFiles
from probe.storage.processes import Process
from probe.storage.remote import stores
from probe.storage.remote.stores import Folder, Store
from probe.storage.schema import FORMAT_VERSION
from probe.utils.errors import DamagedFileError, ProbeError
from probe.utils.ranges import Ranges

MAX_FILE_BYTES = 4 << 20
MAX_WORLD_SIZE = 1 << 20
# A running rank rewrites its manifest this often, and counts as silent after several misses.
HEARTBEAT_S = 15.0
SILENT_AFTER_S = 60.0
# A manifest is padded by this much, so that an ending fits into it on a full disk.
_ROOM_BYTES = 2048
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SECRET_IN_URI = re.compile(
    r"(?<=://)[^\s/@]*:[^\s@]*@|(?<=[?&])[\w-]*(?:key|token|sig|secret|credential)[^\s&]*", re.I
)

# `stopped` and `interrupted` ranks were ended by the launcher, for a finding or for Ctrl-C, or along with it.
State = Literal["running", "returned", "raised", "died", "stopped", "interrupted"]
_Time = Annotated[int, pydantic.Field(ge=0, lt=1 << 63)]


def redact(text: str | None) -> str | None:
    """An exception's text may quote a URI with credentials, or a secret from the environment."""
    for name, value in list(os.environ.items()) if text else ():
        if len(value) >= 8 and _SECRET_NAME.search(name) and not value.startswith("/"):
            text = text and text.replace(value, f"<{name}>")
    return text and _SECRET_IN_URI.sub("", text)


class Ending(pydantic.BaseModel):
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


class RankManifest(pydantic.BaseModel):
    world_size: int = pydantic.Field(ge=1, le=MAX_WORLD_SIZE)
    process: Process | None = None
    launcher: Process | None = None
    alive_ns: _Time = 0
    device: str | None = None
    versions: dict[str, str] = {}
    config: dict[str, Any] = {}
    hang_timeout_s: float | None = pydantic.Field(default=None, gt=0)
    # The folder on the rank's host that its files wait in, unless it writes into the run itself.
    spool: str | None = None
    num_segments: int | None = None
    unwritten: str | None = None
    ending: Ending = Ending()
    # The tool whose files these rows were made from.
    imported_from: str | None = None
    # Whether those files may be of some of the job's ranks only, so that `world_size` is only the least it can be.
    may_have_peers: bool = False

    @pydantic.field_validator("config")
    @classmethod
    def _check_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Only what the analysis relies on."""
        Ranges.parse(config.get("steps")), Ranges.parse(config.get("ranks"))
        if not isinstance(config.get("first_step", 0), int) or not isinstance(config.get("keep_steps"), int | None):
            raise ValueError("first_step and keep_steps must be whole numbers")
        return config

    @property
    def host(self) -> str:
        return self.process.host if self.process else "unknown"

    @property
    def last_sign_ns(self) -> int:
        return max(self.alive_ns, self.ending.time_ns)

    def process_is_alive(self) -> bool | None:
        return self.process.is_alive() if self.process else None

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=2).encode()


def check_output(output: str | os.PathLike[str], *, may_hold_run: bool) -> Store:
    """Make sure that a run can be written at `output`, and change nothing that is there."""
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise ProbeError(f"output must be the path of a folder, or a URI, not {output!r}.")
    store = stores.at(output)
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
    fix = "Choose another output folder" if isinstance(store, Folder) else "Check its bucket, endpoint and credentials"
    return ProbeError(f"can't write to {store}: {str(error.strerror or error).rstrip('.')}. {fix}.")


def _check_writable(root: Path) -> None:
    with tempfile.TemporaryFile(dir=next(path for path in (root, *root.parents) if path.exists()), prefix="."):
        pass


def create_run(store: Store, identity: str | None = None) -> bool:
    """Return False if there was a run already."""
    header = {"format": "probe", "format_version": FORMAT_VERSION, "created": datetime.now(UTC).isoformat()}
    return store.create(layout.MANIFEST, json.dumps(header | {"id": identity or uuid.uuid4().hex}, indent=2).encode())


def check_run(store: Store) -> None:
    if not store.exists(layout.MANIFEST):
        is_missing = isinstance(store, Folder) and not store.path.is_dir()
        problem = "is not a folder" if is_missing else f"has no {layout.MANIFEST}"
        raise (ProbeError if is_missing else DamagedFileError)(
            f"{store} {problem}. Give the folder that was the `output` of a probe run, or an msprobe dump."
        )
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
    key = files.keys.manifest
    try:
        return RankManifest.model_validate(read_json(store, key))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise DamagedFileError(f"{store.name(key)}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def write_rank(files: RankFiles, manifest: RankManifest) -> None:
    content = manifest.encode()
    try:
        Folder(files.root).write(files.keys.manifest, content + b" " * _ROOM_BYTES * (not manifest.ending.time_ns))
    except OSError:
        if not files.manifest.exists():
            raise
        short = manifest.ending.model_copy(update={"traceback": None})
        content, room = manifest.model_copy(update={"ending": short}).encode(), files.manifest.stat().st_size
        if len(content) > room:
            raise
        with files.manifest.open("r+b") as file:
            file.write(content.ljust(room))


def read_json(store: Store, key: Path) -> dict[str, Any]:
    try:
        content = json.loads(store.read(key, MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedFileError(f"{store.name(key)} can't be read: {error}") from None
    if not isinstance(content, dict):
        raise DamagedFileError(f"{store.name(key)} does not hold a JSON object")
    return content
