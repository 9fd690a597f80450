"""Each feature on one small model, and the same thing done by hand with plain autograd."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.support import DEVICE

SIZE, WIDTH, HIDDEN, UNITS, LIMIT, DECAY = 8, 4, 6, 2, 0.03, 0.25
FEATURES = {name: {name} for name in ("routing", "rules", "capture", "holds")}
FEATURES["all four"] = set(FEATURES)


class Net(nn.Module):
    """Returns each example's loss."""

    reentrant = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.position = nn.Embedding(9, WIDTH), nn.Parameter(torch.randn(4, WIDTH))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.SiLU(True), nn.Linear(HIDDEN, WIDTH))
        self.head = nn.Linear(WIDTH, 9)

    def forward(self, ids):
        x = self.embed(ids) + self.position
        plain = self.reentrant is None
        y = self.mlp(x) if plain else checkpoint(self.mlp, x, use_reentrant=self.reentrant)
        return losses(self.head(x + y), ids)


def losses(logits, ids):
    return F.cross_entropy(logits.float().transpose(1, 2), ids.flip(1), reduction="none").mean(1)


def examples(device=DEVICE):
    """The region learns nothing from the second half, which under DDP is one rank's share."""
    generator = torch.Generator().manual_seed(1)
    columns = {
        "ids": torch.randint(9, (SIZE, 4), generator=generator),
        "units": torch.tensor([1, 0.5, -2, 1, 0, 0, 0, 0]),
        "rest": torch.tensor([0, 1, 1, 0.25, 1, 2, 0, -1]),
        "silent": torch.tensor([0, 0, 0, 1, 0, 1, 0, 0]).bool(),
    }
    return {name: column.to(device) for name, column in columns.items()}


def parts(batch, count):
    return [{name: column.chunk(count)[n] for name, column in batch.items()} for n in range(count)]


class Attached:
    """The features, done by gradwire."""

    def __init__(self, model, features, scaler=None):
        self.router = self.seen = None
        if "routing" in features:
            regions = {"units": gw.hidden_units("mlp", slice(UNITS)), "rest": gw.REST}
            self.router = gw.route(model, regions)
        if "rules" in features:
            gw.rewrite(model, "mlp", outputs=gw.rules.clamp(-LIMIT, LIMIT), scaler=scaler)
            gw.rewrite(model, "mlp.0", inputs=gw.rules.reverse(0.5))
            gw.rewrite(model, "head", params=gw.rules.scale(3))
        if "capture" in features:
            self.seen = gw.capture(model, "mlp", scaler=scaler)
        if "holds" in features:
            gw.freeze(model, gw.out_features("head", [0, 7]))
            gw.prune(model, gw.in_features("mlp.0", [1]))

    def block(self, batch):
        if self.router is None:
            return contextlib.nullcontext()
        weights = {name: batch[name] for name in ("units", "rest")}
        return self.router.batch(weights, silence={"units": batch["silent"]})

    def captured(self):
        return torch.cat([r.grad_output for r in self.seen.calls("mlp")]) if self.seen else None


def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=1, weight_decay=DECAY)


def start(features):
    """Return the parameters before the step."""
    values = {name: p.detach().clone() for name, p in Net().named_parameters()}
    if "holds" in features:
        values["mlp.0.weight"][:, 1] = 0
    return values


def _one_example(p, ids, keep, rules):
    """Return the example's gradients, and that of the MLP's output."""

    def edge(tensor, rule):
        alias = tensor.clone()
        if rules:
            alias.register_hook(rule)
        return alias

    x = p["embed.weight"][ids] + p["position"]
    hidden = F.linear(edge(x, lambda g: -0.5 * g), p["mlp.0.weight"], p["mlp.0.bias"]) * keep
    y = F.linear(F.silu(hidden), p["mlp.2.weight"], p["mlp.2.bias"])
    y = edge(y, lambda g: g.clamp(-LIMIT, LIMIT)).clone()
    head = [edge(p[name], lambda g: 3 * g) for name in ("head.weight", "head.bias")]
    loss = losses(F.linear(x + y, *head), ids).sum()
    *grads, arriving = torch.autograd.grad(loss, [*p.values(), y])
    return dict(zip(p, grads, strict=True)), arriving


def by_hand(features):
    """Return each parameter's change in one step on the summed loss, and what a capture sees."""
    p = {name: value.requires_grad_() for name, value in start(features).items()}
    inside = torch.arange(HIDDEN) < UNITS
    masks = {"mlp.0.weight": inside[:, None], "mlp.0.bias": inside, "mlp.2.weight": inside}
    changes, captured = {name: -DECAY * value.detach() for name, value in p.items()}, []
    for example in parts(examples(), SIZE):
        routed = "routing" in features
        keep = ~(inside & example["silent"] & routed)
        grads, arriving = _one_example(p, example["ids"], keep, "rules" in features)
        captured.append(arriving)
        for name, grad in grads.items():
            weight = torch.where(
                masks.get(name, torch.tensor(False)), example["units"], example["rest"]
            )
            changes[name] -= grad * weight if routed else grad
    if "holds" in features:
        changes["head.weight"][[0, 7]] = changes["head.bias"][[0, 7]] = 0
        changes["mlp.0.weight"][:, 1] = 0
    return changes, torch.cat(captured) if "capture" in features else None
