"""Restarts, worlds, and ranks on hosts that the reader can't ask."""

import time

import pytest
from jobs import verdict

import probe
from probe.storage import attempts, manifest, processes
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.remote.stores import Folder


def far(host="far", *, age_s=0, ending=None, world_size=2):
    then_ns = time.time_ns() - int(age_s * 1e9)
    ending = Ending(state=ending, time_ns=then_ns, error="RuntimeError") if ending else Ending()
    process = processes.Process(host=host, pid=1)
    return RankManifest(world_size=world_size, process=process, alive_ns=then_ns, ending=ending)


def join(folder, rank, own=None, *, group="g", job=None, world="default", may_be_renamed=False):
    return attempts.join(Folder(folder), attempts.Origin(group, job, world, may_be_renamed), rank, own or far())


@pytest.mark.parametrize("ending", ["raised", None])
def test_a_restart_does_not_fill_the_places_that_its_predecessor_left_empty(tmp_path, ending):
    join(tmp_path, 0, far(age_s=86_400, ending=ending))
    assert [join(tmp_path, rank) for rank in (1, 0)] == [(1, "default")] * 2


def test_a_late_rank_joins_a_job_that_has_just_failed(tmp_path):
    join(tmp_path, 0, far(ending="raised"))
    assert join(tmp_path, 1) == (0, "default")


def test_worlds_that_restart_together_share_the_next_attempt(tmp_path):
    starts = [(world, f"{world}{start}") for start in range(2) for world in ("actor", "critic")]
    joined = [join(tmp_path, rank, group=group, world=world) for world, group in starts for rank in range(2)]
    assert joined == [(attempt, world) for attempt in range(2) for world in ("actor", "critic") for _ in range(2)]


def test_a_world_does_not_join_another_job_that_is_over(tmp_path):
    join(tmp_path, 0, far(ending="returned"), world="actor", job="a")
    assert join(tmp_path, 0, group="h", world="reward", job="a") == (0, "reward")
    manifest.write_rank(RankFiles(tmp_path, 0, "reward", 0), far(ending="returned"))
    assert join(tmp_path, 0, group="i", world="critic", job="b") == (1, "critic")


@pytest.mark.parametrize("method", ["open", "create"])
def test_a_store_that_keeps_nothing_ends_the_search_for_an_attempt(tmp_path, monkeypatch, method):
    def unreadable(self, key):
        raise OSError("no such file")

    manifest.create_run(Folder(tmp_path))
    monkeypatch.setattr(manifest, "upgrade_run", lambda store: None)
    monkeypatch.setattr(Folder, method, {"open": unreadable, "create": lambda *args: False}[method])
    with pytest.raises(OSError, match=r"is lost|can't be created"):
        join(tmp_path, 0)
    assert len(attempts.attempts(Folder(tmp_path))) <= 1


def stored(folder, *ranks):
    for number in range(len(ranks)):
        join(folder, number)
    for number, rank in enumerate(ranks):
        manifest.write_rank(RankFiles(folder, 0, "default", number), rank)
    return probe.open(folder)


def test_a_host_that_fell_silent_before_its_peers_failed_is_named(tmp_path):
    run = stored(tmp_path, far("a", age_s=100), far("b", age_s=700))
    assert verdict(run) == ("crash", 0, [1]) and "host b fell silent" in str(run)


def test_silence_alone_is_a_warning(tmp_path):
    run = stored(tmp_path, far("a"), far("b", age_s=700))
    assert run.ok and "missing records on rank 1: host b has given no sign" in str(run)


def test_silence_of_all_ranks_before_any_record_gives_no_verdict(tmp_path):
    run = stored(tmp_path, far("a", age_s=700), far("b", age_s=700))
    assert not run.ok and str(run).startswith("no verdict")


@pytest.mark.parametrize("world", ["", "../up", "a/b", "7", 3, "x" * 81])
def test_a_world_needs_a_plain_name(tmp_path, world):
    with pytest.raises(probe.ProbeError, match="Give a name such as"), probe.attach(tmp_path / "run", world=world):
        pass
    assert list(tmp_path.iterdir()) == []
