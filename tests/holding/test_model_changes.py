"""The model changes under a hold, which follows or raises."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import gradwire as gw
from tests.holding import support as s

SPARE = nn.Linear(3, 3)  # its copies are made without any registration hook


def append(model):
    model.append(nn.Linear(3, 3))


def insert(model):
    model.insert(3, copy.deepcopy(SPARE))


def without_any_hook(model):
    model._modules["3"] = copy.deepcopy(SPARE)


def swap(model):
    model[2] = nn.Linear(5, 3)


def weight_norm(model):
    parametrizations.weight_norm(model[2])


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.by = nn.Parameter(torch.ones(()))

    def forward(self, weight):
        return weight + self.by


def shift(model):
    parametrize.register_parametrization(model[2], "weight", Shift())


@pytest.mark.parametrize("change", [append, insert, without_any_hook, swap, weight_norm, shift])
@pytest.mark.parametrize("each_parameter", [False, True], ids=["one optimizer", "many"])
def test_a_complement_takes_in_new_parameters(change, each_parameter):
    model = s.mlp()
    with gw.freeze(model, gw.complement("0")):
        s.train(model, s.adamw(model), 1)
        change(model)
        before = s.values(model)
        groups = [[p] for p in model.parameters()] if each_parameter else [model.parameters()]
        s.loss_of(model).backward()
        for group in groups:
            torch.optim.AdamW(group, 0.1).step()
        for name, value in s.values(model).items():
            assert torch.equal(value, before[name]) != name.startswith("0."), name


@s.HOLDS
@pytest.mark.parametrize("change", [append, insert, swap])
@pytest.mark.parametrize("first", ["backward", "inference", "routed"])
def test_a_hold_follows_before_the_next_forward(hold, change, first):
    model = s.mlp()
    with hold(model, gw.complement(["0", gw.out_features(nn.Linear, [0])])):
        change(model)
        if first == "inference":
            with torch.inference_mode():
                model(s.batch())
        if first == "routed":
            with gw.route(model, {"all": gw.REST}) as router, router.batch({"all": torch.ones(8)}):
                s.loss_of(model).backward()
        else:
            s.loss_of(model).backward()
        assert model[-1].weight.grad.any(1).tolist() == [True, False, False]
        assert model[-1].weight[1:].any() == (hold is gw.freeze)


def test_a_change_is_noticed_however_late_and_in_a_list():
    model = nn.ModuleDict({"blocks": nn.ModuleList([s.mlp()])})
    with gw.ablate(model, gw.complement("**.0.0")):
        s.train(model.blocks[0], s.adamw(model), 40)
        model.blocks.insert(1, added := copy.deepcopy(SPARE))
        assert not added(torch.ones(3)).any()
    s.assert_same(added, s.values(SPARE))


@pytest.mark.slow
def test_a_freeze_follows_without_a_graph_break():
    model = s.mlp()
    with gw.freeze(model, gw.complement("0")):
        append(model)
        before = s.values(model[3])
        s.train(torch.compile(model, backend="eager", fullgraph=True), s.adamw(model))
        s.assert_same(model[3], before)


def test_a_parameter_that_named_the_region_may_be_replaced_and_freed():
    model = s.mlp()
    with gw.freeze(model, model[0].parameters()):
        old = weakref.ref(model[0].weight)
        model.load_state_dict(s.mlp(1).state_dict(), assign=True)
        append(model)
        s.train(model, s.adamw(model))
        s.assert_same(model[0], s.values(s.mlp(1)[0]))
        gc.collect()
        assert old() is None


def test_a_module_that_an_optimizer_already_had_is_noticed():
    model, extra = s.mlp(), copy.deepcopy(SPARE)
    optimizer = torch.optim.AdamW([*model.parameters(), *extra.parameters()])
    with gw.freeze(model, gw.complement("0")):
        s.train(model, optimizer)
        model._modules["3"] = extra
        s.train(model, optimizer)
    s.assert_same(extra, s.values(SPARE))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_ablation_follows_a_swapped_head_in_the_next_forward(compiled):
    model, head = s.mlp(), nn.Linear(5, 3)
    old, expected = model[2], s.values(head)
    run = torch.compile(model, backend="eager") if compiled else model
    with gw.ablate(model, gw.out_features("2", [1])):
        run(s.batch())
        model[2] = head
        assert run(s.batch()).any(0).tolist() == [True, False, True]
    assert not any("forward" in vars(module) for module in model.modules())
    s.assert_same(head, expected)
    s.assert_same(old, s.values(s.mlp()[2]))


def test_old_parameters_keep_their_masks():
    model = s.mlp()
    with gw.prune(model, gw.entries(nn.Linear, lambda p: torch.rand_like(p) < 0.5)):
        before = s.values(model[0])
        append(model)
        model(s.batch())
        s.assert_same(model[0], before)
        assert not model[3].weight.all()


def test_a_region_that_no_longer_fits_raises_for_its_own_model_until_an_update():
    model, other = s.mlp(), s.mlp()
    with gw.freeze(model, gw.out_features("2", [2])) as hold:
        model[2] = nn.Linear(5, 2)
        s.train(other, s.adamw(other))
        for _ in range(2):
            with pytest.raises(gw.SelectionError, match=r"gained '2.weight'.*hold.update"):
                s.train(model, s.adamw(model))
        hold.update("2")
        before = s.values(model[2])
        s.train(model, s.adamw(model))
        s.assert_same(model[2], before)


def test_zeros_do_not_pass_through_a_parametrization_but_through_torch_prune():
    model = s.mlp()
    with gw.prune(model, gw.entries("2.weight", s.masks()["2.weight"])):
        prune.random_unstructured(model[2], "weight", 0.2)
        s.train(model, s.adamw(model))
        assert not model[2].weight[:, 1].any()
    model = s.mlp()
    with gw.prune(model, gw.out_features("2", [0])):
        shift(model)
        with pytest.raises(gw.GradwireError, match=r"'2.weight' was reparametrized"):
            model(s.batch())


@pytest.mark.parametrize("way", ["parameter", "data"])
def test_a_wholly_frozen_layer_stays_frozen_when_it_shrinks(way):
    model = s.mlp()
    with gw.freeze(model, "0") as hold:
        for layer, name, index in ((0, "weight", 0), (0, "bias", 0), (2, "weight", 1)):
            smaller = getattr(model[layer], name).detach().narrow(index, 0, 3).clone()
            if way == "data":
                getattr(model[layer], name).data = smaller
            else:
                setattr(model[layer], name, nn.Parameter(smaller))
        before = s.values(model[0])
        s.train(model, s.adamw(model))
        s.assert_same(model[0], before)
        assert hold.state_dict()["parameters"]["0.weight"]["shape"] == [3, 4]


@pytest.mark.parametrize("way", ["parameter", "data", "module"])
def test_an_update_carries_a_freeze_over_to_a_longer_table(way):
    model = nn.Sequential(nn.Embedding(4, 2))
    with gw.freeze(model, gw.in_features("0", [0, 1])) as hold:
        longer = torch.cat([model[0].weight.detach(), torch.ones(2, 2)])
        if way == "module":
            model[0] = nn.Embedding.from_pretrained(longer.clone(), freeze=False)
        elif way == "data":
            model[0].weight.data = longer.clone()
        else:
            model[0].weight = nn.Parameter(longer.clone())
        hold.update(gw.complement(gw.in_features("0", [4, 5])))
        model(torch.arange(6)).sum().backward()
        s.adamw(model).step()
        assert (model[0].weight == longer).all(1).tolist() == [True] * 4 + [False] * 2


def tiny_llama(tied):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config)


def changed_by_a_step(model, ids):
    before = s.values(model)
    model(ids, labels=ids).loss.backward()
    s.adamw(model).step()
    return {n: moved for n, v in s.values(model).items() if (moved := v != before[n]).any()}


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_resizing_a_transformers_vocabulary(tied):
    model, tables = tiny_llama(tied), "model.embed_tokens"
    with gw.freeze(model, gw.complement(gw.in_features(tables, [7]))) as hold:
        model.resize_token_embeddings(10, mean_resizing=False)
        hold.update(gw.complement(gw.in_features(tables, [8, 9])))
        ((name, moved),) = changed_by_a_step(model, torch.arange(10)[None]).items()
        assert name == f"{tables}.weight" and moved.any(1).tolist() == [False] * 8 + [True] * 2


@pytest.mark.slow
def test_an_adapter_that_is_added_later():
    peft = pytest.importorskip("peft")
    config = {"r": 2, "target_modules": ["up_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny_llama(False), peft.LoraConfig(**config), adapter_name="a")
    with gw.freeze(model, gw.complement("**.lora_?.a")):
        model.add_adapter("b", peft.LoraConfig(**config))
        model.base_model.set_adapter(["a", "b"])
        changed = changed_by_a_step(model, torch.arange(8)[None])
    assert len(changed) == 2 and all(name.endswith(".a.weight") for name in changed)
