"""Plants a fault in one module of a job. It is written `kind:rank:step:module`, and steps count from 0."""

import os

import torch
from torch.distributed.tensor import DTensor


class _SpoilGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, sign):
        context.save_for_backward(sign)
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].sqrt(), None


class Fault:
    """Of the kind `forward` or `backward`, the module makes NaN in that pass. `drift` writes to its weight."""

    def __init__(self, text):
        self.kind, rank, step, self._name = text.split(":")
        self._is_here = int(rank) == int(os.environ["RANK"])
        self._step = int(step)
        # A tensor, so that compiled code is the same in every step and on every rank.
        self._sign = torch.ones(())

    def plant(self, model):
        modules = {name.replace("._fsdp_wrapped_module", ""): module for name, module in model.named_modules()}
        (self._module,) = (module for name, module in modules.items() if f".{name}".endswith(f".{self._name}"))
        forward = self._module.forward
        if self.kind == "forward":
            self._module.forward = lambda *args: forward(*args) * self._sign.sqrt()
        if self.kind == "backward":
            self._module.forward = lambda hidden: forward(_SpoilGradient.apply(hidden, self._sign))

    def begin_step(self, step):
        is_due = self._is_here and step == self._step
        self._sign.fill_(-1 if is_due else 1)
        if is_due and self.kind == "drift":
            weight = self._module.weight.data
            if isinstance(weight, DTensor):
                weight = weight.to_local()
            weight.view(-1)[0] += 0.01
