"""Lets code that asks for a CUDA device at every turn, as Megatron-Core does, run on the CPU."""

import contextlib
import functools
import logging

import torch

_FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange")


class _Stream:
    """The CPU runs everything in order."""

    def wait_stream(self, other):
        pass


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _type_as_on_cuda(original):
    """Megatron's optimizers tell dtypes by names such as `torch.cuda.BFloat16Tensor`."""

    def type_(tensor, *args, **kwargs):
        result = original(tensor, *args, **kwargs)
        if isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result

    return type_


def install():
    from megatron.core.tensor_parallel import random

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.Stream = lambda **options: _Stream()
    torch.cuda.current_stream = _Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.type = _type_as_on_cuda(torch.Tensor.type)
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    # Megatron's tracker of random states then switches the CPU's generator, and warns of that at each use.
    torch.cuda.get_rng_state = torch.get_rng_state
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    random._get_cuda_rng_state = lambda **options: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, **options: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)
