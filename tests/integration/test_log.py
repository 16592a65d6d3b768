"""`probe.log`: the user's own numbers."""

import math

import device_double
import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import column, loop, rank, rows

import probe
from probe.worker_hooks.capture import scalars
from probe.worker_hooks.torch.device import device_reader

VALUES = "SELECT name, value FROM scalars ORDER BY seq"


class UnhurriedEvent:
    """Stands in for a device's event, which passes only when the test says so."""

    has_passed = False

    def __init__(self, device):
        pass

    def query(self):
        return UnhurriedEvent.has_passed

    def synchronize(self):
        raise AssertionError("the host waited for the device")


@pytest.fixture(params=["host", "device"])
def location(request, monkeypatch):
    if request.param == "device":
        device_double.install_without_lag(monkeypatch)
        monkeypatch.setattr(device_reader, "WITH_TRITON", ())


def test_every_kind_of_number(record, location):
    given = {
        "int": (3, 3.0),
        "bool": (True, 1.0),
        "train/loss": (0.1, 0.1),
        "self": (np.float32(0.5), 0.5),
        "scalars": (np.bool_(False), 0.0),
        "": (np.array([[7]]), 7.0),
        "inf": (-math.inf, -math.inf),
        "nan": (math.nan, math.nan),
        "with grad": (torch.ones(1, requires_grad=True) * 2, 2.0),
        "bfloat16": (torch.tensor(1.5, dtype=torch.bfloat16), 1.5),
        "float64": (torch.tensor(0.1, dtype=torch.float64), 0.1),
        "tokens": (torch.tensor(2**40 + 1), float(2**40 + 1)),
        "flag": (torch.tensor([[True]]), 1.0),
        "tensor inf": (torch.tensor(math.inf), math.inf),
        "tensor -inf": (torch.tensor(-math.inf), -math.inf),
        "tensor nan": (torch.tensor(math.nan), math.nan),
    }
    run = record(lambda: probe.log(**{name: value for name, (value, _) in given.items()}))
    assert repr(rows(run, VALUES)) == repr([(name, expected) for name, (_, expected) in given.items()])
    assert {"step", "seq", "time_ns", "name", "value"} <= set(run.sql("SELECT * FROM scalars").column_names)
    assert not column(run, "SELECT data FROM events WHERE kind = 'unseen'")


@pytest.mark.parametrize("options", [{}, {"steps": 1}, {"ranks": 5}, {"task": "structure"}, {"level": "op"}])
def test_it_logs_in_the_open_step_whatever_the_options_say(record, options):
    def log_under_pause(step):
        with probe.pause():
            probe.log(number=torch.tensor(step))

    def train():
        loop(after_backward=log_under_pause)
        probe.log(number=3)

    assert rows(record(train, **options), "SELECT step, value FROM scalars ORDER BY seq") == [(n, n) for n in range(4)]


def test_a_number_is_no_work(record):
    def train():
        loop(num_steps=1)
        probe.log(loss=1)
        probe.step()

    assert column(record(train), "SELECT ended_by FROM steps ORDER BY step") == ["update", "exit"]


def test_it_never_waits_and_keeps_the_value_as_at_the_call(record, monkeypatch):
    device_double.install_without_lag(monkeypatch)
    monkeypatch.setattr(device_reader, "WITH_TRITON", ())
    monkeypatch.setattr(device_reader, "enqueued_so_far", UnhurriedEvent)
    monkeypatch.setattr(UnhurriedEvent, "has_passed", False)

    def train():
        total = torch.zeros(())
        for _ in range(3):
            probe.log(total=total)
            total += 1
            probe.step()
        UnhurriedEvent.has_passed = True

    run = record(train, task="overflow")
    assert rows(run, "SELECT step, value FROM scalars ORDER BY seq") == [(0, 0), (1, 1), (2, 2)]


def test_what_is_not_one_number_is_skipped_with_one_warning(record, capsys):
    bad = {
        "vector": torch.ones(3),
        "empty": np.ones(0),
        "text": "1.5",
        "none": None,
        "complex": torch.tensor(1j),
        "meta": torch.ones(1, device="meta"),
        "huge": 10**400,
    }
    run = record(lambda: [probe.log(**bad, good=1) for _ in range(2)])
    assert rows(run, VALUES) == [("good", 1.0)] * 2
    messages = column(run, "SELECT data->>'message' FROM events WHERE kind = 'unseen' ORDER BY seq")
    assert capsys.readouterr().err.splitlines() == [f"probe: {message}" for message in messages]
    assert [message.split("'")[1] for message in messages] == list(bad)
    assert messages[0] == "probe.log skips 'vector': its shape is (3,). Reduce it to one element, as with .mean()"


def test_new_names_do_not_use_up_the_warnings(record):
    run = record(lambda: [probe.log(**{f"bad {n}": None, f"good {n}\udc80": n}) for n in range(100)])
    assert column(run, "SELECT count(*) FROM events WHERE kind = 'unseen'") == [scalars.MAX_WARNINGS]
    assert rows(run, VALUES) == [(f"good {n}\\udc80", n) for n in range(100)]


def test_it_does_nothing_without_a_probe_or_inside_a_compiled_graph(record):
    @torch.compile(backend="eager", fullgraph=True)
    def doubled(x):
        probe.log(inside=x)
        return 2 * x

    probe.log(before=object())
    run = record(lambda: probe.log(outside=doubled(torch.ones(1))), level="step")
    assert rows(run, VALUES) == [("outside", 2.0)]


def test_each_rank_logs_its_part_of_a_dtensor(record_ranks):
    def train():
        from torch.distributed.tensor import DTensor, Shard

        mesh = dist.init_device_mesh("cpu", (2,))
        probe.log(part=DTensor.from_local(torch.tensor([rank() + 0.5]), mesh, [Shard(0)]))

    assert rows(record_ranks(train, 2), "SELECT rank, value FROM scalars ORDER BY rank") == [(0, 0.5), (1, 1.5)]
