"""What random programs do beside training. Each takes the model and `note`, which keeps a value for the comparison."""

import contextlib
import copy
import gc
import inspect
import io
import pickle
import signal
import sys
import threading
import weakref
from collections import Counter

import torch
import torch.nn.functional as F
from random_models import WIDTH, build
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


def ones():
    return torch.ones(2, 3, WIDTH)


def _small_step(model, optimizer):
    optimizer.zero_grad()
    model(ones()).square().mean().backward()
    optimizer.step()


def _small_job():
    model = build(["layer norm"])
    return model, torch.optim.SGD(model.parameters(), 0.01)


@contextlib.contextmanager
def _beside(work):
    """Runs `work(stop)` on another thread, which must draw no random numbers. Its exception is raised here."""
    stop = threading.Event()
    errors = []

    def guarded():
        try:
            work(stop)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=guarded)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]


def evaluating_thread(model, note):
    other = build(["tied"])

    def evaluate(stop):
        with torch.no_grad():
            while not stop.wait(0.001):
                other(ones())

    return _beside(evaluate)


@contextlib.contextmanager
def training_thread(model, note):
    other, optimizer = _small_job()
    with _beside(lambda stop: [_small_step(other, optimizer) for _ in range(10)]):
        yield
    note(list(other.parameters()))


@contextlib.contextmanager
def module_hooks(model, note):
    model[0].register_forward_pre_hook(lambda module, args: (args[0] * 0.5,))
    model[-1].register_forward_hook(lambda module, args, kwargs, output: output + 1, with_kwargs=True)
    model[-1].register_full_backward_hook(lambda module, inputs, outputs: note(inputs))
    yield
    note([len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()])


@contextlib.contextmanager
def global_hooks(model, note):
    thread = threading.get_ident()

    def hook(module, args):
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            note(type(module).__name__)

    with nn.modules.module.register_module_forward_pre_hook(hook):
        yield


@contextlib.contextmanager
def tensor_hooks(model, note):
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    yield


@contextlib.contextmanager
def saved_tensor_hooks(model, note):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (shapes.append(x.shape), x.detach())[1], lambda x: x):
        yield
    note(shapes)


@contextlib.contextmanager
def dispatch_mode(model, note):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **kwargs or {})

    names = []
    with Counting():
        yield
    note(names)


@contextlib.contextmanager
def function_mode(model, note):
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **kwargs or {})

    names = []
    with Counting():
        yield
    note(names)


@contextlib.contextmanager
def profiler(model, note):
    with torch.profiler.profile() as profile:
        yield
    # Autograd adds in place only to a gradient that no hook has seen.
    names = [event.name.replace("aten::add_", "aten::add") for event in profile.events()]
    counts = Counter(name for name in names if name.startswith("aten::"))
    # It also copies such a gradient into a leaf's `grad`, and takes any other over.
    num_copied = counts.pop("aten::new_empty_strided", 0)
    counts.update({"aten::detach": num_copied, "aten::copy_": -num_copied, "aten::empty_strided": -num_copied})
    note(sorted((+counts).items()))


def anomaly_mode(model, note):
    return torch.autograd.detect_anomaly(check_nan=False)


def evaluate(model, note):
    model.eval()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            note(model(ones()))
    model.train()


def copy_and_pickle(model, note):
    note(copy.deepcopy(model)(ones()))
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    note(saved.getvalue())
    small, optimizer = _small_job()
    _small_step(small, optimizer)
    note(len(pickle.dumps((small, optimizer))))
    note([sorted(vars(value)) for value in (small, small[0].weight, optimizer)])


def inspect_torch(model, note):
    for function in (nn.utils.clip_grad_norm_, nn.Module.__call__, torch.amp.GradScaler.step, signal.signal):
        note((function.__name__, str(inspect.signature(function)), function.__doc__))
    for function in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, torch.amp.GradScaler.step):
        note(pickle.loads(pickle.dumps(function)) is function)


def transforms(model, note):
    small = build(["layer norm", "tied"])
    note(torch.func.vmap(torch.func.grad(lambda x: small(x).sum()))(ones()))
    note(torch.func.functional_call(small, {"0.bias": torch.zeros(WIDTH)}, ones()))
    note(torch.autograd.functional.jacobian(small, ones()[0], vectorize=True))
    note(torch.func.jvp(small, (ones(),), (ones(),)))


def gradient_penalty(model, note):
    x = ones().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    note(torch.autograd.grad(slope.square().sum(), model[0].weight, allow_unused=True))


def wrong_shape(model, note):
    model(torch.ones(2, 3, WIDTH + 1))


