"""The jobs of the detection benchmark. They run under probe or under msprobe, each in its own environment."""

import contextlib
import functools
import pydoc_data.topics
from typing import NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

LLAMAS = {"small": 2, "deep": 24}
PRETRAINED = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
DTYPES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
SHAPES = ("scale", "noise", "offset", "one column", "scale in backward")
BATCH = 2
LENGTH = 32
LOSS_SCALE = 128.0
MATMULS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


class Fault(NamedTuple):
    """An error that is injected into a module. `shape` is one of `SHAPES`."""

    module: str
    shape: str
    # The norm of the error, over that of the tensor.
    size: float


class Float32Matmuls(TorchDispatchMode):
    """Multiplies 16-bit matrices as an accelerator does: in float32, rounding once. Many CPUs take 20 times as long."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in MATMULS and args[0].itemsize == 2:
            upcast = [matrix.float() for matrix in args]
            return func(*upcast, **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


@functools.cache
def pretrained(name):
    """With its vocabulary cut down to that of the text, which is a chapter of Python's own manual."""
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED[name], dtype=torch.float32)
    text = pydoc_data.topics.topics["specialnames"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED[name])
    used, tokens = torch.tensor(tokenizer(" ".join(text.split()))["input_ids"]).unique(return_inverse=True)
    kept = model.get_input_embeddings().weight.detach()[used]
    model.resize_token_embeddings(len(used)).weight.data.copy_(kept)
    return model.eval(), tokens


def make(name, seed):
    """A model and a batch. The seed draws a Llama's weights and tokens, and picks a pretrained model's passage."""
    torch.manual_seed(seed)
    if name in PRETRAINED:
        model, tokens = pretrained(name)
        return model, tokens[seed * BATCH * LENGTH :][: BATCH * LENGTH].view(BATCH, LENGTH)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "vocab_size": 512}
    config = transformers.LlamaConfig(num_hidden_layers=LLAMAS[name], **sizes)
    return transformers.LlamaForCausalLM(config), torch.randint(0, 512, (BATCH, LENGTH))


def sites(name):
    """The activation functions of the first, the middle and the last layer."""
    found = [path for path, _ in make(name, 0)[0].named_modules() if path.endswith((".act", ".act_fn"))]
    return list(dict.fromkeys((found[0], found[len(found) // 2], found[-1])))


def corrupt(fault, x):
    exact = x.float()
    if fault.shape.startswith("scale"):
        return (exact * (1 + fault.size)).to(x.dtype)
    if fault.shape == "offset":
        error = torch.ones(x.shape)
    else:
        error = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    if fault.shape == "one column":
        error[..., 1:] = 0
    return (exact + error * (fault.size * exact.detach().norm() / error.norm())).to(x.dtype)


def inject(model, fault):
    """Register the hook that makes the fault, and return its handle."""

    def before(_, args):
        x = args[0].clone()
        x.register_hook(functools.partial(corrupt, fault))
        return x

    module = model.get_submodule(fault.module)
    if fault.shape.endswith("backward"):
        return module.register_forward_pre_hook(before)
    return module.register_forward_hook(lambda _, args, output: corrupt(fault, output))


def step(name, seed, dtype, fault, tool):
    """`dtype` is None for the reference. The fp32 run has eager attention, so that its rounding differs too."""
    model, tokens = make(name, seed)
    model.set_attn_implementation("eager" if dtype == "fp32" else "sdpa")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    cast = DTYPES.get(dtype)
    scaler = torch.amp.GradScaler("cpu", init_scale=LOSS_SCALE, enabled=dtype == "fp16")
    with contextlib.ExitStack() as stack:
        if fault:
            stack.enter_context(inject(model, fault))
        if cast:
            stack.enter_context(Float32Matmuls())
        stack.enter_context(tool(model))
        with torch.autocast("cpu", cast or torch.bfloat16, enabled=cast is not None):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    optimizer.zero_grad()
