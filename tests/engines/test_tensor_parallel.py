"""Routing, probes, rules, captures and the watcher under tensor parallelism, on two ranks."""

import copy
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.utils import get_total_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from gradwire.example_gradients import projection
from tests.engines import one_process as one
from tests.engines.one_process import CLOSE
from tests.engines.parallel_models import EXAMPLES, TOKENS, build
from tests.example_gradients import reference

pytestmark = [pytest.mark.two_ranks, pytest.mark.usefixtures("float64")]

STYLES = ["tensor", "sequence", "uneven", "empty", "Llama", "Qwen3"]


def each_example(case, ids, **silence):
    return one.by_example(case.plain, lambda run: case.losses(run, ids), EXAMPLES, **silence)


@pytest.mark.parametrize("style", STYLES)
def test_example_weights(style):
    case = build(style)
    router = gw.route(case.model, {"part": case.masks, "rest": gw.REST})
    for inside, outside in [([1, 0, 0, 1], [0, 1, 1, 0]), ([0.5, -1, 0, 2], 1), (0.5, 2)]:
        ids = case.draw()
        with router.batch({"part": inside, "rest": outside}):
            loss = case.losses(case.model, ids).sum()
        loss.backward()
        weights = [torch.tensor(w).expand(EXAMPLES) for w in (inside, outside)]
        expected = one.routed(each_example(case, ids), case.masks, *weights)
        one.assert_gradients(case.model, expected)
        one.step(case.model)
        one.step_by(case.plain, expected)


@pytest.mark.parametrize("style", STYLES)
def test_token_weights(style):
    case = build(style)
    router = gw.route(case.model, {"part": case.masks, "rest": gw.REST})
    for _ in range(2):
        ids, inside = case.draw(), (torch.rand(EXAMPLES, TOKENS) < 0.5).float()
        outside = torch.rand(EXAMPLES, TOKENS)
        with router.batch({"part": gw.per_token(inside), "rest": gw.per_token(outside)}):
            case.losses(case.model, ids).sum().backward()
        expected = one.routed_by_token(
            case.plain, lambda run, ids=ids: case.losses(run, ids), case.masks, inside, outside
        )
        one.assert_gradients(case.model, expected)
        one.step(case.model)
        one.step_by(case.plain, expected)


@pytest.mark.parametrize("style", STYLES)
def test_isolate(style):
    case = build(style)
    split = gw.isolate(case.model, case.masks, hold_idle=True)
    forget, retain = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 1]], dtype=torch.bool)
    for _ in range(2):
        ids = case.draw()
        with split.batch(forget=forget, retain=retain):
            losses = case.losses(case.model, ids)
        losses.sum().backward()
        with torch.no_grad(), split.batch(forget=forget, retain=retain):
            assert_close(case.losses(case.model, ids), losses, **CLOSE)
        gradients = each_example(case, ids, silenced=case.masks, silent=(1, 3))
        expected = one.routed(gradients, case.masks, ~retain, ~forget)
        one.assert_gradients(case.model, expected)
        one.step(case.model)
        one.step_by(case.plain, expected)


@pytest.mark.parametrize("style", STYLES)
def test_figures_and_clipping(style):
    case = build(style)
    probe = gw.per_example(case.model)
    dot = {name: torch.randn_like(p) for name, p in case.plain.named_parameters()}
    for options in [{"keep": True, "token_dots": True}, {"gram": True}, {"clip": 1.0}, {"clip": 9}]:
        ids = case.draw()
        with probe.batch(dot=dot, **options) as each:
            case.losses(case.model, ids).sum().backward()
        gradients = each_example(case, ids)
        rows = one.flat(gradients)
        assert_close(each.norms, rows.norm(dim=1), **CLOSE)
        assert_close(each.dots, rows @ one.flat({n: d[None] for n, d in dot.items()})[0], **CLOSE)
        norms = {name: g.flatten(1).norm(dim=1) for name, g in gradients.items()}
        assert_close(each.parameter_norms, norms, **CLOSE)
        if "keep" in options:
            assert_close(each.gradients, gradients, **CLOSE)
        if "gram" in options:
            assert_close(each.gram, rows @ rows.T, **CLOSE)
        factors = (options.get("clip", torch.inf) / rows.norm(dim=1)).clamp(max=1)
        expected = one.weighted(gradients, factors)
        one.assert_gradients(case.model, expected)
        one.step(case.model)
        one.step_by(case.plain, expected)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("most_bucketed", [0, 2**16])
