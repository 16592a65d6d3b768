"""probe records less, and says so, when its hooks keep failing or take nearly all of the time."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from jobs import column, fingerprint, loop, rank

import probe
from probe.worker_hooks import brake, session
from probe.worker_hooks.own_code import is_recording
from probe.worker_hooks.torch.hooks.operators import Operators


def brake_messages(run):
    return [finding.message for finding in run.findings if finding.where.startswith("brake")]


@pytest.mark.parametrize("has_brake", [True, False])
def test_failing_operator_hooks_leave_the_modules(tmp_path, monkeypatch, has_brake):
    monkeypatch.setattr(Operators, "_before", lambda *_: 1 / 0)
    expected = fingerprint(loop(num_steps=8), [])
    with probe.attach(tmp_path / "run", level="op", brake=has_brake):
        assert fingerprint(loop(num_steps=8), []) == expected
        assert session.current.recorder.policy.level == ("module" if has_brake else "op")
    run = probe.open(tmp_path / "run")
    assert column(run, "SELECT count(*) FROM calls WHERE name = 'Net.fc1'") == [8]
    messages = brake_messages(run)
    assert len(messages) == has_brake
    assert all('keep failing, so probe now records at level "module"' in message for message in messages)


def sample_in_each_step(monkeypatch, is_in_probe):
    monkeypatch.setattr(brake, "is_recording", lambda _: is_in_probe)
    return lambda _: [session.current.recorder.brake.sample({}) for _ in range(brake.NUM_SAMPLES)]


def test_a_cost_that_stays_goes_down_one_notch_a_step(record, monkeypatch):
    run = record(lambda: loop(num_steps=7, before=sample_in_each_step(monkeypatch, True)), level="op")
    last_steps = "SELECT max(step) FROM records WHERE {}"
    conditions = ("kind = 'op'", "name = 'Net.fc1'", "name = 'Net'")
    assert [column(run, last_steps.format(condition)) for condition in conditions] == [[2], [3], [4]]
    assert "values only in every 10th step" in brake_messages(run)[2]
    assert column(run, "SELECT count(*) FROM steps WHERE ended_by = 'update'") == [7]


def test_saving_tensors_may_be_slow(record, monkeypatch):
    run = record(lambda: loop(num_steps=4, before=sample_in_each_step(monkeypatch, True)), save="fc1")
    assert run.findings == []


def test_waiting_for_a_peer_is_no_cost_of_probes(record_ranks):
    def job():
        store = dist.distributed_c10d._get_default_store()
        shares = []
        for index, wait in enumerate((lambda: dist.all_reduce(torch.ones(1)), dist.monitored_barrier)):
            if rank() == 1:
                store.wait([str(index)])
                wait()
                continue

            def sample(index=index):
                time.sleep(0.3)
                shares.append(is_recording(sys._current_frames()[threading.main_thread().ident]))
                store.set(str(index), "")

            threading.Thread(target=sample).start()
            wait()
        return shares

    assert record_ranks(job, 2).results[0] == [False, False]
