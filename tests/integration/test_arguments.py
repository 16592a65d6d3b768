"""Every kind of argument and tensor is recorded, or marked as unread with the reason."""

import collections
import dataclasses
import json
import zlib

import numpy as np
import pytest
import torch
from jobs import column, rows
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import probe


class Sink(nn.Module):
    def forward(self, *args, **kwargs):
        return None


@dataclasses.dataclass
class Sample:
    features: torch.Tensor
    weight: float


Pair = collections.namedtuple("Pair", "left right")


def arguments_of(run):
    return json.loads(column(run, "SELECT arguments FROM calls WHERE name = 'Sink'")[0])


def test_nested_containers_give_each_tensor_a_slot(record):
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    x = torch.ones(2)
    nested = [x, (x, {"a": x})], Pair(x, 1), Sample(x, 0.5), CausalLMOutput(logits=x), BatchEncoding({"ids": x})
    run = record(lambda: Sink()(*nested, mask=np.arange(3)))
    slots = ["0.0", "0.1.0", "0.1.1.a", "1.left", "2.features", "3.logits", "4.ids", "mask"]
    assert column(run, "SELECT slot FROM records ORDER BY seq") == slots
    assert rows(run, "SELECT dtype, max FROM records WHERE slot = 'mask'") == [("int64", 2.0)]
    assert arguments_of(run)["args"][2] == {"features": {"$": "tensor"}, "weight": 0.5}


def test_other_values_are_described(record):
    described = [
        (1, 1),
        (1.0, 1.0),
        (True, True),
        (None, None),
        ('a "quoted"\n\ud800', 'a "quoted"\n\ud800'),
        (float("-inf"), {"$": "float", "value": "-inf"}),
        (2j, {"$": "complex", "value": "2j"}),
        (slice(1, None, 2), {"$": "slice", "value": [1, None, 2]}),
        (..., {"$": "ellipsis"}),
        (torch.Size([2, 3]), {"$": "size", "value": [2, 3]}),
        (torch.float16, {"$": "dtype", "value": "float16"}),
        (torch.device("cpu"), {"$": "device", "value": "cpu"}),
        (torch.channels_last, {"$": "memory_format", "value": "channels_last"}),
        (np.float32(1.5), {"$": "numpy.float32", "value": "1.5"}),
        (object(), {"$": "object", "value": "object"}),
    ]
    run = record(lambda: Sink()(*(value for value, _ in described)))
    assert json.dumps(arguments_of(run)["args"]) == json.dumps([text for _, text in described])


def test_cycles_depth_and_length_are_cut_and_marked(record):
    cycle, deep, wide = [], torch.ones(1), [0]
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    for _ in range(7):
        wide = [wide] * 100
    text = json.dumps(arguments_of(record(lambda: Sink()(cycle, deep, wide))))
    assert all(f'{{"$": "cut", "value": "{why}"}}' in text for why in ("cycle", "depth", "length"))
    assert len(text) < 1_000_000


def test_lazy_containers_are_not_consumed(record):
    class Loading(collections.abc.Mapping):
        __iter__ = __len__ = __getitem__ = lambda *args: pytest.fail("it was read")

    numbers = iter(range(3))
    record(lambda: Sink()(numbers, Loading()))
    assert list(numbers) == [0, 1, 2]


class Tagged(torch.Tensor):
    pass


def freed(tensor):
    view = tensor[1:]
    tensor.untyped_storage().resize_(0)
    return view


def shrunk(tensor):
    tensor.untyped_storage().resize_(4)
    return tensor


