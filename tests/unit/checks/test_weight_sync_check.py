"""Copies of a model against the versions that its trainer has held."""

import random

import pytest
import torch
from weight_logs import WIDTH, RlJob, llama_weights

from probe.checks.weight_sync import versions
from probe.storage.weights import reader, writer

K = "layers.1.attn.k.weight"
DOWN = ("layers.0.mlp.down.weight", "layers.1.mlp.down.weight")


def as_engine(weights, rank=0, num_ranks=1):
    """As vLLM holds them: in bfloat16, fused, with a prefix, split by rows or columns, and with a padded vocabulary."""
    own = {}
    for name, tensor in weights.items():
        layer = name.split(".")[-2]
        if layer == "embed":
            tensor = torch.cat([tensor, torch.zeros(2, WIDTH)])
        if layer != "norm":
            tensor = tensor.chunk(num_ranks, dim=int(layer in ("o", "down")))[rank]
        fused = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"}.get(layer, layer)
        own.setdefault("model." + name.replace(f".{layer}.", f".{fused}."), []).append(tensor)
    return {name: torch.cat(parts).bfloat16() for name, parts in own.items()}


def with_versions(versions, *, peers=0, **options):
    """A job whose worker runs on these versions, one for each iteration."""
    job = RlJob(**options)
    worker, *others = [job.worker() for _ in range(1 + peers)]
    for version, weights in zip(versions, job.iterations(len(versions)), strict=True):
        worker.use(job.history[version])
        for other in others:
            other.use(weights)
    return job


def with_fault(spoil, at=(3,), convert=dict, **options):
    job = RlJob(**options)
    worker = job.worker()
    for step, weights in enumerate(job.iterations(8)):
        worker.use(convert(weights | (spoil(job.history) if step in at else {})))
    return job


@pytest.mark.parametrize("num_shards", [1, 3])
@pytest.mark.parametrize("convert", [dict, as_engine])
def test_a_healthy_sync_is_told_of_and_no_more(num_shards, convert):
    job = with_fault(lambda history: {}, convert=convert, num_shards=num_shards)
    assert job.warnings() == []
    [told] = job.findings("info")
    assert "followed Policy through 7 syncs, never behind" in told.headline and told.evidence["not_compared"] == {}


@pytest.mark.parametrize("at", [(1,), (3,), (7,), range(3, 8)])
@pytest.mark.parametrize("rate", [1e-2, 1e-6])
def test_a_layer_that_is_left_out_even_if_the_updates_are_far_below_bfloat16s_precision(at, rate):
    job = with_fault(lambda history: {K: history[at[0] - 1][K]}, at, rate=rate)
    [finding] = job.findings("warning")
    assert (finding.kind, finding.step) == ("stale_weights", at[0])
    assert finding.evidence["tensors"] == [{"name": f"Engine.{K}", "stale_by": 1, "holds": None}]
    assert finding.evidence["workers"][0]["pid"] == 101


def test_a_layer_stays_stale_for_longer_than_versions_are_kept(monkeypatch):
    monkeypatch.setattr(versions, "MAX_VERSIONS", 0)
    monkeypatch.setattr(versions, "MIN_VERSIONS", 12)
    job = RlJob()
    worker = job.worker()
    for step, weights in enumerate(job.iterations(40)):
        worker.use(weights | {K: job.history[min(step, 4)][K]})
    assert job.warnings() == [("stale", 5, [f"Engine.{K}"])] and "35 checks" in job.findings("warning")[0].message


def test_a_stale_part_of_a_fused_tensor_is_named():
    [finding] = with_fault(lambda history: {K: history[1][K]}, convert=as_engine, num_shards=2).findings("warning")
    assert "Engine.model.layers.1.attn.qkv.weight is stale by 2 updates" in finding.headline
    assert f"that is the part {K}" in finding.message


def test_a_layer_that_has_never_been_sent():
    own = torch.randn(WIDTH, WIDTH)
    job = with_fault(lambda history: {K: own}, range(8))
    assert job.warnings() == [("unmatched", 0, [f"Engine.{K}"])]
    assert "stays as it is" in job.findings("warning")[0].message


@pytest.mark.parametrize("at", [(3,), range(8)])
@pytest.mark.parametrize("convert", [dict, as_engine])
def test_two_tensors_that_are_swapped(at, convert):
    def swap(history):
        return {DOWN[0]: history[-1][DOWN[1]], DOWN[1]: history[-1][DOWN[0]]}

    [finding] = with_fault(swap, at, convert).findings("warning")
    assert (finding.kind, finding.step) == ("wrong_weights", at[0])
    assert [tensor["holds"] for tensor in finding.evidence["tensors"]] == list(reversed(DOWN))


