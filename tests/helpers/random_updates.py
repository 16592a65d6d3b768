"""The ways in which random programs update their weights.

Each takes the model, and returns `update(backward)`. That calls `backward()`, which gives the loss.
"""

import torch
from torch import nn


def _trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _stepping(*optimizers, before=lambda: None, after=lambda: None, set_to_none=True):
    def update(backward):
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=set_to_none)
        backward()
        before()
        for optimizer in optimizers:
            optimizer.step()
        after()

    return update


def _adamw(**options):
    return lambda model: _stepping(torch.optim.AdamW(_trainable(model), 1e-2, **options))


def scheduled(model):
    optimizer = torch.optim.SGD(_trainable(model), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    return _stepping(optimizer, after=schedule.step, set_to_none=False)


def clipped(model):
    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        nn.utils.clip_grad_value_(iter(_trainable(model)), 0.01)

    return _stepping(torch.optim.RMSprop(_trainable(model)), before=clip)


def two_optimizers(model):
    parameters = _trainable(model)
    return _stepping(torch.optim.Adagrad(parameters[::2]), torch.optim.Adafactor(parameters[1::2]))


def compiled_optimizer(model):
    optimizer = torch.optim.SGD(_trainable(model), 0.05)
    step = torch.compile(lambda: optimizer.step(), backend="eager")

    def update(backward):
        optimizer.zero_grad()
        backward()
        step()

    return update


def with_closure(model):
    optimizer = torch.optim.LBFGS(_trainable(model), 0.1, max_iter=2)
    return lambda backward: optimizer.step(lambda: (optimizer.zero_grad(), backward())[1])


class Sharpness(torch.optim.SGD):
    """Its `step` takes more than a closure, and runs a backward pass of its own."""

    def step(self, model, *, backward):
        with torch.no_grad():
            model[0].weight += 0.01 * model[0].weight.grad
        self.zero_grad()
        backward()
        return super().step()


def sharpness_aware(model):
    optimizer = Sharpness(_trainable(model), 0.05)
    return lambda backward: (backward(), optimizer.step(model, backward=backward), optimizer.zero_grad())


class Failing(torch.optim.SGD):
    num_calls = 0

    def step(self):
        self.num_calls += 1
        if self.num_calls == 2:
            raise FloatingPointError("the second update fails")
        return super().step()


def failing(model):
    return _stepping(Failing(_trainable(model), 0.05))


def in_backward(model):
    optimizers = {id(parameter): torch.optim.SGD([parameter], 0.05) for parameter in _trainable(model)}

    def apply(parameter):
        optimizers[id(parameter)].step()
        parameter.grad = None

    for parameter in _trainable(model):
        parameter.register_post_accumulate_grad_hook(apply)
    return lambda backward: backward()


def by_hand(model):
    def update(backward):
        model.zero_grad()
        backward()
        for parameter in _trainable(model):
            if parameter.grad is not None:
                parameter.data -= 0.05 * parameter.grad

    return update


def accumulating(model):
    update = _stepping(torch.optim.Adam(_trainable(model)))
    return lambda backward: update(lambda: (backward(), backward()))


def _scaled(**options):
    def make(model):
        optimizer = torch.optim.AdamW(_trainable(model), **options)
        # The first updates overflow, and are skipped.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60)

        def update(backward):
            optimizer.zero_grad()
            backward(lambda loss: scaler.scale(loss * 1024))
            scaler.step(optimizer)
            scaler.update()

        return update

    return make


UPDATES = {
    "adamw": _adamw(),
    "foreach": _adamw(foreach=True),
    "fused": _adamw(fused=True),
    "scheduled": scheduled,
    "clipped": clipped,
    "two optimizers": two_optimizers,
    "compiled optimizer": compiled_optimizer,
    "closure": with_closure,
    "sharpness aware": sharpness_aware,
    "failing": failing,
    "in backward": in_backward,
    "by hand": by_hand,
    "accumulating": accumulating,
    "scaler": _scaled(),
    "fused scaler": _scaled(fused=True),
}
