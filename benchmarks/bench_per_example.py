"""Each example's gradient, beside a loop over the examples, `torch.func` and Opacus."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

import gradwire as gw
from benchmarks.harness import Step, compare, compare_memory
from benchmarks.workloads import example_losses, llama, tokens


class Steps:
    """Ways to take one step on one batch. Each has a model of its own."""

    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        self.model, self.ids = model, ids
        self.dot = {name: torch.randn_like(p) for name, p in model.named_parameters()}

    def plain(self) -> None:
        self.model.zero_grad()
        example_losses(self.model, self.ids).sum().backward()

    def probed(self, figure: str, **options: Any) -> Step:
        model = copy.deepcopy(self.model)
        probe = gw.per_example(model)

        def step() -> Tensor:
            model.zero_grad()
            with probe.batch(**options) as each:
                loss = example_losses(model, self.ids).sum()
            loss.backward()
            return getattr(each, figure)

        return step

    def loop(self, dots: bool = False) -> Step:
        def step() -> Tensor:
            parameters, found = list(self.model.parameters()), []
            total = [torch.zeros_like(p) for p in parameters]
            for row in self.ids:
                grads = torch.autograd.grad(example_losses(self.model, row[None])[0], parameters)
                pairs = zip(grads, self.dot.values() if dots else grads, strict=True)
                found.append(sum(a.flatten() @ b.flatten() for a, b in pairs))
                for summed, grad in zip(total, grads, strict=True):
                    summed += grad
            return torch.stack(found)

        return step

    def with_func(self) -> Tensor:
        def loss(values: dict[str, Tensor], row: Tensor) -> Tensor:
            def model(ids: Tensor) -> Any:
                return torch.func.functional_call(self.model, values, ids)

            return example_losses(model, row[None])[0]

        values = {name: p.detach() for name, p in self.model.named_parameters()}
        grads = torch.vmap(torch.func.grad(loss), (None, 0))(values, self.ids).values()
        for stack in grads:
            stack.sum(0)
        return sum(stack.flatten(1).norm(dim=1).square() for stack in grads)

    def opacus(self, ghost: bool, clips: bool) -> Step:
        from opacus import GradSampleModule
        from opacus.grad_sample import GradSampleModuleFastGradientClipping

        kind = GradSampleModuleFastGradientClipping if ghost else GradSampleModule
        model = kind(copy.deepcopy(self.model), loss_reduction="sum", strict=False)

        def step() -> None:
            model.zero_grad(set_to_none=True)
            losses = example_losses(model, self.ids)
            losses.sum().backward(retain_graph=ghost and clips)
            if ghost:
                norms = model.get_norm_sample()
            else:
                stacks = [p.grad_sample for p in model.parameters()]
                norms = sum(stack.flatten(1).norm(dim=1).square() for stack in stacks).sqrt()
            weights = (1 / norms).clamp(max=1)
            if clips and ghost:
                model.zero_grad(set_to_none=True)
                model.disable_hooks()
                (weights * losses).sum().backward()
                model.enable_hooks()
            elif clips:
                for p in model.parameters():
                    p.grad = torch.tensordot(weights, p.grad_sample, 1)

        return step

    def norms(self) -> dict[str, Step]:
        return {
            "gw.per_example, norms": self.probed("norms"),
            "  a loop over the examples": self.loop(),
            "  torch.func": self.with_func,
            "  Opacus, hooks": self.opacus(ghost=False, clips=False),
            "  Opacus, ghost": self.opacus(ghost=True, clips=False),
        }

    def clip(self) -> dict[str, Step]:
        return {
            "gw.per_example, clip": self.probed("norms", clip=1.0),
            "  Opacus, hooks, clipping": self.opacus(ghost=False, clips=True),
            "  Opacus, ghost, clipping": self.opacus(ghost=True, clips=True),
        }

    def dots(self) -> dict[str, Step]:
        return {
            "gw.per_example, norms and dots": self.probed("dots", dot=self.dot),
            "gw.per_example, token_dots too": self.probed("dots", dot=self.dot, token_dots=True),
            "gw.per_example, token_dots alone": self.probed(
                "dots", norms=False, dot=self.dot, token_dots=True
            ),
            "  dots by a loop over the examples": self.loop(dots=True),
        }

    def tasks(self) -> dict[str, Step]:
        from torchjd.aggregation import UPGradWeighting

        groups = torch.arange(len(self.ids)) % 3
        step = self.probed("gram", groups=groups, gram=True, combine=UPGradWeighting())
        return {"gw.per_example, three groups, gram and UPGrad": step}


def main() -> None:
    with warnings.catch_warnings(action="ignore"):  # of Opacus's hooks, and of vmap's fallbacks
        work = Steps(llama(), tokens(8, 128))
        steps = work.norms() | work.dots() | work.clip() | work.tasks()
        compare("Each example: Llama, 8 x 128 tokens", work.plain, steps, rounds=9)
        compare_memory("The same", work.plain, steps)
        work = Steps(llama(), tokens(64, 16))
        steps = work.norms() | work.clip()
        compare("Each example: Llama, 64 x 16 tokens", work.plain, steps, rounds=9)
        compare_memory("The same", work.plain, {n: s for n, s in steps.items() if "gw." in n})
        work = Steps(llama(), tokens(640, 16))
        steps = {"norms": work.probed("norms"), "clip": work.probed("norms", clip=1.0)}
        compare("Each example: ten times the examples", work.plain, steps, rounds=3)