def overwritten_weights(model, note):
    small = build([])
    loss = small(ones()).sum()
    loss.backward(retain_graph=True)
    torch.optim.SGD(small.parameters(), foreach=True).step()
    loss.backward()


def convert(model, note):
    small, optimizer = _small_job()
    _small_step(small, optimizer)
    small.double().float()
    torch.utils.swap_tensors(small[0].weight, nn.Parameter(torch.ones(WIDTH, WIDTH)))
    _small_step(small, optimizer)
    note(list(small.parameters()))


def load_in_workers(model, note):
    small = build([]).requires_grad_(False)
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=1, collate_fn=lambda _: small(ones()), multiprocessing_context="fork"
    )
    note(list(loader))


def drop_a_model(model, note):
    """With no help from the collector, which a job can't wait for when memory is short."""
    gc.disable()
    small, optimizer = _small_job()
    _small_step(small, optimizer)
    x = ones().requires_grad_()
    hidden = small[0](x)
    small(hidden).sum().backward()
    references = [weakref.ref(value) for value in (x, hidden, small, optimizer, small[0].weight, small[0].weight.grad)]
    del x, hidden, small, optimizer
    note([reference() is None for reference in references])
    gc.enable()


def drop_a_bad_batch(model, note):
    x = ones()
    x[1, 0, 0] = torch.inf
    model(x).sum().backward()
    model.zero_grad()


def drop_a_bad_gradient(model, note):
    with model[0].weight.register_hook(lambda gradient: gradient / 0):
        model(ones()).sum().backward()
        model.zero_grad()


class PreemptedError(Exception):
    pass


def raise_from_signals(model, note):
    """Where each lands is left to chance, so they interrupt a model whose weights don't count."""

    def handler(*_):
        raise PreemptedError

    small, optimizer = _small_job()
    _small_step(small, optimizer)
    earlier = signal.signal(signal.SIGALRM, handler)
    num_lost = 0
    for trial in range(8):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.001 + trial * 3e-4)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                small(ones()).sum()
            small(ones()).sum()
            num_lost += 1
        except PreemptedError:
            pass
    note((num_lost, signal.signal(signal.SIGALRM, earlier) is handler, torch.is_grad_enabled()))


def save_and_load(model, note):
    note(repr(model.load_state_dict(copy.deepcopy(model.state_dict()))))
    other = build(["tied", "layer norm"])
    optimizer = torch.optim.AdamW(other.parameters())
    _small_step(other, optimizer)
    saved = copy.deepcopy((other.state_dict(), optimizer.state_dict()))
    note(repr(other.load_state_dict({}, strict=False)))
    with note.errors("a load"):
        other.load_state_dict({"unknown": ones()})
    other.load_state_dict(state_dict=saved[0], assign=True)
    optimizer = torch.optim.AdamW(other.parameters())
    with note.errors("an optimizer's load"):
        optimizer.load_state_dict(saved[1])
    _small_step(other, optimizer)
    note(list(other.parameters()))
    references = [weakref.ref(other), weakref.ref(optimizer)]
    del other, optimizer
    gc.collect()
    note([reference() is None for reference in references])


class Noisy(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5)


def make_silent_errors(model, note):
    """Those that probe looks into more closely."""
    small = nn.Sequential(nn.Embedding(WIDTH, WIDTH), Noisy(WIDTH, WIDTH), nn.Softmax(-1))
    optimizer = torch.optim.Adam(small.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step < 2)
    tokens = torch.arange(6).view(2, 3) % WIDTH
    with torch.autocast("cpu"):
        for _ in range(11):
            for length in (1, 3):
                F.cross_entropy(small(tokens[:, :length]).flatten(0, 1), tokens[:, :length].flatten()).backward()
            optimizer.step()
            scheduler.step()
            with torch.no_grad():
                note(small.eval()(tokens))
    note((list(small.parameters()), sys.getprofile()))


# Context managers around the whole training.
SURROUNDINGS = {
    function.__name__: function
    for function in (
        *(evaluating_thread, training_thread, module_hooks, global_hooks, tensor_hooks, saved_tensor_hooks),
        *(dispatch_mode, function_mode, profiler, anomaly_mode),
    )
}
# Functions that run between two steps.
INTERLUDES = {
    function.__name__: function
    for function in (
        *(evaluate, copy_and_pickle, inspect_torch, transforms, gradient_penalty, wrong_shape, overwritten_weights),
        *(convert, load_in_workers, drop_a_model, drop_a_bad_batch, drop_a_bad_gradient, raise_from_signals),
        *(save_and_load, make_silent_errors),
    )
}
