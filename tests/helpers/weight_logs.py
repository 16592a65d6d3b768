"""Writes the weight logs of an RL job from real tensors, with no processes. Each entry comes a second after the last.

job = RlJob()
worker = job.worker()
for weights in job.iterations(4):
    worker.use(weights)
assert not job.warnings()
"""

import itertools

import torch
from run_builder import RunBuilder

import probe
from probe.checks.weight_sync.judge import WeightSync
from probe.storage.remote.stores import Folder
from probe.storage.weights import entries
from probe.storage.weights.writer import WeightLog
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.weights import log_probs
from probe.worker_hooks.torch.weights.pieces import Piece
from probe.worker_hooks.torch.weights.snapshots import Snapshot, layout_entry

WIDTH = 16
_READER = TorchReader()


def llama_weights(num_layers=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights = {"embed.weight": torch.randn(30, WIDTH, generator=generator)}
    for layer in range(num_layers):
        weights[f"layers.{layer}.norm.weight"] = torch.ones(WIDTH)
        for name in ("attn.q", "attn.k", "attn.v", "attn.o", "mlp.gate", "mlp.up", "mlp.down"):
            weights[f"layers.{layer}.{name}.weight"] = torch.randn(WIDTH, WIDTH, generator=generator)
    return weights


class Process:
    def __init__(self, job, model, **holder):
        self._job = job
        self._model = model
        self._log = WeightLog(Folder(job.path))
        self._layout = self._values = None
        self._calls = itertools.count()
        self.pid = next(job.pids)
        self.add(entries.Holder(time_ns=0, host="host", pid=self.pid, started_ns=0, **holder))

    def add(self, entry):
        self._log.add(entry)

    def use(self, weights, *, caller="generate", **fields):
        time_ns = self._job.tick()
        values = self._read(_pieces(weights), time_ns)
        is_new, self._values = values != self._values, values
        use = {"model": self._model, "call": next(self._calls), "caller": caller, "values": values if is_new else None}
        self.add(entries.Use(time_ns=time_ns, **use, **fields))

    def hold(self, pieces, number, time_ns):
        values = self._read(pieces, time_ns)
        self.add(entries.Version(time_ns=time_ns, model=self._model, number=number, step=number, values=values))

    def log_probs(self, trainer, rollout):
        self.add(log_probs.entry(log_probs.summary(trainer, rollout, None).tolist(), self._job.tick(), "train.py:7"))

    def _read(self, pieces, time_ns):
        snapshot = Snapshot(pieces, _READER)
        if snapshot.descriptions != self._layout:
            self._layout, self._values = snapshot.descriptions, None
            self.add(layout_entry(self._model, snapshot.descriptions, time_ns))
        return snapshot.values()


class RlJob:
    """Its trainer has `num_shards` ranks. `history` has its weights by version."""

    def __init__(self, weights=None, *, rate=1e-2, num_shards=1, is_trained=lambda name: True, logs_every=1):
        built = RunBuilder(num_ranks=1)
        built.ranks[0].end_step()
        self.path = built.open().path
        self.pids = itertools.count(100)
        self.now_ns = 10**9
        self.history = [weights or llama_weights()]
        self._rate = rate
        self._is_trained = is_trained
        self._logs_every = logs_every
        self._generator = torch.Generator().manual_seed(1)
        holder = {"attempt": 0, "world": "default", "is_trainer": True, "world_size": num_shards}
        group = "trainer" if num_shards > 1 else None
        self.trainers = [Process(self, "Policy", rank=rank, group=group, **holder) for rank in range(num_shards)]
        self._log_version()

    def tick(self):
        self.now_ns += 10**9
        return self.now_ns

    def worker(self, model="Engine", actor="Rollout", **holder):
        return Process(self, model, actor=actor, **holder)

    def update(self):
        weights = dict(self.history[-1])
        for name in filter(self._is_trained, weights):
            weights[name] = weights[name] + self._rate * torch.randn(weights[name].shape, generator=self._generator)
        self.history.append(weights)
        self._log_version()

    def iterations(self, count, updates=1):
        """Yields the trainer's weights before each iteration's updates."""
        for _ in range(count):
            yield self.history[-1]
            for _ in range(updates):
                self.update()

    def open(self, **options):
        return probe.open(self.path, **options)

    def findings(self, *severities):
        found = WeightSync().final(self.open()._stored, [])
        assert not [finding for finding in found if finding.kind == "check_failed"], found[0].evidence
        return [finding for finding in found if finding.severity in severities]

    def warnings(self):
        """As (cause, step, names)."""
        found = self.findings("warning", "error")
        return [(own.evidence.get("cause"), own.step, own.evidence.get("names")) for own in found]

    def _log_version(self):
        number = len(self.history) - 1
        time_ns = self.tick()
        if number % self._logs_every:
            return
        for rank, trainer in enumerate(self.trainers):
            pieces = [piece._replace(is_trainable=self._is_trained(piece.name)) for piece in _pieces(self.history[-1])]
            if len(self.trainers) > 1:
                pieces = [_shard(piece, rank, len(self.trainers)) for piece in pieces]
            trainer.hold(pieces, number, time_ns)


def _pieces(weights):
    return [Piece(name, tensor, tuple(tensor.shape), False) for name, tensor in weights.items()]


def _shard(piece, rank, count):
    part = piece.tensor.flatten().tensor_split(count)[rank]
    return piece._replace(tensor=part, shard=str(rank), has_positions=False)
