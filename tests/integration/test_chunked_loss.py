"""A loss in chunks runs the head's backward passes itself, and hands their result to the body in a custom function."""

import pytest
import torch
from fault_injection import Spoil
from jobs import batch, only_error, seeded
from torch import nn


class HandOver(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, gradient, loss):
        context.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(context, _):
        return context.saved_tensors[0], None, None


class Head(nn.Linear):
    is_faulty = False

    def forward(self, hidden):
        if self.is_faulty:
            hidden = hidden + (hidden * 0).sqrt()
        return super().forward(hidden)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.head = Head(8, 4)

    def forward(self, x):
        return self.layers(x)


def train(fault):
    model = seeded(Decoder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(3):
        model.head.is_faulty = fault == "head" and step == 2
        optimizer.zero_grad()
        hidden = model(batch(step))
        chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(2)]
        total = torch.zeros(())
        for chunk in chunks:
            loss = model.head(chunk).square().mean()
            loss.backward()
            total += loss.detach()
        if fault == "loss code" and step == 2:
            hidden = Spoil.apply(hidden, None, torch.nan)
        HandOver.apply(hidden, torch.cat([chunk.grad for chunk in chunks]), total).backward()
        optimizer.step()


@pytest.mark.parametrize("level", ["auto", "module"])
def test_a_nan_from_the_heads_backward_is_not_blamed_on_the_hand_over(record, level):
    error = only_error(record(lambda: train("head"), level=level))
    assert (error.kind, error.step) == ("overflow", 2)
    assert "backward of SqrtBackward0, Decoder.head" in error.headline


def test_a_custom_function_in_the_loss_code_is_still_blamed_for_its_own_nan(record):
    error = only_error(record(lambda: train("loss code"), level="auto"))
    assert (error.kind, error.step, error.evidence["replay"]["operator"]) == ("overflow", 2, "Spoil")