def test_directions_squares_projections_and_weights(style, most_bucketed):
    case = build(style)
    dots = [{n: torch.randn_like(p) for n, p in case.plain.named_parameters()} for _ in range(2)]
    options = {"squares": True, "project": 9, "weigh": lambda each: each.dots[:, 1] > 0}
    ids = case.draw()
    gradients = each_example(case, ids)
    with mock.patch.object(projection, "_MOST_BUCKETED", most_bucketed):
        with gw.per_example(case.model).batch(dot=dots, **options) as each:
            case.losses(case.model, ids).sum().backward()
        assert_close(each.projections, reference.projections(gradients, 9), **CLOSE)
    expected = torch.stack([reference.dots(gradients, dot) for dot in dots], 1)
    assert_close(each.dots, expected, **CLOSE)
    assert_close(each.squares, reference.squares(gradients), **CLOSE)
    one.assert_gradients(case.model, one.weighted(gradients, expected[:, 1] > 0))


@pytest.mark.parametrize("style", ["tensor", "sequence"])
def test_combining_in_a_region_under_a_checkpoint(style):
    case = build(style)
    probe = gw.per_example(case.model, case.masks)
    for _ in range(2):
        ids = case.draw()
        with probe.batch(combine=lambda gram: gram.sum(1) / gram.trace()):
            out = checkpoint(case.model, ids, use_reentrant=False)
        out.sin().sum().backward()
        gradients = each_example(case, ids)
        rows = one.flat({name: g * case.masks[name] for name, g in gradients.items()})
        weights = (rows @ rows.T).sum(1) / rows.square().sum()
        one.assert_gradients(case.model, one.routed(gradients, case.masks, weights, [1] * 4))
        case.model.zero_grad()


@pytest.mark.parametrize("style", ["tensor", "sequence", "Llama"])
def test_routing_adds_no_collective_and_norms_add_one(style):
    case = build(style)

    def collectives():
        with one.Collectives() as seen:
            case.losses(case.model, case.draw()).sum().backward()
        case.model.zero_grad()
        return seen.names

    plain = collectives()
    with gw.isolate(case.model, case.masks) as split, split.batch(retain=[True, False] * 2):
        routed = collectives()
    with gw.per_example(case.model) as probe, probe.batch(clip=1.0):
        clipped = collectives()
    assert 0 < len(routed) <= len(plain), (routed, plain)
    assert len(clipped) == len(routed) + 1, (clipped, routed)


def test_ranks_with_different_labels_are_refused_and_usual_batches_send_nothing():
    case, sent = build("tensor"), []
    split, same = gw.isolate(case.model, case.masks), torch.arange(EXAMPLES) == 0

    def forward(forget):
        with one.Collectives() as seen, split.batch(forget=forget):
            case.losses(case.model, case.draw())
        sent.append(len(seen.names))

    for _ in range(7):
        forward(same)
    with one.Collectives() as plain, torch.no_grad():
        case.losses(case.model, case.draw())
    assert [n for n, count in enumerate(sent, 1) if count > len(plain.names)] == [1, 2, 4]
    with pytest.raises(gw.RoutingError, match="gave region 'general' different weights"):
        forward(same.roll(dist.get_rank()))


def sequence_parallel():
    plain = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    return plain, parallelize_module(copy.deepcopy(plain), init_device_mesh("cpu", (2,)), plan)


@pytest.mark.parametrize("tokens", [2, 6])
def test_an_input_that_is_this_ranks_share_of_the_tokens(tokens):
    plain, model = sequence_parallel()
    router, masks = gw.route(model, {"all": ""}), one.full_masks(plain, {})
    for _ in range(2):
        x, weights = torch.randn(4, tokens, 8), torch.rand(4, tokens)
        share = x.chunk(2, 1)[dist.get_rank()]
        with router.batch({"all": gw.per_token(weights)}):
            model(share).sin().sum().backward()
        expected = one.routed_by_token(
            plain, lambda run, x=x: run(x).sin(), masks, weights, weights
        )
        one.assert_gradients(model, expected)
        model.zero_grad()
    own = gw.per_token(weights.chunk(2, 1)[dist.get_rank()])
    with pytest.raises(gw.RoutingError, match="weighted tokens"), router.batch({"all": own}):
        model(share)


