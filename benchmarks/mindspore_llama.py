"""The benchmark's Llama in MindSpore cells, without rotary positions."""

import contextlib

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class Norm(nn.Cell):
    def __init__(self, size):
        super().__init__()
        self.weight = ms.Parameter(ops.ones(size))

    def construct(self, x):
        return x * (x.square().mean(-1, keep_dims=True) + 1e-6).rsqrt() * self.weight


class Layer(nn.Cell):
    def __init__(self, hidden, ffn, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2, self.act = heads, Norm(hidden), Norm(hidden), nn.SiLU()
        self.q, self.k, self.v, self.o = (nn.Dense(hidden, hidden, has_bias=False) for _ in range(4))
        self.gate, self.up = (nn.Dense(hidden, ffn, has_bias=False) for _ in range(2))
        self.down = nn.Dense(ffn, hidden, has_bias=False)

    def construct(self, x, mask):
        normed = self.norm1(x)
        q, k, v = (
            projection(normed).view(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        scores = ops.softmax(q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5 + mask)
        x = x + self.o((scores @ v).swapaxes(1, 2).reshape(x.shape))
        normed = self.norm2(x)
        return x + self.down(self.act(self.gate(normed)) * self.up(normed))


class Llama(nn.Cell):
    def __init__(self, hidden, ffn, layers, heads, vocabulary):
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocabulary, hidden), Norm(hidden)
        self.layers = nn.CellList([Layer(hidden, ffn, heads) for _ in range(layers)])
        self.head = nn.Dense(hidden, vocabulary, has_bias=False)

    def construct(self, tokens):
        x, mask = self.embed(tokens), ms.Tensor(np.triu(np.full((tokens.shape[1],) * 2, -1e9, np.float32), 1))
        for layer in self.layers:
            x = layer(x, mask)
        return ops.cross_entropy(self.head(self.norm(x)).flatten(end_dim=1), tokens.flatten())


def make_training(hidden, ffn, layers, heads, vocabulary, batch, length):
    model, chance = Llama(hidden, ffn, layers, heads, vocabulary), np.random.default_rng(0)
    optimizer = nn.AdamWeightDecay(model.trainable_params(), 1e-4)
    gradients_of = ms.grad(model, None, optimizer.parameters)

    def train(num_steps, each_step=contextlib.nullcontext):
        for _ in range(num_steps):
            with each_step():
                optimizer(gradients_of(ms.Tensor(chance.integers(0, vocabulary, (batch, length)), ms.int32)))
        model.head.weight.asnumpy()  # operators run behind Python's back

    return model, train
