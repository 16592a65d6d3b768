"""The rows of a data-parallel training job, written with `RunBuilder`, into which a test can put faults.

    job = Training(num_ranks=3)
    job.train(2)
    job.step({1: {"fc1.output": NAN}})

The model is `Net`, with the layers `fc1`, `act` and `fc2`. The first and the last have a weight. A fault changes the
statistics of one tensor on one rank, and whatever is computed from that tensor follows: it gets other bits, takes
over its size, and is NaN after a NaN or a +Inf. A -Inf goes no further, like that of a mask.

The tensors are `input`, `loss` and `all_reduce.output`; each layer's `output` and `grad_input`; each weight's
`parameter`, `local_grad`, `grad`, `updated` and `state`, as in `fc1.grad`; and each buffer's, as in `mask.buffer`.
Beside them, a rank's faults may hold its `lr`, its `loss_scale`, and `skips=True` to leave out its update.
"""

import dataclasses
import statistics

from run_builder import RunBuilder, Tensor

from probe.storage import events
from probe.storage.signals import SIGNALS

NAN = {"num_nan": 1}
INF = {"num_pos_inf": 1}
MASK = {"num_neg_inf": 16}
OTHER_BITS = {"bits": "other"}
# For `updated`: the update leaves the weight as it was.
UNCHANGED = "unchanged"

LAYERS = ("fc1", "act", "fc2")
WEIGHTS = {"fc1": "Net.fc1.weight", "fc2": "Net.fc2.weight"}
_MODULE_SIGNALS = [signal for signal in SIGNALS if signal != "operators"]
_UPDATE_SIGNALS = ("gradients", "weights", "optimizer_state", "buffers")


class Training(RunBuilder):
    """Without `ddp`, nothing declares the replicas or reduces the gradients. `buffers` are tensors by name."""

    def __init__(self, num_ranks=1, *, ddp=True, dtype="float32", buffers=None, coverage=True, **config):
        super().__init__(num_ranks, **config)
        self._is_ddp = ddp and num_ranks > 1
        self._has_coverage = coverage
        self._replicas = [_Replica(rank, dtype, buffers or {}) for rank in self.ranks]
        if self._is_ddp:
            for rank in self.ranks:
                rank.event(events.ReplicaDeclaration(tuple(range(num_ranks)), tuple(WEIGHTS.values())))

    def on_all_ranks(self, faults):
        return {rank.number: faults for rank in self.ranks}

    def train(self, num_steps, faults=None, **options):
        for _ in range(num_steps):
            self.step(faults, **options)

    def step(self, faults=None, *, loss_scale=None, pause_update=False):
        """Add one step to every rank.

        Args:
            faults: by rank, and then by tensor, the fields of `Tensor` to change.
            loss_scale: that of a scaler, which skips the update if a gradient is not finite.
            pause_update: record nothing of the update, as under `probe.pause()`.
        """
        for replica in self._replicas:
            replica.faults = {"loss_scale": loss_scale} | (faults or {}).get(replica.rank.number, {})
            replica.backward(replica.forward())
        if self._is_ddp:
            buckets = [replica.bucket() for replica in self._replicas]
            for replica in self._replicas:
                replica.all_reduce(buckets)
        signals = [signal for signal in _MODULE_SIGNALS if not (pause_update and signal in _UPDATE_SIGNALS)]
        for replica in self._replicas:
            ended_by = "update" if pause_update else replica.update()
            replica.rank.time_s += 1
            replica.rank.end_step(ended_by, signals if self._has_coverage else None)


def _is_broken(tensor):
    return bool(tensor.num_nan or tensor.num_pos_inf)