@pytest.mark.parametrize("variant", ["attached first", "reentrant", "observed", "DTensor loss"])
def test_routing_beside_other_features(variant):
    plain = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6))
    model, masks = copy.deepcopy(plain), one.full_masks(plain, {})
    masks["0.weight"][4:9] = masks["2.bias"][:] = True
    last = RowwiseParallel(use_local_output=variant != "DTensor loss")
    router = (
        gw.route(model, {"part": masks, "rest": gw.REST}) if variant == "attached first" else None
    )
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": last})
    router = router or gw.route(model, {"part": masks, "rest": gw.REST})
    if variant == "observed":
        (
            gw.watch(model),
            gw.capture(model, "*"),
            gw.rewrite(model, "1", outputs=gw.rules.clip_norm(1e9)),
        )
    for _ in range(2):
        x = torch.randn(4, 3, 8, requires_grad=True)
        with router.batch({"part": [1, 0, 0, 2], "rest": [0, 1, 1, 1]}):
            out = checkpoint(model, x, use_reentrant=True) if variant == "reentrant" else model(x)
        out.sin().sum().backward()
        gradients = one.by_example(plain, lambda run, x=x: run(x).sin().sum((1, 2)), 4)
        one.assert_gradients(model, one.routed(gradients, masks, [1, 0, 0, 2], [0, 1, 1, 1]))
        model.zero_grad()


def test_a_params_rule_sees_the_whole_routed_gradient_and_a_probe_refuses_it():
    case, weights = build("tensor"), [1, 0, 0, 2]
    gw.rewrite(case.model, "up", params=gw.rules.clip_norm(0.01))
    with gw.route(case.model, {"all": ""}) as router:
        for _ in range(2):
            with router.batch({"all": weights}):
                case.losses(case.model, ids := case.draw()).sum().backward()
            expected = one.weighted(each_example(case, ids), weights)
            for name in ("up.weight", "up.bias"):
                expected[name] *= 0.01 / expected[name].norm()
            one.assert_gradients(case.model, expected)
            case.model.zero_grad()
    with pytest.raises(gw.RoutingError, match=r"'up\.weight'"), gw.per_example(case.model).batch():
        case.model(case.draw())


def test_unrouted_steps_are_plain():
    case = build("sequence")
    ids, router = case.draw(), gw.route(case.model, {"part": case.masks, "rest": gw.REST})
    with router.unrouted():
        case.losses(case.model, ids).sum().backward()
    one.assert_gradients(case.model, one.weighted(each_example(case, ids), [1] * EXAMPLES))


def test_mixing_is_still_refused():
    case = build("tensor")
    case.model.act.register_forward_hook(lambda module, args, out: out - out.mean(0))
    batch = gw.route(case.model, {"all": ""}).batch({"all": [1, 0, 0, 1]})
    with pytest.raises(gw.RoutingError, match="mixes examples"), batch:
        case.model(case.draw())


def test_a_split_along_the_examples_is_refused():
    plan = ColwiseParallel(input_layouts=Shard(0))
    model = parallelize_module(
        nn.Sequential(nn.Linear(4, 4)), init_device_mesh("cpu", (2,)), {"0": plan}
    )
    batch = gw.route(model, {"all": ""}).batch({"all": [1, 0]})
    with pytest.raises(gw.RoutingError, match="split along the examples"), batch:
        model(torch.randn(2, 4))


def test_a_tensor_computed_from_a_split_parameter_is_refused():
    class Doubled(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, 2 * self.weight)

    mesh = init_device_mesh("cpu", (2,))
    model = parallelize_module(nn.Sequential(Doubled(4, 4)), mesh, {"0": ColwiseParallel()})
    batch = gw.route(model, {"all": ""}).batch({"all": [1, 0]})
    with pytest.raises(gw.RoutingError, match=r"'0\.weight'.*tensor parallelism"), batch:
        model(torch.randn(2, 4))


def test_copies_whose_gradients_differ_are_refused():
    case = build("tensor")
    case.model.act = nn.PReLU()
    with gw.per_example(case.model).batch():
        loss = case.losses(case.model, case.draw()).sum()
    with pytest.raises(gw.RoutingError, match=r"'act\.weight', has a different gradient"):
        loss.backward()


EDGES = [
    ("tensor", "act"),
    ("sequence", "act"),
    ("sequence", "norm"),
    ("uneven", "act"),
    ("Llama", "model.layers.0.mlp.up_proj"),
    ("Llama", "model.layers.0.mlp.act_fn"),
    ("Llama", "model.layers.0.self_attn.o_proj"),
    ("Llama", "model.layers.0.mlp"),
]


