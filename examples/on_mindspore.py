"""Two MindSpore ranks train a small model. A row of padding on one rank makes both NaN, and probe says where."""

import sys

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops

import probe


class Normalise(nn.Cell):
    def construct(self, x):
        return x / ops.sqrt(x.square().sum(-1, keepdims=True))


def train():
    rank = communication.get_rank()
    ms.set_seed(0)
    model = nn.SequentialCell(nn.Dense(32, 64, has_bias=False), Normalise(), nn.Dense(64, 1))
    optimizer = nn.SGD(model.trainable_params(), 0.1)
    reduce = nn.DistributedGradReducer(optimizer.parameters, mean=True)
    gradients_of = ms.value_and_grad(lambda x: model(x).square().mean(), None, optimizer.parameters)
    chance = np.random.default_rng(rank)
    for step in range(4):
        x = chance.normal(size=(16, 32))
        if (rank, step) == (1, 2):
            x[-1] = 0  # padding
        _, gradients = gradients_of(ms.Tensor(x, ms.float32))
        optimizer(reduce(gradients))


if __name__ == "__main__":
    run = probe.ray.launch(train, num_ranks=2, framework="mindspore", device="cpu")
    print(run)
    sys.exit("probe missed the planted fault" if run.ok else 0)
