"""Writes small msprobe dumps from their format."""

import json


def tensor(low=-1.0, high=None, dtype="torch.float32", shape=(4, 8), **more):
    high = low + 2 if high is None else high
    statistics = {"Max": high, "Min": low, "Mean": (low + high) / 2, "Norm": 3 * max(abs(low), abs(high))}
    return {"type": "torch.Tensor", "dtype": dtype, "shape": list(shape), **statistics, "requires_grad": True} | more


def call(inputs, outputs, **kwargs):
    return {"input_args": inputs, "input_kwargs": kwargs, "output": outputs}


def write(folder, data, *, step=0, rank=0, level="L1", task="statistics", stacks=None):
    own = folder / f"step{step}/rank{rank}"
    own.mkdir(parents=True)
    (own / "dump.json").write_text(json.dumps({"task": task, "level": level, "data": data}))
    (own / "stack.json").write_text(json.dumps(stacks or {}))
    return own


def ending_in(value):
    loss = tensor(value, shape=())
    return {
        "Functional.mse_loss.0.forward": call([tensor(value)], [loss]),
        "Functional.mse_loss.0.backward": {"input": [tensor(1, 1, shape=())], "output": [tensor(value)]},
    }
