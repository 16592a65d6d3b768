"""A large world's verdict is the same whether its healthy steps are reduced or every rank's rows are judged."""

import functools
import pickle
import random

import pytest
from run_builder import RunBuilder, Tensor
from simulated_training import INF, MASK, NAN, OTHER_BITS, UNCHANGED, Training

import probe
from probe.analysis import offline, saved_state
from probe.analysis.aggregation import bodies, file_reader
from probe.analysis.aggregation.host_buffer import HostBuffer
from probe.analysis.aggregation.scheduler import Scheduler
from probe.analysis.aggregation.splitter import Splitter
from probe.analysis.ingest import rank_updates, step_summary
from probe.analysis.state import cohorts
from probe.checks import registry
from probe.report.overview import world as overview
from probe.storage import events
from probe.storage.manifest import Ending
from probe.utils.workers import LocalCores, ThisProcess

NUM_RANKS = 16
# Neither is a representative.
ODD, OTHER = 11, 13
PER_HOST = 4


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(cohorts, "MIN_RANKS", NUM_RANKS)
    monkeypatch.setattr(step_summary, "MAX_NONFINITE_IN_SUMMARY", 4)


def from_all_rows(stored):
    return offline.judge(stored.ranks, registry.new_diagnosis(min_ranks_for_cohorts=NUM_RANKS + 1)).findings


def from_files(stored, pool=None):
    """The findings, and how many steps were reduced."""
    feeder = registry.feeder_of(stored, "default", resumes=False, pool=pool or ThisProcess())
    return offline.judge_rest(stored.ranks, feeder).findings, feeder.scheduler.num_reduced


