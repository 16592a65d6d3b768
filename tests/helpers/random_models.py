"""The layers of random programs. Each maps a tensor of shape (batch, tokens, WIDTH) to another of that shape."""

import warnings

import torch
from torch import nn
from torch.utils import checkpoint

WIDTH = 8


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


class OverChannels(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.transpose(1, 2)).transpose(1, 2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = linear()
        self.register_buffer("mask", torch.full((8, 8), -torch.inf).triu(1))

    def forward(self, x):
        size = x.shape[1]
        scores = self.query(x) @ x.transpose(1, 2) + self.mask[:size, :size].expand(x.shape[0], -1, -1)
        return scores.softmax(-1) @ x


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = linear()
        self.second = linear()
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(self.first(x).tanh()))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, max_norm=1.0)

    def forward(self, x):
        return x + self.table(x.argmax(-1))


class MakesModules(nn.Linear):
    def forward(self, x):
        return nn.Tanh()(super().forward(x))


class AlwaysEqual(nn.Linear):
    def __eq__(self, other):
        return isinstance(other, AlwaysEqual)

    __hash__ = nn.Linear.__hash__


class Labelled(nn.Linear):
    def forward(self, x, *, captions):
        return {"hidden": super().forward(x), "captions": captions, "nothing": None}


class PassesText(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Labelled(WIDTH, WIDTH)

    def forward(self, x):
        return self.inner(x, captions=["a", "é\udc80", ("c", 2**70)])["hidden"]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return 2 * x, x.sign()

    @staticmethod
    def backward(ctx, gradient, _):
        return 2 * gradient


class CallsFunction(nn.Module):
    def forward(self, x):
        return Doubled.apply(x)[0] / 2


@torch.library.custom_op("random_programs::mix", mutates_args=())
def mix(x: torch.Tensor) -> torch.Tensor:
    return (x @ torch.eye(WIDTH, dtype=x.dtype).roll(1, 0) / 3).to(x.dtype)


mix.register_fake(torch.empty_like)
mix.register_autograd(lambda ctx, gradient: gradient.roll(1, -1) / 3)


class CallsOperator(nn.Module):
    def forward(self, x):
        return mix(x.contiguous())


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, 2))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            inverse = torch.linalg.pinv(torch.view_as_complex(self.weight))
            return (torch.fft.fft(x.float()).conj() @ inverse).imag / WIDTH


class Warns(nn.Module):
    def forward(self, x):
        warnings.warn("the layer is old", FutureWarning, stacklevel=1)
        return x + 0 * x.detach()[0, 0, :1].var().nan_to_num()


class Checkpointed(nn.Module):
    def __init__(self, inner, kind):
        super().__init__()
        self.inner = inner
        self.kind = kind

    def forward(self, x):
        if self.kind == "selective":
            return checkpoint.checkpoint(self.inner, x, use_reentrant=False, context_fn=_keeps_products)
        return checkpoint.checkpoint(self.inner, x, use_reentrant=self.kind == "reentrant")


def _keeps_products():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])


def _mlp():
    return nn.Sequential(linear(), nn.Dropout(0.2), nn.GELU())


# Every compiler takes these.
PLAIN_LAYERS = {
    "linear": linear,
    "in-place relu": lambda: nn.Sequential(linear(), nn.ReLU(inplace=True)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: OverChannels(nn.BatchNorm1d(WIDTH)),
    "convolution": lambda: OverChannels(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "residual": lambda: Residual(_mlp()),
    "frozen": lambda: linear().requires_grad_(False),
    "identity": nn.Identity,
    "masked": Masked,
    "tied": Tied,
}
LAYERS = PLAIN_LAYERS | {
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True),
    "recurrent": Recurrent,
    "lookup": Lookup,
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(linear()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
    "makes modules": lambda: MakesModules(WIDTH, WIDTH),
    "always equal": lambda: AlwaysEqual(WIDTH, WIDTH),
    "passes text": PassesText,
    "function": CallsFunction,
    "custom operator": CallsOperator,
    "complex": Spectral,
    "warns": Warns,
    "reentrant checkpoint": lambda: Checkpointed(_mlp(), "reentrant"),
    "checkpoint": lambda: Checkpointed(_mlp(), "plain"),
    "selective checkpoint": lambda: Checkpointed(_mlp(), "selective"),
}


def build(names):
    return nn.Sequential(linear(), *(LAYERS[name]() for name in names), linear())