VALUES = torch.tensor([[0.0, -2.0], [4.0, 0.0]])
READABLE = {
    "bool": (lambda: VALUES > 0, "bool", [2, 2], 0, 1),
    "complex": (lambda: torch.complex(VALUES, 2 * VALUES), "complex64", [2, 2], -4, 8),
    "conjugate": (lambda: torch.complex(VALUES, 2 * VALUES).conj(), "complex64", [2, 2], -8, 4),
    "negated view": (lambda: torch._neg_view(VALUES), "float32", [2, 2], -4, 2),
    "float8": (lambda: VALUES.to(torch.float8_e4m3fn), "float8_e4m3fn", [2, 2], -2, 4),
    "sparse coo": (lambda: VALUES.abs().to_sparse(), "float32", [2, 2], 0, 4),
    "sparse csr": (lambda: VALUES.to_sparse_csr(), "float32", [2, 2], -2, 4),
    "quantized": (lambda: torch.quantize_per_tensor(VALUES, 0.5, 0, torch.qint8), "qint8", [2, 2], -2, 4),
    "mkldnn": (lambda: VALUES.to_mkldnn(), "float32", [2, 2], -2, 4),
    "0-d": (lambda: torch.tensor(3), "int64", [], 3, 3),
    "empty": (lambda: torch.ones(0, 3), "float32", [0, 3], None, None),
    "expanded": (lambda: torch.ones(1).expand(3, 4), "float32", [3, 4], 1, 1),
    "nested": (lambda: torch.nested.nested_tensor([VALUES[0], VALUES[1, :1]]), "float32", [3], -2, 4),
    "jagged": (lambda: torch.nested.nested_tensor([VALUES, VALUES[:1]], layout=torch.jagged), "float32", [3, 2], -2, 4),
    "subclass": (lambda: VALUES.as_subclass(Tagged), "float32", [2, 2], -2, 4),
}
UNREADABLE = {
    "meta tensor": lambda: torch.ones(2, device="meta"),
    "fake tensor": lambda: FakeTensorMode().from_tensor(torch.ones(2)),
    "freed storage": lambda: freed(torch.ones(100_000)),
    "freed storage, in part": lambda: shrunk(torch.ones(10_000_000)),
    "lazy parameter": nn.UninitializedParameter,
    "dtype uint4": lambda: torch.empty(2, dtype=torch.uint4),
    "tensor subclass TwoTensor": lambda: __import__("torch.testing._internal.two_tensor", fromlist=["_"]).TwoTensor(
        VALUES, VALUES
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", READABLE)
def test_unusual_tensors_are_read_and_saved(record, kind):
    make, *expected = READABLE[kind]
    tensor = make()
    run = record(lambda: Sink()(tensor), task="tensor")
    assert rows(run, "SELECT dtype, shape, min, max FROM records") == [tuple(expected)]
    assert list(run.tensor("Sink").shape) == expected[1]


@pytest.mark.parametrize("reason", UNREADABLE)
def test_what_cannot_be_read_says_why(record, reason):
    tensor = UNREADABLE[reason]()
    run = record(lambda: Sink()(tensor), task="tensor")
    assert rows(run, "SELECT unread, hash, min, num_nan FROM records") == [(reason.partition(",")[0], None, None, None)]


def test_crc32_is_that_of_the_bytes_in_row_major_order(record):
    tensor = torch.randn(3, 5).T
    run = record(lambda: Sink()(tensor), crc32=True)
    assert column(run, "SELECT crc32 FROM records") == [zlib.crc32(tensor.contiguous().numpy().tobytes())]


def test_saving_leaves_the_storage_resizable(record):
    tensor = torch.ones(4)
    record(lambda: Sink()(tensor), task="tensor", crc32=True)
    assert tensor.untyped_storage().resizable()


def test_the_native_path_writes_what_the_python_path_does(record, monkeypatch):
    from jobs import llama

    def train():
        model = llama(num_hidden_layers=1)
        tokens = torch.randint(0, 64, (2, 8))
        with torch.autocast("cpu", torch.bfloat16):
            model(input_ids=tokens, labels=tokens).loss.backward()
        torch.optim.AdamW(model.parameters()).step()

    train()  # whatever libraries do only once must not be in just one of the tables
    tables = []
    for _ in range(2):
        tables.append(record(train, level="op").sql("SELECT * EXCLUDE (seq, call, storage) FROM records ORDER BY seq"))
        monkeypatch.setattr("probe.worker_hooks.kernels.bind_writers", lambda *state: None)
    assert tables[0].num_rows > 1000 and tables[0].equals(tables[1])


def test_a_device_whose_package_is_missing(new_folder):
    with pytest.raises(probe.ProbeError, match=r"^torch_npu is not installed.*pip install 'rankprobe\[npu\]'$"):
        probe.ray.launch(print, 2, output=new_folder(), device="npu")