class Hosts:
    def __init__(self):
        self.buffers = [HostBuffer() for _ in range(NUM_RANKS // PER_HOST)]
        self.opened = set()

    def fetch(self, keys):
        for key in keys:
            (body,) = self.buffers[key[0] // PER_HOST].bodies([key])
            yield key[0], bodies.load(body, functools.partial(self._records, key))

    def _records(self, key, position):
        self.opened.add(key[0])
        return pickle.loads(self.buffers[key[0] // PER_HOST].records(key))[position]


def pieces_of(rank):
    splitter = Splitter(rank.keys.rank)
    yield splitter.start(rank.manifest.model_copy(update={"ending": Ending()}))
    for segment in rank.segments:
        yield list(splitter.add(rank_updates.pack(segment.batch)))
    yield splitter.end(rank.manifest)


def live(stored, seed, hosts=None):
    """Ranks send in a random order, and now and then a report comes twice."""
    chance = random.Random(seed)
    hosts = hosts or Hosts()
    scheduler = Scheduler(registry.new_diagnosis(), range(NUM_RANKS))
    streams = {rank.keys.rank: pieces_of(rank) for rank in stored.ranks}
    while streams:
        rank = chance.choice(list(streams))
        pieces = next(streams[rank], None)
        if pieces is None:
            del streams[rank]
            continue
        buffer = hosts.buffers[rank // PER_HOST]
        for piece in pieces:
            buffer.add(piece)
        report = buffer.report()
        for _ in range(chance.choice([1, 1, 2])):
            scheduler.add(report)
            scheduler.advance(hosts)
    return scheduler.diagnosis.verdict().findings, scheduler.num_reduced


def assert_same_verdict(job, expected, min_reduced=3):
    """`expected` has the kind and the ranks of each finding."""
    stored = probe.open(job.write(rows_per_segment=150))._stored
    findings = from_all_rows(stored)
    assert [(finding.kind, finding.ranks) for finding in findings] == expected
    for found, num_reduced in (from_files(stored), live(stored, seed=len(expected))):
        assert [finding.message for finding in found] == [finding.message for finding in findings]
        assert num_reduced >= min_reduced


def training(num_steps=6, **options):
    job = Training(NUM_RANKS, **options)
    job.train(num_steps)
    return job


ALL = list(range(NUM_RANKS))
FAULTS = {
    "none": ({}, []),
    "a NaN": ({ODD: {"fc1.output": NAN}}, [("overflow", [ODD])]),
    "a NaN on a representative": ({0: {"fc2.grad_input": NAN}}, [("overflow", [0])]),
    "two NaNs": ({ODD: {"fc1.output": NAN}, OTHER: {"fc2.output": INF}}, [("overflow", [ODD, OTHER])]),
    "the same NaN on many": ({rank: {"act.output": NAN} for rank in ALL[6:]}, [("overflow", ALL[6:])]),
    "a NaN in one update": ({ODD: {"fc1.updated": NAN}}, [("overflow", [ODD])]),
    "a flipped bit": ({ODD: {"fc2.parameter": OTHER_BITS}}, [("divergence", [ODD])]),
    "a flipped bit on the first": ({0: {"fc2.parameter": OTHER_BITS}}, [("divergence", [0])]),
    "another rate on many": ({rank: {"lr": 0.2} for rank in ALL[10:15]}, [("divergence", ALL[10:15])]),
    "a skipped update": ({ODD: {"skips": True}}, [("divergence", [ODD])]),
    "another gradient": ({ODD: {"fc1.grad": OTHER_BITS}}, [("divergence", [ODD])]),
    "a new mask": ({ODD: {"act.output": MASK}}, []),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_after_reduced_steps(name):
    faults, expected = FAULTS[name]
    job = training()
    job.step(faults)
    job.train(3)
    assert_same_verdict(job, expected)


def test_masks_in_every_step_are_reduced():
    job = Training(NUM_RANKS, buffers={"mask": Tensor("mask", num_neg_inf=16)})
    job.train(8, job.on_all_ranks({"act.output": MASK}))
    assert_same_verdict(job, [])


def test_a_loss_scalers_skips():
    job = Training(NUM_RANKS, dtype="float16")
    job.train(6, loss_scale=1024)
    job.step({ODD: {"fc2.grad_input": INF}}, loss_scale=1024)
    job.train(4, loss_scale=512)
    assert_same_verdict(job, [])


def test_a_weight_that_never_learns_is_told_for_all_ranks():
    job = Training(NUM_RANKS)
    job.train(25, job.on_all_ranks({"fc1.updated": UNCHANGED}))
    assert_same_verdict(job, [("untrained", ALL)], min_reduced=20)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_buffer_that_was_kept_equal_beside_one_that_never_was(is_shared):
    job = Training(NUM_RANKS, buffers={"centre": Tensor("centre", 0.37), "mean": Tensor("mean")})
    for step in range(10):
        faults = {rank: {"centre.buffer": {"size": 0.37}, "mean.buffer": {"size": 2.1 + rank}} for rank in ALL}
        if step == 7 and not is_shared:
            faults[ODD]["centre.buffer"] = {"size": 0.41}
        job.step(faults)
    assert_same_verdict(job, [] if is_shared else [("divergence", [ODD])])


def test_ranks_with_the_same_batches():
    job = Training(NUM_RANKS)
    for step in range(10):
        job.step()
        for rank in job.ranks[ODD : OTHER + 1]:
            for row in rank.rows["records"]:
                if row["step"] == step and row["role"] in ("input", "loss"):
                    row["hash"] = 1000 + step
    assert_same_verdict(job, [("same_batches", ALL[ODD : OTHER + 1])])


def test_a_rank_that_dies_between_two_steps():
    job = training()
    job.ranks[ODD].end("died")
    for rank in job.ranks:
        if rank.number != ODD:
            rank.stall(rank.issue("all_reduce"))
    stored = probe.open(job.write(rows_per_segment=150))._stored
    found, num_reduced = from_files(stored)
    assert found == from_all_rows(stored) and num_reduced >= 3
    assert found[0].ranks == [ODD] and "the last journalled call was SGD.step" in found[0].message


def exchanging(exchange, num_steps=10):
    """Ranks that only communicate."""
    job = RunBuilder(NUM_RANKS)
    for step in range(num_steps):
        for rank in job.ranks:
            exchange(rank, step)
            rank.time_s += 1
            rank.end_step()
    return job


def ring(rank, step, numel=4):
    rank.collective("send", peer=(rank.number + 1) % NUM_RANKS, tag=0, numel=4 + step)
    rank.collective("recv", peer=(rank.number - 1) % NUM_RANKS, tag=0, numel=numel + step)


def all_to_all(rank, step, extra=0):
    sent = [rank.number + 2 * peer + step for peer in ALL]
    received = [peer + 2 * rank.number + step + extra * (peer == 3) for peer in ALL]
    rank.collective("all_to_all", input_splits=sent, output_splits=received)


def in_pairs(rank, step, numel=4):
    first = rank.number // 2 * 2
    if not step:
        rank.add_group(f"pair {first}", [first, first + 1])
    rank.collective("all_reduce", group=f"pair {first}", numel=numel)


EXCHANGES = {
    "a size": (lambda rank, step, numel=4: rank.collective("all_reduce", numel=numel), {"numel": 5}),
    "a receive": (ring, {"numel": 5}),
    "a split": (all_to_all, {"extra": 1}),
    "a subgroup": (in_pairs, {"numel": 5}),
}


@pytest.mark.parametrize("name", EXCHANGES)
def test_a_mismatch_after_reduced_steps(name):
    exchange, fault = EXCHANGES[name]
    assert_same_verdict(exchanging(exchange), [], min_reduced=7)
    job = exchanging(lambda rank, step: exchange(rank, step, **fault if (rank.number, step) == (ODD, 7) else {}))
    (finding,) = from_all_rows(job.open()._stored)
    assert (finding.kind, finding.step) == ("collective_mismatch", 7) and ODD in finding.ranks
    assert_same_verdict(job, [(finding.kind, finding.ranks)])


def test_calls_that_complete_a_step_later_are_reduced_and_a_hang_in_one_is_found():
    last_calls = {}

    def exchange(rank, step):
        if step:
            rank.complete(last_calls[rank.number])
        if (rank.number, step) != (ODD, 9):
            last_calls[rank.number] = rank.issue("all_gather")

    job = exchanging(exchange)
    for rank in job.ranks:
        if rank.number != ODD:
            rank.stall(last_calls[rank.number])
    assert_same_verdict(job, [("hang", [ODD])], min_reduced=6)


def test_short_stalls_and_memory_samples_are_reduced():
    def exchange(rank, step):
        call = rank.issue("all_reduce")
        rank.event(events.Stall(1.0, 1.0, [call["seq"]]))
        rank.complete(call)
        rank.event(events.Memory(place="host", used=1, available=9, total=10))

    assert_same_verdict(exchanging(exchange), [], min_reduced=7)


@pytest.mark.parametrize("is_timed", [True, False])
def test_a_slow_rank_is_found_in_reduced_steps(is_timed):
    def exchange(rank, step):
        wait_s = 0.01 if rank.number == ODD else 0.5
        rank.collective("all_reduce", wait_s=wait_s)
        rank.time_s += 0.5 - wait_s
        if is_timed:
            rank.add("timings", waited_s=wait_s, gc_s=0.5 - wait_s)

    assert_same_verdict(exchanging(exchange, 14), [("straggler", [ODD])], min_reduced=10)


def test_an_overflow_opens_the_records_of_few_ranks_that_it_has_only_reached():
    job = training()
    job.step({ODD: {"fc1.output": NAN}})
    hosts = Hosts()
    live(job.open()._stored, 0, hosts)
    assert ODD in hosts.opened and not hosts.opened & {10, 12, 13, 14}


def test_ranks_with_weights_of_their_own_stand_for_themselves():
    job = training(ddp=False)
    found, num_reduced = from_files(job.open()._stored)
    assert found == from_all_rows(job.open()._stored) and num_reduced == 0


def test_a_users_check_sees_every_rank_in_every_step():
    class Counts(probe.Check):
        def update(self, step):
            ranks = set(step.records()["rank"].to_pylist())
            yield probe.Finding.create("count", "info", f"{len(step.ranks)} and {len(ranks)}", step=step.number)

    assert [finding.message for finding in training().open(checks=[Counts()]).findings] == ["16 and 16"] * 6


def test_damaged_files_and_senseless_rows_are_told_of():
    job = training()
    job.ranks[OTHER].add("steps", step=-5, ended_by="user")
    folder = job.write(rows_per_segment=150)
    next(folder.glob(f"records/*/*/rank={ODD}/*")).write_bytes(b"rubbish")
    found = {(finding.kind, *finding.ranks) for finding in probe.open(folder).findings}
    assert found == {("missing_records", ODD), ("missing_records", OTHER)}


def test_a_check_goes_on_from_a_saved_state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(saved_state, "MIN_WORK_S", 0)
    job = training()
    job.step({ODD: {"fc1.output": NAN}})
    folder = job.write(rows_per_segment=150)
    first = registry.judge_run(probe.open(folder)._stored, resumes=True, pool=ThisProcess())
    monkeypatch.setattr(file_reader.FileReader, "read", None)
    assert registry.judge_run(probe.open(folder)._stored, resumes=True, pool=ThisProcess()) == first
    assert first["default"].findings[0].ranks == [ODD]


def test_several_processes_give_the_verdict_and_the_charts_of_one():
    job = training()
    job.step({ODD: {"fc2.parameter": OTHER_BITS}, 2: {"act.output": {"size": 40.0}}})
    stored = probe.open(job.write(rows_per_segment=150))._stored
    pool = LocalCores()
    pool.size = 3
    findings, num_reduced = from_files(stored, pool)
    assert findings == from_all_rows(stored) and num_reduced >= 3
    alone, spread = (overview.of_stored(stored.ranks, findings, 100_000, own) for own in (None, pool))
    assert spread.modules.keys == alone.modules.keys and spread.layers.keys() == alone.layers.keys() >= {"replicas"}
    assert spread.modules.values.tobytes() == alone.modules.values.tobytes()
    for name, layer in alone.layers.items():
        assert [part.tobytes() for part in spread.layers[name]] == [part.tobytes() for part in layer]
    assert (spread.topology.types, spread.topology.groups) == (alone.topology.types, alone.topology.groups)
