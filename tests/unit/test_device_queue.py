"""Where a device stands among the calls that its host has issued."""

import pytest

from probe.storage.journal.writer import Journal
from probe.worker_hooks.capture.device_queue import DeviceQueue, Enqueued
from probe.worker_hooks.capture.timings import HOST


class Host:
    def __init__(self):
        self.journal = Journal()
        self.queue = DeviceQueue(self.journal)

    def issue(self, group, *, stream=0, batch=None, waits=False):
        seq = self.journal.next_seq()
        call = Enqueued(seq, group, group, seq if batch is None else batch.seq, stream, HOST)
        self.queue.add(call)
        self.queue.note_launched(call)
        if waits:
            self.wait(call, stream)
        return call

    def wait(self, call, stream=0):
        self.queue.note_awaited([call], stream, None)

    def position(self):
        self.queue.poll()
        return self.queue.position(is_host_waiting=False)


@pytest.fixture
def host():
    return Host()


def test_a_call_that_no_stream_waits_for_holds_nothing_up(host):
    host.issue("a")
    assert host.position() is None


def test_calls_after_a_wait_are_queued_and_those_before_it_run(host):
    first, _ = host.issue("a"), host.issue("b")
    host.wait(first)
    later = host.issue("c")
    position = host.position()
    assert (position.waits_in, position.queued, position.holds_default_stream) == ([first.seq], [later.seq], True)


def test_a_communicator_runs_its_calls_in_order(host):
    send = host.issue("pair")
    receive = host.issue("pair", waits=True)
    position = host.position()
    assert (position.waits_in, position.queued, position.holds_default_stream) == ([send.seq], [receive.seq], True)


def test_a_batch_runs_together(host):
    send = host.issue("a")
    receive = host.issue("a", batch=send, waits=True)
    assert (host.position().waits_in, host.position().queued) == ([send.seq, receive.seq], [])


def test_a_side_stream_holds_up_only_its_own_calls(host):
    host.issue("a", stream=7, waits=True)
    host.issue("b")
    position = host.position()
    assert (position.queued, position.holds_default_stream, position.side_groups) == ([], False, ["a"])


def test_the_next_call_is_waited_in_once_the_first_has_finished(host):
    first, second = host.issue("a", waits=True), host.issue("b", waits=True)
    first.has_finished = lambda: True
    assert host.position().waits_in == [second.seq]


def test_a_stream_that_is_still_computing_waits_in_nothing(host):
    class Never:
        has_passed = staticmethod(lambda: False)

    call = host.issue("a")
    host.queue.note_awaited([call], 0, Never)
    position = host.position()
    assert (position.waits_in, position.queued, position.holds_default_stream) == ([], [call.seq], False)