@pytest.mark.parametrize(
    ("spoil", "cause", "told"),
    [
        (lambda tensor: tensor * 1.01, "unmatched", "matches no version"),
        (torch.zeros_like, "unmatched", "is all zeros"),
        (lambda tensor: tensor / 0, "unmatched", "is not finite"),
        (lambda tensor: tensor.T, "reordered", "another order"),
        (lambda tensor: tensor.roll(WIDTH // 2, 0), "reordered", "another order"),
    ],
)
def test_a_tensor_that_is_spoilt_on_the_way(spoil, cause, told):
    job = with_fault(lambda history: {K: spoil(history[-1][K])})
    assert job.warnings() == [(cause, 3, [f"Engine.{K}"])] and told in job.findings("warning")[0].message


def test_a_trainers_nan_that_arrives_before_its_version_is_logged():
    job = RlJob()
    worker = job.worker()
    for weights in job.iterations(4):
        worker.use(weights)
    job.history[-1] = job.history[-1] | {K: torch.full((WIDTH, WIDTH), torch.nan)}
    worker.use(job.history[-1])
    job.update()
    job.update()
    assert job.warnings() == []


def test_a_wake_up_that_leaves_garbage():
    job = with_fault(lambda history: llama_weights(seed=9) | {"layers.0.norm.weight": torch.rand(WIDTH)})
    assert ("unmatched", 3) in [(cause, step) for cause, step, _ in job.warnings()]


@pytest.mark.parametrize(
    ("versions", "peers", "cause", "step"),
    [
        ([0, 0, 2, 3, 4, 5], 0, "skipped", 1),
        ([0, 1, 1, 3, 4, 5], 0, "skipped", 2),
        ([0, 1, 2, 3, 3], 0, "skipped", 4),
        ([0, 1, 2, 2, 2, 2, 2], 0, "skipped", 3),
        ([0, 1, 2, 2, 3, 4, 5, 6], 0, "skipped", 3),
        ([0, 1, 1, 1, 1, 1, 1], 0, "stalled", 2),
        ([0, 0, 1, 2, 3, 3, 3, 3, 3, 3, 9, 10], 0, "stalled", 5),
        ([0, 1, 2, 0, 4, 5], 0, "restored", 3),
        ([0, 0, 1, 2, 3, 4], 1, "behind peers", 1),
        ([0, 0, 0, 0, 0, 0], 2, "behind peers", 1),
    ],
)
def test_a_worker_that_falls_behind(versions, peers, cause, step):
    assert with_versions(versions, peers=peers).warnings() == [(cause, step, [])]


@pytest.mark.parametrize(
    "versions",
    [
        [0] * 12,
        [max(0, step - 1) for step in range(12)],
        [max(0, step - 3) for step in range(12)],
        [step - step % 2 for step in range(12)],
        [step - step % 10 for step in range(35)],
        [0, 1, 0, 3, 2, 5, 1, 4, 8, 3],
    ],
    ids=["reference", "one behind", "three behind", "every second", "every tenth", "opponent"],
)
def test_a_lag_that_is_meant(versions):
    assert with_versions(versions).warnings() == []


def with_rounds(rounds):
    """Each round is the worker's version, and the trainer's at that time."""
    job = RlJob()
    worker = job.worker()
    for version, trainer_version in rounds:
        while len(job.history) <= trainer_version:
            job.update()
        worker.use(job.history[version])
    job.update()
    return job


@pytest.mark.parametrize("num_updates", [1, 3])
@pytest.mark.parametrize("overtaken", [{0}, {1}, {3}, {3, 4}, {2, 6}, {7}], ids=str)
def test_a_trainer_that_updates_between_a_sync_and_its_rollout(overtaken, num_updates):
    rounds = [(step * num_updates, step * num_updates + (step in overtaken)) for step in range(8)]
    assert with_rounds(rounds).warnings() == []


def rollouts(lengths, overtaken=(), skipped=(), num_updates=1):
    """Rounds, one for each call. In an overtaken rollout, the trainer's next update comes after the first call."""
    for step, length in enumerate(lengths):
        for call in range(length):
            is_overtaken = step in overtaken and call > 0
            yield (step - (step in skipped)) * num_updates, step * num_updates + is_overtaken


@pytest.mark.parametrize("num_updates", [1, 3])
@pytest.mark.parametrize("overtaken", [{0}, {3}, {3, 4}, {2, 6}, {7}], ids=str)
@pytest.mark.parametrize("lengths", [[3] * 8, [3, 2, 5, 9, 2, 4, 6, 3]], ids=["even", "uneven"])
def test_a_trainer_that_updates_during_a_rollout(lengths, overtaken, num_updates):
    assert with_rounds(rollouts(lengths, overtaken, num_updates=num_updates)).warnings() == []


@pytest.mark.parametrize("skipped", range(1, 8))
def test_a_skipped_sync_among_rollouts_of_any_length(skipped):
    assert with_rounds(rollouts([3, 2, 5, 9, 2, 4, 6, 3], skipped={skipped})).warnings() == [("skipped", skipped, [])]


def test_a_skipped_sync_after_many_updates_during_rollouts():
    rounds = rollouts([3] * 70, overtaken=range(2, 60, 4), skipped={65})
    assert with_rounds(rounds).warnings() == [("skipped", 65, [])]


def test_a_skipped_sync_after_an_update_before_a_rollout():
    rounds = [(0, 0), (1, 2), (2, 2), (3, 3), (4, 4), (4, 5), (6, 6), (7, 7)]
    assert with_rounds(rounds).warnings() == [("skipped", 5, [])]


def test_an_update_during_a_rollout_after_a_short_first_sync():
    rounds = [(0, 0), (1, 1), (3, 3), (3, 5), (5, 5), (7, 7), (9, 9), (11, 11)]
    assert with_rounds(rounds).warnings() == []


def test_a_sync_that_lacks_the_last_update():
    assert with_rounds([(0, 0), (3, 3), (6, 6), (8, 9), (12, 12)]).warnings() == [("skipped", 9, [])]


@pytest.mark.parametrize("seed", range(10))
def test_asynchronous_workers_whose_lag_varies(seed):
    chance = random.Random(seed)
    job = RlJob()
    workers = {job.worker(): 0 for _ in range(3)}
    for step, _ in enumerate(job.iterations(30)):
        busy_until_ns = job.now_ns
        for worker, version in workers.items():
            workers[worker] = max(version, step - chance.choice([0, 0, 0, 1, 2]))
            worker.use(job.history[workers[worker]], was_busy_until_ns=busy_until_ns)
    assert job.warnings() == []


def test_loads_that_never_take_effect():
    job = RlJob()
    worker = job.worker()
    for _ in job.iterations(5):
        worker.use(job.history[0], was_loaded=True)
    assert job.warnings() == [("loads without effect", 1, [])]


def test_a_reference_model_and_a_reward_model_beside_workers_of_their_class():
    job = RlJob()
    reference, reward, *workers = [job.worker() for _ in range(4)]
    with_own_head = job.history[0] | {K: torch.randn(WIDTH, WIDTH)}
    for weights in job.iterations(6):
        reference.use(job.history[0], caller="score")
        reward.use(with_own_head, caller="reward")
        for worker in workers:
            worker.use(weights)
    assert job.warnings() == []


@pytest.mark.parametrize("rule", ["hard", "average", "average after a warm-up"])
def test_a_target_network_in_the_trainers_process(rule):
    job = RlJob()
    [trainer] = job.trainers
    trainer_model, target = trainer._model, job.history[0]
    for step, weights in enumerate(job.iterations(30)):
        if (rule == "hard" and step in (1, 9, 25)) or (rule.endswith("warm-up") and step < 5):
            target = weights
        elif rule != "hard":
            target = {name: tensor.lerp(weights[name], 0.1) for name, tensor in target.items()}
        trainer._model, trainer._layout = "Policy#2", None
        trainer.use(target)
        trainer._model, trainer._layout = trainer_model, None
    assert job.findings("warning", "info") == []


@pytest.mark.parametrize(("world_size", "size"), [(2, 2), (4, 2), (4, 4), (2, 1)])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_engine_that_is_split_otherwise_than_the_trainer(world_size, size, is_faulty):
    job = RlJob(num_shards=3)
    ranks = [job.worker(group="engine", rank=rank, world_size=world_size) for rank in range(world_size)]
    for step, weights in enumerate(job.iterations(6)):
        for rank, worker in enumerate(ranks):
            is_stale = is_faulty and (rank, step) == (1, 3)
            sent = weights | {DOWN[0]: job.history[step - is_stale][DOWN[0]]}
            worker.use(as_engine(sent, rank % size, size))
    assert job.findings("info")[0].evidence["not_compared"] == {}
    found = [(own.step, own.where, [w["rank"] for w in own.evidence["workers"]]) for own in job.findings("warning")]
    assert found == ([(3, f"Engine.model.{DOWN[0]}", [1])] if is_faulty else [])


def test_names_that_have_nothing_in_common_and_a_trainer_that_fuses():
    fused = {f"w{index}": tensor.float() for index, tensor in enumerate(as_engine(llama_weights()).values())}
    job = RlJob(fused)
    worker = job.worker()
    for step, weights in enumerate(job.iterations(6)):
        own = {f"other.{name}_weight": tensor for name, tensor in weights.items() if name != "w2"}
        parts = job.history[step - (step == 4)]["w2"].chunk(3)
        worker.use(own | {f"attention.{name}.weight": part for name, part in zip("qkv", parts, strict=True)})
    assert job.warnings() == [("stale", 4, ["Engine." + " + ".join(f"attention.{name}.weight" for name in "qkv")])]


def test_it_says_which_tensors_it_could_not_compare():
    def converted(weights):
        changed = {K: weights[K].to(torch.float8_e4m3fn), DOWN[0]: weights[DOWN[0]] + 1}
        return weights | changed | {"scale": torch.rand(3), DOWN[1]: weights[DOWN[1]].T}

    job = with_fault(lambda history: {}, convert=converted)
    assert job.warnings() == []
    assert set(job.findings("info")[0].evidence["not_compared"]) == {f"Engine.{K}", f"Engine.{DOWN[0]}", "Engine.scale"}


def test_a_copy_in_float16_is_not_checked():
    job = with_fault(lambda history: {}, convert=lambda weights: {name: own.half() for name, own in weights.items()})
    [told] = job.findings("warning", "info")
    assert told.severity == "info" and "is not checked" in told.headline and "float16" in told.message


def test_a_transport_that_rounds_between_two_float32_models():
    start = {name: tensor.bfloat16().float() for name, tensor in llama_weights().items()}
    job = with_fault(
        lambda history: {},
        convert=lambda weights: {name: tensor.bfloat16().float() for name, tensor in weights.items()},
        weights=start,
        rate=1e-4,
    )
    assert job.warnings() == []


def test_an_adapter_that_is_merged_before_it_is_sent():
    weights = llama_weights()
    weights[K.replace(".weight", ".base_layer.weight")] = weights.pop(K)
    adapter = K.replace(".weight", ".lora_B.default.weight")
    job = RlJob(
        weights | {adapter: torch.zeros(WIDTH, WIDTH)}, is_trained=lambda name: "lora" in name or "embed" in name
    )
    worker = job.worker()
    for sent in map(dict, job.iterations(6)):
        sent[K] = sent.pop(K.replace(".weight", ".base_layer.weight")) + sent.pop(adapter)
        worker.use(sent)
    assert job.warnings() == [] and "adapter" in job.findings("info")[0].evidence["not_compared"][f"Engine.{K}"]


def test_versions_that_the_trainer_has_not_logged_are_unknown_and_no_fault():
    job = with_versions(list(range(12)), logs_every=3, rate=1e-3)
    assert job.warnings() == [] and job.findings("info")[0].evidence["num_unknown"] > 0


def test_a_critic_that_began_with_the_same_weights_is_not_taken_for_the_policy():
    job = RlJob()
    critic = RlJob(rate=0.1)
    critic.path = job.path
    critic.trainers = [job.worker("Critic", is_trainer=True)]
    critic._log_version()
    worker = job.worker()
    for weights in job.iterations(6):
        worker.use(weights)
        critic.now_ns = job.tick()
        critic.update()
    [told] = job.findings("warning", "info")
    assert (told.evidence["trained_model"], told.evidence["num_syncs"]) == ("Policy", 5)


def test_the_timeline_and_the_rule_options():
    job = with_versions([0, 1, 2, 2, 4])
    rows = job.open().sql("SELECT version, trainer_step, lag FROM weight_versions WHERE role = 'copy'").to_pylist()
    assert [tuple(row.values()) for row in rows] == [(0, 0, 0), (1, 1, 0), (2, 2, 0), (2, 3, 1), (4, 4, 0)]
    kinds = {own.kind: own.severity for own in job.open(as_errors="stale_weights").findings}
    assert kinds["stale_weights"] == "error"
    assert "stale_weights" not in [own.kind for own in job.open(silence="stale_weights:Engine").findings]


@pytest.mark.parametrize("junk", [b"\x00garbage\n", b'{"kind": "use", "time_ns": 1}\n', b"[" * 5000 + b"\n"])
def test_a_damaged_line_is_told_of_and_the_rest_is_judged(junk):
    job = with_versions([0, 1, 2, 2, 4])
    for path in job.path.glob("weights/*/*.jsonl"):
        path.write_bytes(b'{"kind": "of a later version"}\n' + junk + path.read_bytes() + b'{"kind": "us')
    assert [own.kind for own in job.findings("warning")] == ["stale_weights", "missing_records", "missing_records"]


@pytest.mark.parametrize(
    ("damage", "told"), [("cut", "is cut short"), ("missing", "does not exist"), ("two missing", "does not exist")]
)
def test_a_log_that_has_lost_lines_in_its_middle_is_told_of(monkeypatch, damage, told):
    for module in (reader, writer):
        monkeypatch.setattr(module, "CHUNK_BYTES", 3000)
    job = with_versions(range(10))
    assert not job.warnings()
    for path in job.path.glob("weights/*/000001.jsonl"):
        if damage == "cut":
            path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
        else:
            path.unlink()
        if damage == "two missing":
            path.with_stem("000002").unlink()
    found = job.findings("warning", "error")
    assert len(found) == 2 and all(f"000001.jsonl {told}" in own.message for own in found)