@pytest.mark.parametrize(("style", "where"), EDGES)
def test_norms_and_captures_are_of_whole_tensors(style, where):
    case = build(style)
    seen = {}

    def clipped(name, tensor):
        seen[name] = tensor = tensor.clone()
        tensor.register_hook(
            lambda g: seen.setdefault(f"grad_{name}", g) * (0.01 / g.norm()).clamp(max=1)
        )
        return tensor

    layer, rule = case.plain.get_submodule(where), gw.rules.clip_norm(0.01)
    layer.register_forward_pre_hook(lambda module, args: clipped("input", args[0]))
    layer.register_forward_hook(lambda module, args, out: clipped("output", out))
    with gw.rewrite(case.model, where, inputs=rule, outputs=rule):
        for _ in range(2):
            ids = case.draw()
            seen.clear()
            with gw.capture(case.model, where) as capture:
                case.losses(case.model, ids).sum().backward()
            case.losses(case.plain, ids).sum().backward()
            for name in ("input", "output", "grad_output"):
                assert_close(one.whole(getattr(capture[where], name)), seen[name], **CLOSE)
            one.assert_gradients(case.model, {n: p.grad for n, p in case.plain.named_parameters()})
            one.step(case.model, case.plain)


def test_a_part_whose_layout_is_unknown_is_refused():
    case, where = build("Qwen3"), "model.layers.0.self_attn.q_norm"
    with gw.capture(case.model, [where, "model.norm"]) as capture, torch.no_grad():
        case.model(case.draw())
    assert capture["model.norm"].output.shape == (EXAMPLES, TOKENS, 8)
    with pytest.raises(gw.GradwireError, match="cannot tell how"):
        _ = capture[where].output
    for side, message in [("outputs", "cannot tell how"), ("params", "one rank's term")]:
        rule = gw.rewrite(case.model, where, **{side: gw.rules.clip_norm(1.0)})
        with pytest.raises(gw.RuleError, match=message), rule:
            case.model(case.draw())


@pytest.mark.parametrize("style", ["tensor", "sequence", "uneven", "Llama"])
def test_watched_figures_are_of_whole_tensors(style):
    case = build(style)
    layers = {n: m for n, m in case.plain.named_modules() if not list(m.children())}
    outputs = {}
    for name, layer in layers.items():
        layer.register_forward_hook(
            lambda module, args, out, name=name: outputs.update({name: out})
        )
    optimizer = torch.optim.SGD(case.model.parameters(), 0.01, foreach=False)
    with gw.watch(case.model, updates=True) as watcher:
        for _ in range(2):
            ids = case.draw()
            optimizer.zero_grad()
            case.losses(case.model, ids).sum().backward()
            optimizer.step()
            loss = case.losses(case.plain, ids).sum()
            kept = {name: out for name, out in outputs.items() if isinstance(out, torch.Tensor)}
            grads = dict(
                zip(
                    kept,
                    torch.autograd.grad(loss, [*kept.values()], retain_graph=True),
                    strict=True,
                )
            )
            loss.backward()
            report, total = (
                watcher.report(),
                get_total_norm([p.grad for p in case.plain.parameters()]),
            )
            assert report.total_grad_norm == pytest.approx(float(total), 1e-4)
            for name, grad in grads.items():
                figures, own = report.layers[name], list(layers[name].parameters())
                assert figures.grad_output_norm == pytest.approx(float(grad.norm()), 1e-4), name
                if own:
                    norm = float(get_total_norm([p.grad for p in own]))
                    assert figures.param_grad_norm == pytest.approx(norm, 1e-4), name
                    ratio = 0.01 * norm / float(get_total_norm(own))
                    assert figures.update_ratio == pytest.approx(ratio, 1e-4), name
            assert not report.notes
            one.step(case.plain)


def test_a_watcher_on_one_rank_does_not_wait_for_the_other():
    case = build("tensor")
    watcher = None if dist.get_rank() else gw.watch(case.model, every=3)
    case.losses(case.model, case.draw()).sum().backward()
    assert watcher is None or "only this rank's part" in watcher.report().notes[0]


def test_compiled_code_is_refused():
    case = build("tensor")
    compiled = torch.compile(case.model, backend="aot_eager", fullgraph=True)
    with gw.route(case.model, {"all": ""}) as router:
        with (
            pytest.raises(RuntimeError, match=r"torch\.compile"),
            router.batch({"all": [1, 0, 0, 1]}),
        ):
            compiled(case.draw())
        with torch.no_grad():
            assert_close(compiled(ids := case.draw()), case.plain(ids))
    rule = gw.rewrite(case.model, "act", outputs=gw.rules.clip_norm(1.0))
    with pytest.raises(RuntimeError, match="clip_norm cannot tell"), rule:
        compiled(case.draw())
    torch.compiler.reset()
