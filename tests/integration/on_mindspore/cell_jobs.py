"""Small MindSpore models and loops that the tests share."""

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops


class Gate(nn.Cell):
    def construct(self, x):
        return ops.log(x + 9)


class Net(nn.Cell):
    def __init__(self, epsilon=1e-5):
        super().__init__()
        self.fc1, self.gate, self.fc2 = nn.Dense(8, 16), Gate(), nn.Dense(16, 4)
        self.norm = nn.LayerNorm((16,), epsilon=epsilon)
        rng = np.random.default_rng(0)
        for layer in (self.fc1, self.fc2):
            for parameter in (layer.weight, layer.bias):
                parameter.set_data(ms.Tensor(rng.normal(0, 0.3, parameter.shape), ms.float32))

    def construct(self, x):
        return self.fc2(self.norm(self.gate(self.fc1(x))))


def rank():
    return communication.get_rank() if communication.GlobalComm.INITED else 0


def batch(step, spoilt_at=None):
    """At `spoilt_at`, a step and a rank, it is so large that the gate takes the log of negative numbers."""
    values = np.random.default_rng(1000 * rank() + step).normal(0, 1, (6, 8))
    return ms.Tensor(values * (100 if (step, rank()) == spoilt_at else 1), ms.float32)


def loop(model=None, num_steps=3, *, optimizer=None, reduce=None, before=None, spoilt_at=None):
    """Returns the bits of the weights."""
    model = Net() if model is None else model
    optimizer = optimizer or nn.SGD(model.trainable_params(), 0.05, momentum=0.9)
    gradients_of = ms.value_and_grad(lambda x: model(x).square().mean(), None, optimizer.parameters)
    for step in range(num_steps):
        if before:
            before(step)
        _, gradients = gradients_of(batch(step, spoilt_at))
        optimizer(reduce(gradients) if reduce else gradients)
    return bits(model)


def bits(model):
    return [parameter.asnumpy().tobytes() for parameter in model.get_parameters()]


def rows(run, query):
    return [tuple(row.values()) for row in run.sql(query).to_pylist()]


def checked(run):
    """A hook that fails is a failed test."""
    failures = rows(run, "SELECT data->>'traceback' FROM events WHERE (data->>'traceback') IS NOT NULL")
    assert not failures, failures[0][0]
    return run


def verdict(run):
    errors = [finding for finding in run.findings if finding.severity == "error"]
    assert len(errors) == 1, str(run)
    return errors[0].kind, errors[0].step, errors[0].ranks, errors[0].where