class _Replica:
    """One rank's copy of the model and of its optimizer."""

    def __init__(self, rank, dtype, buffers):
        self.rank = rank
        self.faults = {}
        self._dtype = dtype
        self._buffers = dict(buffers)
        self._weights = {layer: Tensor(name) for layer, name in WEIGHTS.items()}
        self._states = {layer: Tensor("zeros") for layer in WEIGHTS}
        self._gradients = {}
        self._calls = {}
        rank.add_module("Net")
        for layer in LAYERS:
            rank.add_module(f"Net.{layer}", ["weight"] if layer in WEIGHTS else [])
        rank.event(events.Trainable(frozenset(WEIGHTS.values())))

    def forward(self):
        rank = self.rank
        for layer in WEIGHTS:
            self._weights[layer] = self._with_fault(f"{layer}.parameter", self._weights[layer])
        if not self._calls:
            with rank.call("sweep", "first sight") as call:
                self._record_weights(call, "initial", self._weights)
                self._record_buffers(call)
        value = self._with_fault("input", Tensor(f"batch {rank.step} of rank {rank.number}", dtype=self._dtype))
        with rank.call("module", "Net", source="train.py:10") as self._calls["Net"]:
            rank.record(self._calls["Net"], "input", value)
            for layer in LAYERS:
                weights = [self._weights[layer]] if layer in WEIGHTS else []
                output = self._compute(f"{layer}.output", value, *weights)
                self._calls[layer] = rank.forward(f"Net.{layer}", value, output)
                value = output
            rank.record(self._calls["Net"], "output", value)
        return value

    def backward(self, output):
        rank = self.rank
        with rank.call("backward", "backward", "backward", source="train.py:11") as call:
            scaled = dataclasses.replace(output, size=output.size * (self.faults["loss_scale"] or 1))
            loss = self._compute("loss", scaled, shape=())
            rank.record(call, "loss", loss)
            gradient = self._compute("Net.grad_output", scaled, loss)
            rank.record(self._calls["Net"], "grad_output", gradient, phase="backward")
            for layer in reversed(LAYERS):
                rank.record(self._calls[layer], "grad_output", gradient, phase="backward")
                if layer in WEIGHTS:
                    self._gradients[layer] = self._compute(f"{layer}.local_grad", gradient, dtype="float32")
                    rank.record_parameter({"phase": "backward"}, "local_grad", WEIGHTS[layer], self._gradients[layer])
                if layer != LAYERS[0]:
                    gradient = self._compute(f"{layer}.grad_input", gradient)
                    rank.record(self._calls[layer], "grad_input", gradient, phase="backward")

    def bucket(self):
        return self._compute("all_reduce.input", *self._gradients.values())

    def all_reduce(self, buckets):
        size = statistics.mean(bucket.size for bucket in buckets)
        result = self._compute("all_reduce.output", *buckets, size=size)
        own = buckets[self.rank.number]
        self.rank.collective("all_reduce", own, result, numel=own.numel, phase="backward", source="train.py:11")
        self._gradients = {layer: self._compute(f"{layer}.reduced", result) for layer in WEIGHTS}

    def update(self):
        """Returns how the step ends."""
        scale = self.faults["loss_scale"]
        lr = self.faults.get("lr", 0.1)
        gradients = {}
        for layer, gradient in self._gradients.items():
            unscaled = dataclasses.replace(gradient, size=gradient.size / (scale or 1))
            gradients[layer] = self._with_fault(f"{layer}.grad", unscaled)
        if self.faults.get("skips"):
            return "discard"
        kind = "skip" if scale and any(map(_is_broken, gradients.values())) else "update"
        with self.rank.call(kind, "SGD.step", "optimizer", source="train.py:12", arguments=[{"lr": lr}]) as call:
            if scale:
                self.rank.record(call, "loss_scale", Tensor(f"scale {scale}", scale, shape=()))
            self._record_weights(call, "parameter", self._weights)
            self._record_weights(call, "grad", gradients)
            if kind == "update":
                self._apply(gradients, Tensor(f"lr {lr} at scale {scale}"))
                self._record_weights(call, "updated", self._weights)
                self._record_weights(call, "state", self._states, slot="momentum_buffer")
            self._record_buffers(call)
        return kind

    def _apply(self, gradients, settings):
        for layer, gradient in gradients.items():
            self._states[layer] = self._compute(f"{layer}.state", self._states[layer], gradient)
            weight = self._weights[layer]
            if self.faults.get(f"{layer}.updated") != UNCHANGED:
                self._weights[layer] = self._compute(f"{layer}.updated", weight, gradient, settings)

    def _record_weights(self, call, role, tensors, **columns):
        for layer, name in WEIGHTS.items():
            self.rank.record_parameter(call, role, name, tensors[layer], **columns)

    def _record_buffers(self, call):
        for name in self._buffers:
            if call["kind"] != "sweep":
                self._buffers[name] = self._with_fault(f"{name}.buffer", self._buffers[name])
            self.rank.record_parameter(call, "buffer", f"Net.{name}", self._buffers[name])

    def _compute(self, name, *inputs, **fields):
        """A tensor that is like the first input, and whose bits depend on all of them."""
        bits = f"{name} of {[tensor.hash for tensor in inputs]}"
        result = Tensor(bits, **{"size": inputs[0].size, "dtype": inputs[0].dtype} | fields)
        if any(map(_is_broken, inputs)):
            result = dataclasses.replace(result, num_nan=result.numel)
        return self._with_fault(name, result)

    def _with_fault(self, name, tensor):
        if name not in self.faults:
            return tensor
        changes = self.faults[name]
        return dataclasses.replace(tensor, **changes | {"bits": f"{tensor.bits} with {changes}"})
