"""One batch around `schedule.step`, on two ranks, against the whole model in one process."""

import copy
import tempfile

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.testing import assert_close

import gradwire as gw
from tests.engines import one_process as one
from tests.example_gradients import reference

pytestmark = [pytest.mark.two_ranks, pytest.mark.usefixtures("float64")]

v_shaped = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="this schedule sends to its own rank, which gloo cannot do"
)
SCHEDULES = [
    "ScheduleGPipe",
    "Schedule1F1B",
    "ScheduleInterleavedZeroBubble",
    pytest.param("ScheduleZBVZeroBubble", marks=v_shaped),
]
EXAMPLES, MICROBATCHES = 8, 4


class Pipeline:
    """Four layers in two stages, or in four for the schedule that puts two on each rank."""

    def __init__(self, schedule, between=nn.Tanh, loss=lambda out, _: out.sin().sum()):
        rank = dist.get_rank()
        self.plain = nn.Sequential(*[m for _ in range(4) for m in (nn.Linear(4, 4), nn.Tanh())])
        self.plain[5] = between()
        indices, count = ([rank, 3 - rank], 4) if "ZBV" in schedule else ([rank], 2)
        self.parts = [
            copy.deepcopy(self.plain)[n * 8 // count : (n + 1) * 8 // count] for n in indices
        ]
        self.stages = [
            pipelining.PipelineStage(part, n, count, torch.device("cpu"))
            for part, n in zip(self.parts, indices, strict=True)
        ]
        self.model = self.stages if "ZBV" in schedule else self.stages[0]
        given = self.stages if "Bubble" in schedule else self.stages[0]
        self.schedule = getattr(pipelining, schedule)(given, MICROBATCHES, loss)
        self.masks = one.full_masks(self.plain, {})
        self.masks["0.weight"][:2] = self.masks["6.weight"][:] = self.masks["6.bias"][:] = True
        self.region = [gw.out_features("0", [0, 1]), "6"]
        self.masks["0.bias"][:2] = True

    def step(self, x):
        inputs = [x] if self.stages[0].is_first else []
        self.schedule.step(*inputs, target=x if self.stages[-1].is_last else None)

    def by_example(self, x, **silence):
        """The schedule takes the mean over the micro-batches."""
        return one.by_example(
            self.plain, lambda run: run(x).sin().sum((1, 2)) / MICROBATCHES, EXAMPLES, **silence
        )

    def check_and_step(self, expected):
        for part in self.parts:
            one.assert_gradients(part, expected)
        one.step(*self.parts)
        one.step_by(self.plain, expected)


def draw():
    return torch.randn(EXAMPLES, 3, 4)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_routing(schedule):
    pipeline = Pipeline(schedule)
    router = gw.route(pipeline.model, {"part": pipeline.region, "rest": gw.REST})
    for outside in (1, torch.rand(EXAMPLES)):
        x, inside = draw(), torch.rand(EXAMPLES) < 0.5
        with router.batch({"part": inside, "rest": outside}):
            pipeline.step(x)
        outside = torch.as_tensor(outside).expand(EXAMPLES)
        pipeline.check_and_step(one.routed(pipeline.by_example(x), pipeline.masks, inside, outside))
    x, (inside, outside) = draw(), torch.rand(2, EXAMPLES, 3)
    with router.batch({"part": gw.per_token(inside), "rest": gw.per_token(outside)}):
        pipeline.step(x)
    pipeline.check_and_step(
        one.routed_by_token(
            pipeline.plain, lambda run: run(x).sin() / MICROBATCHES, pipeline.masks, inside, outside
        )
    )
    router.remove()
    assert "forward_one_chunk" not in vars(pipeline.stages[0])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_isolate(schedule):
    pipeline = Pipeline(schedule)
    forget, retain = torch.arange(EXAMPLES) < 3, torch.arange(EXAMPLES) > 4
    with gw.isolate(pipeline.model, pipeline.masks) as split:
        for _ in range(2):
            with split.batch(forget=forget, retain=retain):
                pipeline.step(x := draw())
            gradients = pipeline.by_example(x, silenced=pipeline.masks, silent=(5, 6, 7))
            pipeline.check_and_step(one.routed(gradients, pipeline.masks, ~retain, ~forget))


def test_the_stages_draw_the_same_regions_or_refuse():
    pipeline, retain = Pipeline("ScheduleGPipe"), torch.ones(EXAMPLES, dtype=torch.bool)
    regions, generator = {"a": pipeline.masks}, torch.Generator().manual_seed(0)
    for unlike in (None, torch.Generator().manual_seed(dist.get_rank())):
        split = gw.isolate_each(pipeline.model, regions, generator=unlike)
        with split, pytest.raises(gw.RoutingError, match="generator="):
            split.batch(retain=retain)
    with gw.isolate_each(pipeline.model, regions, generator=generator) as split:
        is_on = torch.rand(EXAMPLES, generator=generator.clone_state()) < 0.5
        with split.batch(retain=retain):
            pipeline.step(x := draw())
        silent = (~is_on).nonzero()[:, 0].tolist()
        gradients = pipeline.by_example(x, silenced=pipeline.masks, silent=silent)
        pipeline.check_and_step(one.routed(gradients, pipeline.masks, is_on, retain))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("region", ["", "0"])
def test_figures_are_of_all_stages_and_microbatches(schedule, region):
    pipeline = Pipeline(schedule)
    dot = {
        n: torch.randn_like(p) for n, p in pipeline.plain.named_parameters() if n.startswith(region)
    }
    with gw.per_example(pipeline.model, region) as probe:
        for _ in range(2):
            with probe.batch(dot=[{}, dot], token_dots=True, squares=True, project=6) as each:
                pipeline.step(x := draw())
            gradients = pipeline.by_example(x)
            rows = one.flat({name: gradients[name] for name in dot})
            assert_close(each.norms, rows.norm(dim=1))
            assert_close(each.dots[:, 1], rows @ torch.cat([d.flatten() for d in dot.values()]))
            assert_close(each.projections, reference.projections({n: gradients[n] for n in dot}, 6))
            assert_close(each.token_dots.sum(1), each.dots)
            own = [n for part in pipeline.parts for n, _ in part.named_parameters() if n in dot]
            assert_close(each.squares, reference.squares({n: gradients[n] for n in own}))
            assert_close(
                each.parameter_norms, {n: gradients[n].flatten(1).norm(dim=1) for n in own}
            )
            pipeline.check_and_step(one.weighted(gradients, [1] * EXAMPLES))


def test_stages_with_equal_names_cannot_be_projected():
    stage = pipelining.PipelineStage(nn.Linear(4, 4), dist.get_rank(), 2, torch.device("cpu"))
    with gw.per_example(stage) as probe, pytest.raises(gw.RoutingError, match="named 'weight'"):
        probe.batch(project=4)


def test_private_training_is_refused():
    sgd = torch.optim.SGD((part := Pipeline("ScheduleGPipe").parts[0]).parameters(), 1)
    private = gw.private(part, sgd, clip=1, noise=1, expected_batch_size=2)
    with private, pytest.raises(gw.GradwireError, match="all ranks"), private.batch():
        pass


def test_rules_captures_and_the_watcher_under_a_zero_bubble_schedule():
    pipeline = Pipeline("ScheduleInterleavedZeroBubble")
    stage, first, second = pipeline.model, *[str(4 * dist.get_rank() + n) for n in (0, 2)]
    with (
        gw.watch(stage) as watcher,
        gw.rewrite(stage, first, params=gw.rules.scale(3)),
        gw.capture(stage, second) as seen,
    ):
        for _ in range(2):
            seen.clear()
            pipeline.step(x := draw())
            gradients = pipeline.by_example(x)
            scaled = {n: g * (3 if n[0] in "04" else 1) for n, g in gradients.items()}
            pipeline.check_and_step(one.weighted(scaled, [1] * EXAMPLES))
    last = torch.cat([scaled[f"{second}.{n}"][-2:].sum(0).flatten() for n in ("weight", "bias")])
    report = watcher.report()
    assert report.layers[first].param_grad_norm is not None
    assert report.layers[second].param_grad_norm == pytest.approx(last.norm() * MICROBATCHES)
    bias = [call.grad_output.sum((0, 1)) for call in seen.calls(second)]
    assert_close(sum(bias) / MICROBATCHES, gradients[f"{second}.bias"].sum(0))


def test_holds_and_region_files_take_a_stage():
    pipeline = Pipeline("ScheduleInterleavedZeroBubble")
    name = str(4 * dist.get_rank())
    optimizer = torch.optim.AdamW(pipeline.parts[0].parameters(), 0.1)
    with (
        gw.freeze(pipeline.model, gw.out_features(name, [0])),
        gw.scale_updates(pipeline.model, name, 0.5),
    ):
        for _ in range(2):
            pipeline.step(draw())
            optimizer.step()
    weight, before = (m.get_submodule(name).weight for m in (pipeline.parts[0], pipeline.plain))
    assert torch.equal(weight[0], before[0]) and (weight[1:] != before[1:]).all()
    with tempfile.TemporaryDirectory() as folder:
        gw.save_region(pipeline.model, name, path := f"{folder}/region.safetensors")
        assert set(gw.masks(pipeline.plain, gw.load_region(path))) == {
            f"{name}.weight",
            f"{name}.bias",
        }


def test_a_stages_module_is_refused_as_the_model():
    pipeline = Pipeline("Schedule1F1B")
    refusal = pytest.raises(gw.RoutingError, match="Pass the PipelineStage")
    with gw.per_example(pipeline.parts[0]) as probe, refusal, probe.batch():
        pipeline.step(draw())


@v_shaped
def test_bad_requests_are_refused():
    pipeline = Pipeline("ScheduleZBVZeroBubble")
    with pytest.raises(gw.GradwireError, match="2 of the pipeline's stages"):
        gw.route(pipeline.stages[0], {"all": ""})
    with pytest.raises(gw.SelectionError, match=r"On no stage.*'9'"):
        gw.route(pipeline.model, {"some": ["0", "9"]})
    with gw.per_example(pipeline.model) as probe:
        for options in ({"clip": 1.0}, {"gram": True}, {"groups": [0] * EXAMPLES}):
            with pytest.raises(gw.RoutingError, match="does not work in a pipeline"):
                probe.batch(**options)
        batch = probe.batch(dot={"9.weight": torch.ones(4)})
        with pytest.raises(gw.GradwireError, match="no parameter of any stage"), batch:
            pipeline.step(draw())
        with pytest.raises(gw.RoutingError, match=r"one schedule\.step"), probe.batch():
            for _ in range(2):
                pipeline.step(draw())


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Flip(nn.Module):
    def forward(self, x):
        return x.flip(0)


def forward_alone(stage, router, x):
    """Run a stage's forward as a schedule would. A real one would leave the other rank waiting."""
    stage.args_recv_info, stage._runtime_validate = {0: ()}, False
    stage._validate_fwd_input = stage._validate_fwd_outputs = lambda *_: None  # in torch 2.9
    stage._retrieve_recv_activations = lambda number: (x,)
    with router.batch({"early": [1, 0]}):
        return stage.forward_one_chunk(0, (x,), {})


@pytest.mark.parametrize(
    ("layer", "message"),
    [(Centre, "mixes examples"), (Flip, "does not have its examples in order")],
)
def test_what_would_mislead_another_stage_is_refused(layer, message):
    rank = dist.get_rank()
    is_at_fault = rank == (layer is Centre)
    part = nn.Sequential(nn.Linear(4, 4), layer() if is_at_fault else nn.Tanh())
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    with gw.route(stage, {"early": [] if rank else "0"}) as router:
        if is_at_fault:
            with pytest.raises(gw.RoutingError, match=message):
                forward_alone(stage, router, torch.randn(2, 4, requires_grad=bool(rank)))


def test_a_coupled_loss_is_refused_on_a_stage_without_routed_parameters():
    rank = dist.get_rank()
    stage = pipelining.PipelineStage(nn.Sequential(nn.Linear(4, 4)), rank, 2, torch.device("cpu"))
    with gw.route(stage, {"early": [] if rank else "0"}) as router:
        out = forward_alone(stage, router, torch.randn(2, 4, requires_grad=bool(rank)))
        if rank:
            with pytest.raises(gw.RoutingError, match="couples examples"):
                out.sum(0).square().sum().backward()
