"""When a rank takes its own loss for a spike."""

from probe.worker_hooks.capture.spike_trigger import MAX_HISTORIES, Leap, SpikeTrigger
from probe.worker_hooks.kernels.statistics import Statistics


def update(trigger, optimizer, loss):
    trigger.note("loss", 7, Statistics(max=loss).pack())
    return trigger.assess(optimizer)


def test_optimizers_that_come_and_go_do_not_hide_a_spike():
    trigger = SpikeTrigger(is_on=True)
    for step in range(3 * MAX_HISTORIES):
        assert update(trigger, "main", 1 + step % 2 / 64) is None
        assert update(trigger, f"inner {step}", 100.0) is None
    assert update(trigger, "main", 5.0) == Leap("loss", 5.0, 1 + 1 / 128, 7)


def test_a_loss_that_can_be_negative_is_not_judged():
    trigger = SpikeTrigger(is_on=True)
    assert [update(trigger, "critic", loss) for loss in [-2, -2.01] * 10 + [1.0]] == [None] * 21


def test_a_new_target_network_may_change_the_loss_but_a_moving_average_does_not():
    for loads_every, is_spike in ((40, False), (1, True)):
        trigger = SpikeTrigger(is_on=True)
        for step in range(1, 41):
            update(trigger, "main", 1 + step % 2 / 64)
            if step % loads_every == 0:
                trigger.note_new_targets()
        assert (update(trigger, "main", 5.0) is not None) == is_spike
