"""Seeded random training programs, which note all that a job could tell probe's presence by."""

import contextlib
import gc
import hashlib
import random
import re
import warnings
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from random_extras import INTERLUDES, SURROUNDINGS, ones
from random_models import LAYERS, PLAIN_LAYERS, WIDTH, build
from random_updates import UPDATES
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map

NUM_STEPS = 4
TRACERS = {
    "jit.trace": lambda model: torch.jit.trace(model, ones()),
    "jit.script": torch.jit.script,
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (ones(),)).run_decompositions().module(),
}
COMPILERS = ("compile", "compile fullgraph", "compile one layer", "compiled autograd")
# They count the work of all threads, or keep a compiler from running.
_OBSERVERS = {"profiler", "dispatch_mode", "function_mode", "global_hooks", "saved_tensor_hooks", "anomaly_mode"}
_SEE_A_REPLAY = {"function_mode", "global_hooks", "module_hooks", "saved_tensor_hooks"}
_BAD_STEPS = {"drop_a_bad_batch", "drop_a_bad_gradient"}
_THREADS = {"evaluating_thread", "training_thread"}


@dataclass(frozen=True)
class Program:
    seed: int
    layers: tuple[str, ...]
    update: str = "adamw"
    compiler: str | None = None
    surroundings: tuple[str, ...] = ()
    interludes: tuple[str, ...] = ()
    autocast: bool = False
    # With ranks, the model is wrapped in DDP.
    num_ranks: int | None = None

    @property
    def would_notice_a_replay(self):
        """Whether it has a step to replay, and a forward pass whose effects reach beyond the model."""
        has_effects = "warns" in self.layers or not _SEE_A_REPLAY.isdisjoint(self.surroundings)
        return has_effects and ("scaler" in self.update or not _BAD_STEPS.isdisjoint(self.interludes))


def generate(seed):
    choices = random.Random(seed)
    compiler = choices.choice([None] * 24 + [*TRACERS, *COMPILERS])
    layers = PLAIN_LAYERS if compiler in (*TRACERS, "compile fullgraph") else LAYERS
    update = choices.choice(list(UPDATES))
    surroundings = set(choices.sample(list(SURROUNDINGS), choices.randint(0, 3)))
    interludes = choices.sample(list(INTERLUDES), choices.randint(0, 3))
    if compiler or update == "compiled optimizer":
        # Without probe too, torch's tracers trip over other threads.
        surroundings -= _OBSERVERS | _THREADS
    if surroundings & _OBSERVERS:
        # How many passes it takes until a signal comes is left to chance.
        interludes = [name for name in interludes if name != "raise_from_signals"]
    if surroundings & _THREADS:
        # Forward-mode levels and forks are not safe beside other threads.
        interludes = [name for name in interludes if name not in ("transforms", "load_in_workers")]
    is_parallel = choices.random() < 0.1 and compiler not in TRACERS and update != "closure"
    return Program(
        seed=seed,
        layers=tuple(choices.choices(list(layers), k=choices.randint(1, 4))),
        update=update,
        compiler=compiler,
        surroundings=tuple(sorted(surroundings)),
        interludes=tuple(interludes),
        autocast=choices.random() < 0.2,
        num_ranks=2 if is_parallel else None,
    )


class Notes(list):
    """Pairs of a label and a value that can be compared."""

    def __call__(self, value, label="noted"):
        self.append((label, tree_map(_comparable, value)))

    @contextlib.contextmanager
    def errors(self, label):
        try:
            yield
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self((type(error).__name__, _without_addresses(first_line)), f"error in {label}")


def _comparable(value):
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return value if isinstance(value, int | str | bytes | None) else _without_addresses(repr(value))
    content = bytes(value.detach().contiguous().flatten().view(torch.uint8).tolist())
    # Under a dispatch mode, torch works out some gradients out of place, which would change their versions.
    version = value._version if isinstance(value, nn.Parameter) else None
    return f"{value.dtype} {tuple(value.shape)} {value.stride()} v{version} {hashlib.sha256(content).hexdigest()[:12]}"


def _without_addresses(text):
    return re.sub("0x[0-9a-f]+", "", text)


def run(program):
    """Returns the notes: results, exceptions, warnings, and whether objects have died."""
    note = Notes()
    torch.compiler.reset()
    torch.manual_seed(program.seed)
    random.seed(program.seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        references = []
        with note.errors("the program"):
            _train(program, note, references)
    for warning in caught:
        text = _without_addresses(str(warning.message))
        note((warning.category.__name__, text[:60], warning.filename, warning.lineno), "warning")
    gc.collect()
    note([reference() is None for reference in references], "dead")
    note(torch.get_rng_state(), "random state")
    if torch.cuda.is_initialized():
        note(torch.cuda.get_rng_state(), "the GPU's random state")
    note((random.random(), torch.is_grad_enabled()), "global state")
    return list(note)


def _train(program, note, references):
    model = build(program.layers)
    with torch.no_grad():
        model(ones())  # a lazy layer gets its weights
    counter = CompileCounterWithBackend("aot_eager")
    forward = _prepare(program, model, counter)
    update = UPDATES[program.update](model)
    references += map(weakref.ref, (model, *model.parameters()))
    data = torch.Generator().manual_seed(dist.get_rank() if program.num_ranks else 0)

    def backward(scale=lambda loss: loss):
        num_tokens = 3 if program.compiler else int(torch.randint(2, 6, (), generator=data))
        with torch.autocast("cpu", enabled=program.autocast):
            loss = forward(torch.randn(2, num_tokens, WIDTH, generator=data)).float().square().mean()
        note(loss, "loss")
        with _backward_compiler(program, counter):
            scale(loss).backward()
        return loss.detach()

    with contextlib.ExitStack() as stack:
        for name in program.surroundings:
            stack.enter_context(SURROUNDINGS[name](model, note))
        for step in range(NUM_STEPS):
            with note.errors(f"step {step}"):
                update(backward)
            for name in program.interludes[step : step + 1]:
                with note.errors(name):
                    INTERLUDES[name](model, note)
    note(model.state_dict(keep_vars=True), "weights")
    note([parameter.grad for parameter in model.parameters()], "gradients")
    note((counter.frame_count, counter.op_count), "graphs")


def _prepare(program, model, counter):
    """What is called in place of the model."""
    if program.compiler in TRACERS:
        return TRACERS[program.compiler](model)
    if program.compiler == "compile one layer":
        model[1].compile(backend=counter)
    forward = model
    if program.num_ranks:
        forward = nn.parallel.DistributedDataParallel(model)
    if program.compiler in ("compile", "compile fullgraph"):
        is_whole = program.compiler == "compile fullgraph" and not program.num_ranks
        return torch.compile(forward, backend=counter, fullgraph=is_whole)
    return forward


def _backward_compiler(program, counter):
    if program.compiler != "compiled autograd":
        return contextlib.nullcontext()
    return torch._dynamo.compiled_autograd._enable(torch.compile(backend=counter), dynamic=False)
