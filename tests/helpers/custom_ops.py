"""Operators with a fault each, and their healthy kin."""

import itertools

import torch

_calls = itertools.count()


def _with_backward(operator, backward):
    operator.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return operator


@torch.library.custom_op("custom::flaky", mutates_args=())
def flaky(x: torch.Tensor) -> torch.Tensor:
    y = x * 2
    y.view(-1)[3] += next(_calls) % 5 == 4
    return y


@torch.library.custom_op("custom::running_mean", mutates_args=())
def running_mean(x: torch.Tensor) -> torch.Tensor:
    """It adds up in the dtype that it is given."""
    total = torch.zeros_like(x[0])
    for row in x:
        total += row
    return total / len(x)


def _mean_in_half(x):
    total = torch.zeros(x.shape[1:], dtype=torch.float16)
    for row in x:
        total += row.half()
    return (total / len(x)).to(x.dtype)


def _spread(ctx, g):
    return (g / len(ctx.saved_tensors[0])).expand_as(ctx.saved_tensors[0])


@torch.library.custom_op("custom::half_mean", mutates_args=())
def half_mean(x: torch.Tensor) -> torch.Tensor:
    """It adds up in float16, whatever it is given."""
    return _mean_in_half(x)


@torch.library.custom_op("custom::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("custom::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    return (x.float() / (1 + x.float().abs())).to(x.dtype)


@torch.library.custom_op("custom::variance", mutates_args=())
def variance(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean(-1) - x.mean(-1).square()


_with_backward(flaky, lambda ctx, g: 2 * g)
_with_backward(running_mean, _spread)
_with_backward(half_mean, _spread)
_with_backward(cube, lambda ctx, g: 2 * ctx.saved_tensors[0] ** 2 * g)
_with_backward(softsign, lambda ctx, g: g / (1 + ctx.saved_tensors[0].abs()) ** 2)


class HalfMean(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), _mean_in_half(x))[1])
    backward = staticmethod(_spread)


class WrongSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].sigmoid()


wrong_silu = WrongSilu.apply


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, g: g)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + torch.randn_like(x))
    backward = staticmethod(lambda ctx, g: g)
