"""Runs and configuration files from anyone: no crash, no way out of the run, and no secret put in."""

import io
import json
import os
import random
import shutil
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from forked import run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import column, loop, seeded
from torch.nn.parallel import DistributedDataParallel as DDP

import probe
from probe.storage.journal import frames
from probe.storage.parquet import compactor, parts
from probe.worker_hooks.config import Capture

pytestmark = pytest.mark.slow

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["op", "1-", "../x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["names", "ranks", "x"]), inner),
    max_leaves=5,
)
ODD = [None, -1, 0, 1 << 62, 1 << 70, 1.5, "", "../../x", [], [[1]], {}, "{", True]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The same job of two ranks, as Parquet and as journals."""

    def train(is_sealed):
        if not is_sealed:
            compactor.Compactor.add = lambda *args: None
        loop(DDP(seeded()))

    roots = {kind: tmp_path_factory.mktemp(kind) / "run" for kind in ("parquet", "journal")}
    for kind, root in roots.items():
        run_ranks(lambda kind=kind: train(kind == "parquet"), 2, root)
    return roots


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals[kind], tmp_path / "run")


def read_everything(root):
    run = probe.open(root)
    assert 0 in column(run, "SELECT DISTINCT rank FROM records")
    return run


def spoil(content, chance):
    at = chance.randrange(len(content))
    middle = chance.choice([b"", bytes([content[at] ^ 1 << chance.randrange(8)]), chance.randbytes(40), b"\xff" * 8])
    return content[:at] + middle + (content[at + len(middle) :] if middle else b"")


@pytest.mark.parametrize(("kind", "pattern"), [("journal", "*.journal"), ("parquet", "*.parquet")])
def test_spoilt_bytes_are_named_or_change_nothing(copy_of, kind, pattern):
    root, chance = copy_of(kind), random.Random(0)
    query = "SELECT rank, seq, name, hash, max FROM records ORDER BY ALL"
    expected, paths = probe.open(root).sql(query), sorted(root.glob(f"*/*/*/rank=1/{pattern}"))
    for _ in range(60):
        content = (path := chance.choice(paths)).read_bytes()
        path.write_bytes(spoil(content, chance))
        run = read_everything(root)
        assert run.ok and ("missing records on rank 1" in str(run) or run.sql(query) == expected)
        path.write_bytes(content)


def replace_a_value(value, chance):
    if isinstance(value, list | dict) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = replace_a_value(value[key], chance)
        return value
    return chance.choice(ODD)


def test_journals_with_good_checksums_and_any_content(copy_of):
    root, chance = copy_of("journal"), random.Random(1)
    (path,) = root.glob("journal/*/*/rank=1/*")
    content = path.read_bytes()
    for number in range(120):
        found = list(frames.read(io.BytesIO(content)))
        entries, calls, records = found[index := chance.randrange(len(found))]
        if records and chance.random() < 0.3:
            records = spoil(records, chance).ljust(len(records))[: len(records)]
        else:
            entries = replace_a_value(entries, chance)
        found[index] = (entries, calls, records)
        path.write_bytes(b"".join(frames.encode(*frame) for frame in found))
        run = read_everything(root)
        assert str(run) and (number % 3 or run.report().exists())


def test_manifests_with_any_content(copy_of):
    root, chance = copy_of("parquet"), random.Random(2)
    (path,) = root.glob("manifest/*/*/rank=1.json")
    content = path.read_bytes()
    for number in range(60):
        path.write_text(json.dumps(replace_a_value(json.loads(content), chance)))
        run = read_everything(root)
        assert str(run) and (number % 3 or run.report().exists())


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from([*Capture.model_fields, "levl"]), JSON, max_size=3), st.randoms(), st.booleans())
def test_any_configuration_is_read_or_refused(tmp_path_factory, options, chance, is_spoilt):
    texts = {
        "json": json.dumps(options),
        "yaml": "\n".join(f"{key}: {json.dumps(value)}" for key, value in options.items()),
        "toml": "\n".join(f"{key} = {json.dumps(value)}" for key, value in options.items()),
    }
    for suffix, text in texts.items():
        path = tmp_path_factory.getbasetemp() / f"fuzzed.{suffix}"
        path.write_bytes(spoil(text.encode(), chance) if is_spoilt and text else text.encode())
        try:
            capture = Capture.from_options({"config": path})
        except probe.ProbeError as error:
            assert str(path) in str(error)
        else:
            assert Capture.from_options(capture.model_dump(mode="json")).model_dump() == capture.model_dump()


@pytest.mark.parametrize("linked", ["records", "records/attempt=0/world=default/rank=1/000000.parquet"])
def test_a_link_does_not_lead_out_of_the_run(copy_of, tmp_path, linked):
    root = copy_of("parquet")
    (root / linked).symlink_to((root / linked).rename(tmp_path / "outside"))
    run = probe.open(root)
    assert "leads out of the run" in str(run) and 1 not in column(run, "SELECT DISTINCT rank FROM records")


def test_a_manifest_does_not_lead_out_of_the_run(copy_of, originals):
    root = copy_of("journal")
    shutil.rmtree(root / "journal/attempt=0/world=default/rank=1")
    (path,) = root.glob("manifest/*/*/rank=1.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ending": {}, "spool": str(originals["journal"])}))
    assert column(probe.open(root), "SELECT DISTINCT rank FROM records") == [0]


def test_a_pipe_in_place_of_a_file_does_not_block(copy_of):
    root = copy_of("parquet")
    (path,) = root.glob("records/*/*/rank=1/*")
    path.unlink()
    os.mkfifo(path)
    assert "not a plain file" in str(read_everything(root))


def test_what_is_past_a_limit_is_refused_unread(copy_of):
    root = copy_of("parquet")
    (path,) = root.glob("completions/*/*/rank=1/*")
    schema = pq.read_schema(path)
    bomb = pa.table([pa.nulls(parts.MAX_GROUP_ROWS + 1, field.type) for field in schema], schema)
    pq.write_table(bomb, path, row_group_size=bomb.num_rows)
    assert "past the limit of 4,000,000 rows" in str(read_everything(root))
    next(root.glob("manifest/*/*/rank=1.json")).write_text("[" * 100_000)
    assert "rank=1.json can't be read" in str(read_everything(root))
    next(root.glob("manifest/*/*/rank=1.json")).write_bytes(bytes(5 << 20))
    assert "limit of 4 MiB" in str(read_everything(root))


def test_no_secret_gets_into_a_run(record, monkeypatch):
    for name in ("HF_TOKEN", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, f"hunter2-{zlib.crc32(name.encode())}")

    def train():
        raise OSError(f"{os.environ['HF_TOKEN']} at https://me:{'hunter'}2@store/a?X-Amz-Signature={'hunter'}2&part=1")

    run = record(train, raises=OSError)
    assert "<HF_TOKEN> at https://store/a?&part=1" in str(run)
    assert not any(b"hunter2" in path.read_bytes() for path in run.path.rglob("*") if path.is_file())
