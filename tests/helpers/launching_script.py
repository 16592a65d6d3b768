"""A script whose own classes and functions are pickled by the ranks. It launches itself, with a folder to write to."""

import collections
import dataclasses
import enum
import functools
import pickle
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import probe

OFFSET = 10
LOCK = threading.Lock()
Pair = collections.namedtuple("Pair", "index square")


class Mode(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class Settings:
    width: int = 4
    mode: Mode = Mode.TRAIN


@functools.cache
def square(number):
    return number * number


def activation(x):
    return x.tanh()


class Net(nn.Module):
    class Block(nn.Linear):
        pass

    def __init__(self, settings):
        super().__init__()
        self.settings = settings
        self.block = self.Block(settings.width, 1)
        self.activation = activation

    def forward(self, x):
        return self.activation(self.block(x))


class Squares(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Pair(index + OFFSET, square(index))


def collate(pairs):
    return pairs


def only_for_the_launcher():
    return LOCK


def train(folder, context):
    torch.manual_seed(0)
    model = Net(Settings())
    model(torch.ones(4)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.save(model, folder / "model.pt")
    assert type(torch.load(folder / "model.pt", weights_only=False)) is Net
    loader = DataLoader(Squares(), 2, num_workers=1, collate_fn=collate, multiprocessing_context=context)
    pairs = [pair for batch in loader for pair in batch]
    assert pairs == [(10, 0), (11, 1), (12, 4), (13, 9)] and type(pairs[0]) is Pair
    with pytest.raises(probe.ProbeError, match=r"not sent to the ranks.*lock.*Define it in a module"):
        pickle.loads(b"c__main__\nonly_for_the_launcher\n.")
    return model


def main(folder, context):
    original_forward = Net.forward
    (returned,) = probe.ray.launch(train, 1, args=(folder, context), output=folder / "run").results
    loaded = torch.load(folder / "model.pt", weights_only=False)
    for model in (returned, loaded):
        assert (type(model), type(model.block), model.activation) == (Net, Net.Block, activation)
        assert model.settings == Settings()
    assert torch.equal(loaded(torch.ones(4)), returned(torch.ones(4)))
    assert Net.forward is original_forward


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
    print("all is as under torchrun")
