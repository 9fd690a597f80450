"""`gw.backward`, beside one `autograd.grad` for each loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradwire as gw
from benchmarks.harness import DEVICE, Step, compare, compare_memory
from benchmarks.workloads import example_losses, gpt2, tiny_mlp, tokens
from gradwire.selection import resolve

Losses = Callable[[], list[Tensor]]


def by_hand(model: nn.Module, losses: Losses, region: object) -> Step:
    """The first loss teaches the region, the second the rest. Masks are made beforehand."""
    wanted = [
        {slot.get(): None if m.whole else m.mask().to(DEVICE) for slot, m in found.items()}
        for found in (resolve(model, region), resolve(model, gw.complement(region)))
    ]

    def step() -> None:
        model.zero_grad()
        for loss, masks in zip(losses(), wanted, strict=True):
            grads = torch.autograd.grad(loss, list(masks), retain_graph=masks is wanted[0])
            for (parameter, mask), grad in zip(masks.items(), grads, strict=True):
                grad = grad if mask is None else torch.where(mask, grad, 0)
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)

    return step


def with_gradwire(model: nn.Module, losses: Losses, region: object) -> Step:
    def step() -> None:
        model.zero_grad()
        gw.backward(model, list(zip(losses(), (region, gw.REST), strict=True)))

    return step


def measure(title: str, model: nn.Module, losses: Losses, region: object, repeat: int = 1) -> None:
    def plain() -> None:
        model.zero_grad()
        sum(losses()).backward()

    steps = {
        "gw.backward": with_gradwire(model, losses, region),
        "one autograd.grad for each loss": by_hand(model, losses, region),
    }
    compare(f"Two losses: {title}", plain, steps, rounds=7, repeat=repeat)
    if repeat == 1:
        compare_memory(f"Two losses: {title}", plain, steps)


def main() -> None:
    model, ids = gpt2(), tokens(4)

    def halves() -> list[Tensor]:
        return [half.mean() for half in example_losses(model, ids).chunk(2)]

    measure("GPT-2, the last block and the rest", model, halves, "transformer.h.3")
    units = gw.hidden_units("**.mlp", slice(0, 128))
    measure("GPT-2, 128 units of each MLP and the rest", model, halves, units)
    mlp, x = tiny_mlp(), torch.randn(64, 64, device=DEVICE)
    measure("tiny MLP", mlp, lambda: [half.mean() for half in mlp(x).chunk(2)], ["0", "2"], 50)
