"""The manifest: what ran, where, and how each rank ended. Each rank has a file of its own, so none needs a lock."""

import contextlib
import json
import os
import socket
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import pydantic

from . import layout
from .errors import DamagedFileError, ProbeError
from .layout import RankFiles
from .schema import FORMAT_VERSION

MAX_FILE_BYTES = 4 << 20
MAX_WORLD_SIZE = 1 << 20

# `stopped` and `interrupted` ranks were ended by the launcher, for a finding or for Ctrl-C.
State = Literal["running", "returned", "raised", "died", "stopped", "interrupted"]


class Ending(pydantic.BaseModel):
    state: State = "running"
    time_ns: int = 0
    error: str | None = None
    source: str | None = None
    traceback: str | None = None
    # The call (a `seq`) that the error came out of: a collective, or else a module or an operator.
    call: int | None = None
    where: str | None = None


class RankManifest(pydantic.BaseModel):
    world_size: int = pydantic.Field(ge=1, le=MAX_WORLD_SIZE)
    host: str | None = None
    pid: int | None = None
    process_start: str | None = None
    device: str | None = None
    versions: dict[str, str] = {}
    config: dict[str, Any] = {}
    hang_timeout_s: float | None = None
    journal: str | None = None
    num_segments: int | None = None
    unwritten: str | None = None
    ending: Ending = Ending()

    def process_is_alive(self) -> bool | None:
        """None where this host can't tell."""
        if self.host != socket.gethostname() or self.pid is None or self.process_start is None:
            return None
        return process_start(self.pid) == self.process_start


def process_start(pid: int) -> str | None:
    """When a live process started, which tells it from a later one with its pid."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def check_output(output: str | os.PathLike[str], *, may_hold_run: bool) -> Path:
    """Make sure that a run can be written at `output`, and change nothing that is there."""
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise ProbeError(f"output must be the path of a folder, not {output!r}.")
    if "://" in os.fspath(output):
        raise ProbeError("output must be a folder on a file system, not a URI. Copy the run to the store afterwards.")
    root = Path(output).expanduser().absolute()
    try:
        # Ranks of one job may be creating the run now, and the manifest is what they create first.
        others = [path.name for path in root.iterdir() if not path.name.startswith(".")] if root.exists() else []
        if (root / layout.MANIFEST_NAME).exists() and not may_hold_run:
            raise ProbeError(f"{root} already holds a run. Choose another output folder, or remove this one.")
        if (root / layout.MANIFEST_NAME).exists():
            check_run(root)
        elif others:
            raise ProbeError(f"{root} is not empty (it holds {others[0]}). Choose a new or empty output folder.")
        with tempfile.TemporaryFile(dir=next(path for path in (root, *root.parents) if path.exists()), prefix="."):
            return root
    except OSError as error:
        raise ProbeError(f"can't write to {root}: {error.strerror}. Choose another output folder.") from None


def create_run(root: Path) -> bool:
    """Return False if there was a run already."""
    header = {"format": "probe", "format_version": FORMAT_VERSION, "created": datetime.now(UTC).isoformat()}
    return _create(root / layout.MANIFEST_NAME, json.dumps(header, indent=2))


def check_run(root: Path) -> None:
    path = root / layout.MANIFEST_NAME
    if not path.is_file():
        problem = f"has no {layout.MANIFEST_NAME}" if root.is_dir() else "is not a folder"
        raise ProbeError(f"{root} {problem}. Give the folder that was the `output` of a probe run.")
    header = _read_json(path)
    if header.get("format") != "probe" or not isinstance(header.get("format_version"), int):
        raise ProbeError(f"{path} was not written by probe. Give the folder that is the `output` of a probe run.")
    if header["format_version"] > FORMAT_VERSION:
        raise ProbeError(
            f"{root} has format version {header['format_version']}, and this probe reads up to {FORMAT_VERSION}. "
            "Upgrade rankprobe."
        )


def attempts(root: Path) -> list[int]:
    names = (path.name.removeprefix("attempt=") for path in (root / "manifest").glob("attempt=*"))
    return sorted(int(name) for name in names if name.isdecimal())


def join_attempt(root: Path, job: str, world: str, rank: int, manifest: RankManifest) -> RankFiles:
    """Enter the latest attempt if it is this job's and lacks this rank, or else open the next."""
    create_run(root)
    attempt = max(attempts(root), default=0)
    while True:
        job_file = layout.attempt_folder(root, attempt) / "job.json"
        _create(job_file, json.dumps({"job": job}))
        files = RankFiles(root, attempt, world, rank)
        with contextlib.suppress(DamagedFileError):
            if _read_json(job_file).get("job") == job and _create(files.manifest, manifest.model_dump_json(indent=2)):
                return files
        attempt += 1


def list_ranks(root: Path, attempt: int) -> list[RankFiles]:
    found = []
    for path in layout.attempt_folder(root, attempt).glob("world=*/rank=*.json"):
        number = path.stem.removeprefix("rank=")
        if number.isdecimal():
            found.append(RankFiles(root, attempt, path.parent.name.removeprefix("world="), int(number)))
    return sorted(found, key=lambda files: (files.world, files.rank))


def read_rank(files: RankFiles) -> RankManifest:
    try:
        return RankManifest.model_validate(_read_json(files.manifest))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise DamagedFileError(f"{files.manifest}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def write_rank(files: RankFiles, manifest: RankManifest) -> None:
    with layout.appearing(files.manifest) as path:
        path.write_text(manifest.model_dump_json(indent=2), encoding="utf-8")


def _create(path: Path, text: str) -> bool:
    if path.exists():
        return False
    try:
        with layout.appearing(path, exclusive=True) as hidden:
            hidden.write_text(text, encoding="utf-8")
    except FileExistsError:
        return False
    return True


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DamagedFileError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} can't be read: {error}") from None
    if not isinstance(content, dict):
        raise DamagedFileError(f"{path} does not hold a JSON object")
    return content
