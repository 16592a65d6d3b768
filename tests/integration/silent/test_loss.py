"""The loss is well formed."""

import pytest
import torch
import torch.nn.functional as F
from jobs import Net, batch, seeded
from recording import slow
from silent_jobs import adam, alarms, at_each_level, facts, only_alarm
from torch import nn


def train_with(loss_fn, model=None, num_microbatches=1):
    """`loss_fn` takes the output, the input and the microbatch's index."""
    model = model or seeded()
    optimizer = adam(model)
    for step in range(3):
        optimizer.zero_grad()
        for index in range(num_microbatches):
            x = batch(step * num_microbatches + index)
            loss_fn(model(x), x, index).backward()
        optimizer.step()


def labels_of(x):
    return x[:, :4].argmax(-1)


@at_each_level
def test_a_softmax_before_cross_entropy(record, level):
    def train(faulty):
        model = seeded(lambda: nn.Sequential(Net(), nn.Softmax(-1) if faulty else nn.LogSoftmax(-1)))
        train_with(lambda y, x, _: F.cross_entropy(y.view(-1, 4), labels_of(x)), model)

    assert facts(only_alarm(record, train, level=level)) == ("double_softmax", 0, "Sequential")


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_a_compiled_model_that_ends_in_a_softmax(record_ranks, backend):
    def train(faulty):
        model = seeded(lambda: nn.Sequential(Net(), nn.Softmax(-1) if faulty else nn.Sigmoid()))
        train_with(lambda y, x, _: F.cross_entropy(y, labels_of(x)), torch.compile(model, backend=backend))

    assert only_alarm(record_ranks, train, 1, level="auto").kind == "double_softmax"


def test_a_sigmoid_before_a_loss_that_takes_logits(record):
    def train(faulty):
        loss_fn = F.binary_cross_entropy_with_logits if faulty else F.binary_cross_entropy
        train_with(lambda y, x, _: loss_fn(y.sigmoid(), (x[:, :4] > 0).float()))

    assert "a sigmoid twice" in only_alarm(record, train, level="auto").headline


LOSSES = {
    "mse_loss": F.mse_loss,
    "l1_loss": F.l1_loss,
    "by hand": lambda y, target: (y - target).square().mean(),
    "policy gradient": lambda y, advantage: -(y.sigmoid().log() * advantage).mean(),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("column", ["output", "target"])
def test_a_column_that_is_broadcast_against_a_row(record, loss, column):
    def train(faulty):
        def loss_fn(y, x, _):
            if column == "output":
                return LOSSES[loss](y, x[:, 0] if faulty else x[:, :1])
            return LOSSES[loss](y.view(-1), x[:, :1] if faulty else x[:, 0])

        train_with(loss_fn, seeded(lambda: nn.Linear(8, 1)))

    assert facts(only_alarm(record, train, level="auto")) == ("broadcast_loss", 0, "the loss of Linear")


PAIRWISE = {
    "ranking": lambda y, x, _: (y - y.T).square().mean(),
    "against all targets": lambda y, x, _: (y.view(-1)[:, None] - x[:, 0]).abs().mean(),
    "masked": lambda y, x, _: (y * (x @ x.T > 0)).mean(),
    "contrastive": lambda y, x, _: F.cross_entropy(y * x[:, 0], torch.arange(6)),
}


@pytest.mark.parametrize("loss", PAIRWISE)
def test_a_pairwise_loss_is_healthy(record, loss):
    assert alarms(record(lambda: train_with(PAIRWISE[loss], seeded(lambda: nn.Linear(8, 1))), level="auto")) == []


@at_each_level
@pytest.mark.parametrize("mean", ["reduction", "mask"])
def test_a_mean_of_the_microbatches_means(record, level, mean):
    counts = (2, 6)

    def train(faulty):
        def loss_fn(y, x, index):
            is_kept = torch.arange(6) < counts[index]
            if mean == "reduction":
                loss = F.cross_entropy(y, labels_of(x).where(is_kept, -100))
            else:
                loss = (F.cross_entropy(y, labels_of(x), reduction="none") * is_kept).sum() / counts[index]
            return loss / 2 if faulty else loss * counts[index] / sum(counts)

        train_with(loss_fn, num_microbatches=2)

    finding = only_alarm(record, train, level=level)
    assert facts(finding) == ("uneven_token_weights", 0, "the cross_entropy of Net")
    assert "2 to 6 tokens" in finding.message


def test_labels_that_are_not_shifted(record):
    def train(faulty):
        model = seeded(lambda: nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12)))
        tokens = torch.randint(12, (4, 6))
        labels = tokens[:, :-1] if faulty else tokens[:, 1:]
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), labels.flatten()).backward()
        adam(model).step()

    finding = only_alarm(record, train, level="auto")
    assert facts(finding) == ("labels_not_shifted", 0, "the cross_entropy of Sequential")
