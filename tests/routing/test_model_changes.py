"""Regions follow a model that changes after `gw.route`, or the next batch raises."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import gradwire as gw
from tests.routing.reference import assert_same, plain_gradients, score
from tests.support import gradients

WEIGHTS = {"named": torch.tensor([1.0, 0, 2, 0]), "rest": torch.tensor([0.0, 0.5, 0, 1])}


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3, bias=False))


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base, nn.Linear(3, 3)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


CHANGES = {
    "appended block": lambda m: m.append(nn.Linear(3, 3)),
    "inserted block": lambda m: m.insert(3, nn.Linear(3, 3)),
    "swapped head": lambda m: m.__setitem__(2, nn.Linear(3, 5)),
    "adapter in the region": lambda m: m.__setitem__(2, Adapted(m[2])),
    "adapter outside it": lambda m: m.__setitem__(0, Adapted(m[0])),
    "new bias": lambda m: setattr(m[2], "bias", nn.Parameter(torch.ones(3))),
    "parametrization": lambda m: parametrize.register_parametrization(m[2], "weight", nn.Tanh()),
    "weight norm": lambda m: parametrizations.weight_norm(m[2]),
    "pruning": lambda m: prune.l1_unstructured(m[2], "weight", 0.5),
    "removed layer": lambda m: m.__setitem__(0, nn.Identity()),
}


def step(router, model, x):
    model.zero_grad()
    with router.batch(WEIGHTS):
        score(model(x)).sum().backward()
    return gradients(model)


@pytest.mark.parametrize("rest", [gw.REST, gw.complement("2")], ids=["REST", "complement"])
@pytest.mark.parametrize("name", CHANGES)
def test_regions_follow(name, rest):
    model, x = network(), torch.randn(4, 3)
    with gw.route(model, {"named": "2", "rest": rest}) as router:
        step(router, model, x)
        CHANGES[name](model)
        found = step(router, model, x)
        summary = router.summary()
    plain = {r: plain_gradients(model, lambda m: score(m(x)), w) for r, w in WEIGHTS.items()}
    region_of = {key: "named" if key.startswith("2.") else "rest" for key in found}
    assert_same(found, {key: plain[region][key] for key, region in region_of.items()}, 1e-5)
    assert all(key in summary[region].parameters for key, region in region_of.items())
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_late_adapter_learns_nothing_from_forget_data():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora, adapter_name="bad")
    ids = torch.randint(16, (2, 5))
    with gw.isolate(model, "**.lora_?.bad") as split:
        model.add_adapter("good", lora)
        model.base_model.set_adapter(["bad", "good"])
        with split.batch(forget=True):
            model(ids, labels=ids).loss.backward()
    taught = {name for name, grad in gradients(model).items() if grad.any()}
    assert len(taught) == 2 and all(".bad." in name for name in taught)


@pytest.mark.parametrize(
    ("region", "change"),
    [
        (lambda m: "2", lambda m: m.insert(0, nn.Linear(3, 3))),
        (lambda m: "*.weight", CHANGES["weight norm"]),
        (lambda m: "*.weight", CHANGES["adapter in the region"]),
        (lambda m: m[2].parameters(), CHANGES["swapped head"]),
        (lambda m: m[2], CHANGES["swapped head"]),
        (lambda m: "2", lambda m: setattr(m[2], "weight", m[0].weight)),
    ],
)
def test_a_region_that_would_mean_something_else_is_refused(region, change):
    model, x = network(), torch.randn(4, 3)
    with gw.route(model, {"named": region(model), "rest": gw.REST}) as router:
        change(model)
        for _ in range(2):
            with pytest.raises(gw.RoutingError, match="model was changed"):
                step(router, model, x)
    model(x).sum().backward()


def test_a_region_given_as_an_iterator_survives_a_change():
    model, x = network(), torch.randn(4, 3)
    with gw.route(model, {"named": model[2].parameters(), "rest": gw.REST}) as router:
        model.append(nn.Linear(3, 3))
        found = step(router, model, x)["2.weight"]
    expected = plain_gradients(model, lambda m: score(m(x)), WEIGHTS["named"])["2.weight"]
    torch.testing.assert_close(found, expected)


def test_a_pending_backward_survives_a_change():
    model, x = network(), torch.randn(4, 3)
    expected = plain_gradients(model, lambda m: score(m(x)), WEIGHTS["named"])["2.weight"]
    with gw.route(model, {"named": "2", "rest": gw.REST}) as router:
        with router.batch(WEIGHTS):
            loss = score(model(x)).sum()
        model.append(nn.Linear(3, 3))
        with router.batch(WEIGHTS):
            model(x)
        loss.backward()
    torch.testing.assert_close(model[2].weight.grad, expected)


def test_a_parameter_added_inside_a_batch_is_refused():
    model = network()
    router = gw.route(model, {"named": "2", "rest": gw.REST})
    with pytest.raises(gw.RoutingError, match=r"'3\.weight' was added"), router.batch(WEIGHTS):
        model.append(nn.Linear(3, 3))
        model(torch.randn(4, 3))
