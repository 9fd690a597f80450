"""What rules, hooks and captures cost."""

import copy
from contextlib import ExitStack

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import DEVICE, compare, compare_memory
from benchmarks.workloads import example_losses, gpt2, tiny_mlp, tokens

THEIRS = "PyTorch's register_full_backward_hook"


def _steps(model, run, attachers):
    """Return the plain step, and one for each way of attaching to a copy of the model."""

    def step_of(attach):
        own = copy.deepcopy(model)
        attach(own)

        def step():
            own.zero_grad()
            run(own).backward()

        return step

    return step_of(lambda own: None), {name: step_of(a) for name, a in attachers.items()}


def _hook(module, grad_input, grad_output):
    return None


def overhead() -> None:
    x, scale = torch.randn(64, 64, device=DEVICE, requires_grad=True), gw.rules.scale(0.5)
    attachers = {
        THEIRS: lambda m: [layer.register_full_backward_hook(_hook) for layer in m],
        "gw.register_full_backward_hook": lambda m: [
            gw.register_full_backward_hook(layer, _hook) for layer in m
        ],
        "gw.rewrite(outputs=scale)": lambda m: gw.rewrite(m, "*", outputs=scale),
    }
    steps = _steps(tiny_mlp(), lambda m: m(x).sum(), attachers)
    ratios = compare("A hook on each of 16 tiny modules", *steps, rounds=41, repeat=20)
    for name in list(attachers)[1:]:
        share = (ratios[name] - 1) / (ratios[THEIRS] - 1)
        print(f"  {name + ', overhead over PyTorch hooks':<58}{share:6.2f}")


def transformer() -> None:
    ids, scale = tokens(4), gw.rules.scale(0.5)
    attachers = {
        "inputs and outputs of every block and MLP": lambda m: gw.rewrite(
            m, ["**.h.*", "**.mlp"], inputs=scale, outputs=scale
        ),
        "params of every block": lambda m: gw.rewrite(m, "**.h.*", params=scale),
        "outputs_for_params of every projection": lambda m: gw.rewrite(
            m, "**.c_*", outputs_for_params=scale
        ),
    }
    steps = _steps(gpt2(), lambda m: example_losses(m, ids).mean(), attachers)
    compare("Rules on GPT-2", *steps, rounds=7)


def attention() -> None:
    ids, where = tokens(), gw.op(torch.softmax, "**.attn")
    eager, fused = gpt2(), gpt2()
    eager.set_attn_implementation("eager")

    def step(model):
        model.zero_grad()
        example_losses(model, ids).mean().backward()

    def captured():
        with gw.capture(fused, where):
            step(fused)

    def retained():
        def keep(module, args, output):
            output[1].retain_grad()
            kept.append(output[1])

        kept = []
        with ExitStack() as hooks:
            for block in eager.transformer.h:
                hooks.enter_context(block.attn.register_forward_hook(keep))
            step(eager)

    others = {
        "fused attention, nothing captured": lambda: step(fused),
        "eager attention, retain_grad in forward hooks": retained,
        "fused attention, gw.capture of each softmax": captured,
    }
    title = "Attention probabilities of GPT-2, against eager attention"
    compare(title, lambda: step(eager), others, rounds=11)
    compare_memory(title, lambda: step(eager), others)


def memory() -> None:
    from torchvision.models import resnet34

    x, scale = torch.randn(8, 3, 160, 160, device=DEVICE), gw.rules.scale(0.5)
    attachers = {
        "outputs=scale on every module": lambda m: gw.rewrite(m, "**", outputs=scale),
        "inputs, outputs and params on every module": lambda m: gw.rewrite(
            m, "**", inputs=scale, outputs=scale, params=scale
        ),
        "outputs_for_params on every convolution": lambda m: gw.rewrite(
            m, nn.Conv2d, outputs_for_params=scale
        ),
    }
    compare_memory("ResNet-34", *_steps(resnet34().to(DEVICE), lambda m: m(x).sum(), attachers))


def main() -> None:
    overhead()
    transformer()
    attention()
    memory()
