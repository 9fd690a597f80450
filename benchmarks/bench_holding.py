"""What a hold adds to a full AdamW step, beside `torch.nn.utils.prune`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import gradwire as gw
from benchmarks.harness import Step, compare, compare_memory
from benchmarks.workloads import example_losses, gpt2, tokens

WEIGHTS = "**.weight"


def random_half(parameter: Tensor) -> Tensor:
    return torch.rand_like(parameter) < 0.5


def torch_prune(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "weight"):
            prune.custom_from_mask(module, "weight", random_half(module.weight))


def training(attach: Callable[[nn.Module], object], ids: Tensor) -> Step:
    """Return a step of a new model. If `attach` returns a function, each step ends with it."""
    model = gpt2()
    after = attach(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        example_losses(model, ids).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if callable(after):
            after()

    return step


def new_mask_each_step(model: nn.Module) -> Step:
    weights = [p for name, p in model.named_parameters() if name.endswith("weight")]
    # Two masks made beforehand that differ in 2% of their entries: choosing one is not our cost.
    first = [random_half(p) for p in weights]
    masks = [first, [mask ^ (torch.rand(mask.shape) < 0.02).to(mask.device) for mask in first]]

    def region() -> list[object]:
        masks.reverse()
        return [gw.entries(p, mask) for p, mask in zip(weights, masks[0], strict=True)]

    hold = gw.prune(model, region())
    return lambda: hold.update(region())


def main() -> None:
    ids, half = tokens(), gw.entries(WEIGHTS, random_half)
    units = gw.hidden_units("**.mlp", slice(0, 768))
    ways = {
        "gw.freeze, a random half of every weight": lambda model: gw.freeze(model, half),
        "gw.prune, the same": lambda model: gw.prune(model, half),
        "torch.nn.utils.prune, the same": torch_prune,
        "gw.prune, with update() in every step": new_mask_each_step,
        "gw.freeze, half of the MLP units": lambda model: gw.freeze(model, units),
    }
    plain = training(lambda model: None, ids)
    steps = {name: training(attach, ids) for name, attach in ways.items()}
    compare("Holding: GPT-2, forward, backward and AdamW", plain, steps)
    compare_memory("Holding", plain, dict(list(steps.items())[:3:2]))
