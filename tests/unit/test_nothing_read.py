"""A run of which nothing can be read has no verdict, and never passes for a clean one."""

import json
import shutil

import pytest
from commands import command
from journals import write_run

import probe


def overwrite(root, *patterns):
    for pattern in patterns:
        for path in root.glob(pattern):
            path.write_bytes(b"garbage" * 20)


def remove(root, *patterns):
    for pattern in patterns:
        for path in root.glob(pattern):
            path.unlink()


DAMAGE = {
    "no manifests": lambda root: remove(root, "manifest/**/rank=*.json"),
    "no attempt": lambda root: shutil.rmtree(root / "manifest"),
    "no rows": lambda root: remove(root, "**/*.parquet", "**/*.journal"),
    "damaged rows": lambda root: overwrite(root, "**/*.parquet", "**/*.journal"),
    "all damaged": lambda root: overwrite(root, "**/*.parquet", "**/*.journal", "manifest/**/*.json"),
    "no rows and damaged manifests": lambda root: (
        remove(root, "**/*.parquet", "**/*.journal"),
        overwrite(root, "manifest/**/*.json"),
    ),
}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    root = tmp_path_factory.mktemp("healthy")
    write_run(root, num_ranks=2)
    return root


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_no_reader_calls_it_clean(tmp_path, healthy, damage, compact):
    write_run(tmp_path, num_ranks=2, compact=compact)
    DAMAGE[damage](tmp_path)
    assert not probe.open(tmp_path).ok
    checked = command("check", tmp_path)
    assert checked.returncode == 2 and checked.stdout.startswith("no verdict")
    as_json = command("check", tmp_path, "--json")
    assert as_json.returncode == 2 and json.loads(as_json.stdout)["ok"] is False
    assert command("compare", tmp_path, healthy).returncode == 2
    assert command("compare", healthy, tmp_path).returncode == 2


def test_the_report_and_following_agree(tmp_path):
    write_run(tmp_path, num_ranks=2)
    DAMAGE["all damaged"](tmp_path)
    assert command("check", "--follow", tmp_path).returncode == 2
    assert command("report", tmp_path).returncode == 2
    assert "no verdict" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("pattern", ["*/*/*/rank=1/*.parquet", "manifest/**/rank=*.json"])
def test_a_run_that_is_read_in_part_keeps_its_verdict(tmp_path, pattern):
    write_run(tmp_path, num_ranks=2)
    overwrite(tmp_path, pattern)
    checked = command("check", tmp_path)
    assert checked.returncode == 0 and "warning" in checked.stdout


def test_a_job_that_recorded_nothing_and_lost_nothing_is_no_error(tmp_path):
    write_run(tmp_path, losses=())
    assert command("check", tmp_path).returncode == 0
