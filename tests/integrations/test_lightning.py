"""The callbacks under a real Lightning `Trainer`, against plain autograd."""

import copy
import csv
import pickle

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradwire as gw
from gradwire.integrations.lightning import RouteCallback, WatchCallback
from tests.integrations import reference as r
from tests.integrations.lightning_setup import Language, isolate, loader
from tests.integrations.reference import LABELS
from tests.integrations.support import lightning_trainer
from tests.routing.reference import compiled_routing

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("stack", ["plain", "left", "checkpointing", "bf16", "made at fit"])
def test_isolate_with_accumulation_and_validation(stack, tmp_path):
    data, side = r.rows(8), "left" if stack == "left" else "right"
    batches = [r.inputs_of(half, r.collator(side)) for half in (data[:4], data[4:])]
    task = Language(r.count_of(batches) / 2)
    expected = r.isolated(task.net, batches, data)
    validated = task.training_step(batches[1], 0)
    if stack == "checkpointing":
        task.net.gradient_checkpointing_enable()
    lightning_trainer(
        tmp_path,
        callbacks=RouteCallback(isolate if stack == "made at fit" else isolate(task), **LABELS),
        max_epochs=1,
        accumulate_grad_batches=2,
        precision="bf16-mixed" if stack == "bf16" else "32-true",
    ).fit(task, loader(data, side), loader(data, side))
    r.assert_close(task.steps[0], expected, 0.1 if stack == "bf16" else 2e-4)
    assert task.validated.item() == pytest.approx(validated.item(), 0.05 if stack == "bf16" else 0)
    assert ("forward" in vars(task.net)) == (stack != "made at fit")


def test_a_weight_for_each_token(tmp_path):
    task, data, layer = Language(), r.rows(), "transformer.h.0.attn.c_attn"
    inputs = r.inputs_of(data, r.collator("left"))
    weights = torch.tensor([(row["marked"][:1] * 6 + row["marked"])[-6:] for row in data])
    expected = r.per_token(
        task.net, layer, lambda m: r.summed_loss(m(**inputs).logits, inputs["labels"]), weights
    )
    callback = RouteCallback(gw.route(task, {"layer": f"net.{layer}"}), {"layer": "marked"})
    trainer = lightning_trainer(tmp_path, callbacks=callback, max_steps=1, limit_val_batches=0)
    trainer.fit(task, loader(data, "left", ["marked"]))
    r.assert_close(task.steps[0], expected)


class Regression(lightning.LightningModule):
    """Two layers. With `by_hand`, the first learns from flagged examples through a detach."""

    def __init__(self, optimizer, by_hand=False, manual=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 1)
        self.make_optimizer, self.by_hand = optimizer, by_hand
        self.automatic_optimization = not manual

    def forward(self, x, flags):
        hidden = self.first(x)
        if self.by_hand:
            hidden = torch.where(flags[:, None], hidden, hidden.detach())
        return self.second(hidden.tanh())

    def training_step(self, batch):
        loss = (self(*batch) - 1).square().mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def pairs():
    x = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x[:, 0] > 0), 4)


def route_first(task):
    return RouteCallback(gw.route(task, {"first": "first"}), {"first": lambda batch: batch[1]})


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", ["lbfgs", "manual", pytest.param("compiled", marks=compiled_routing), "resumed", "tuned"]
)
@pytest.mark.usefixtures("float64")
def test_whole_runs(way, tmp_path):
    optimizer = (lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=3)) if way == "lbfgs" else sgd
    reference = Regression(optimizer, by_hand=True)
    lightning_trainer(tmp_path, max_epochs=2).fit(reference, pairs())

    task, checkpoint = Regression(optimizer, manual=way == "manual"), None
    if way == "resumed":
        trainer = lightning_trainer(tmp_path, callbacks=route_first(task), max_epochs=1)
        trainer.fit(task, pairs())
        trainer.save_checkpoint(checkpoint := tmp_path / "half.ckpt")
        assert b"gradwire" not in checkpoint.read_bytes()
        task = Regression(optimizer)
    logging = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    trainer = lightning_trainer(tmp_path, callbacks=route_first(task), max_epochs=2, **logging)
    if way == "tuned":
        assert Tuner(trainer).lr_find(task, pairs(), num_training=3, update_attr=False).results
    model = torch.compile(task, backend="aot_eager") if way == "compiled" else task
    trainer.fit(model, pairs(), ckpt_path=checkpoint)
    torch.testing.assert_close(task.state_dict(), reference.state_dict())


def test_figures_are_logged_unscaled_and_before_clipping(tmp_path):
    task, logger = Regression(lambda p: torch.optim.SGD(p, lr=0)), CSVLogger(tmp_path)
    reference = Regression(sgd, by_hand=True)
    reference.training_step(list(pairs())[1]).backward()
    norm = nn.utils.get_total_norm([p.grad for p in reference.first.parameters()]).item()
    watching = WatchCallback()
    lightning_trainer(
        tmp_path,
        callbacks=[route_first(task), watching],
        max_epochs=1,
        logger=logger,
        log_every_n_steps=2,
        gradient_clip_val=1e-3,
        plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64)),
    ).fit(task, pairs())
    with open(f"{logger.log_dir}/metrics.csv") as file:
        lines = list(csv.DictReader(file))

    def logged(key):
        return {int(line["step"]): float(line[key]) for line in lines if line[key]}

    flags = pairs().dataset.tensors[1]
    assert logged("routing/first/examples") == {1: flags[:8].sum(), 3: flags.sum()}
    assert logged("routing/first/grad_norm")[1] == pytest.approx(norm, 0.01)
    assert logged("gradwire/param_grad_norm/first")[1] == pytest.approx(norm, 0.01)
    assert not watching.watcher.active and watching.watcher.report().steps == 4


def test_a_finding_is_told_once(tmp_path, caplog):
    task = Regression(sgd)
    task.first.register_forward_hook(lambda module, args, output: output.detach())
    options = {"max_epochs": 2, "log_every_n_steps": 1}
    lightning_trainer(tmp_path, callbacks=WatchCallback(), **options).fit(task, pairs())
    (told,) = [record.getMessage() for record in caplog.records if record.name == "gradwire"]
    assert "no_gradient" in told and "first" in told


def test_an_error_leaves_the_module_and_the_trainer_plain(tmp_path):
    task = Regression(sgd)
    callback = RouteCallback(lambda module: gw.route(module, {"first": "first"}), {"first": "flag"})
    trainer = lightning_trainer(tmp_path, callbacks=[callback, WatchCallback()], max_epochs=1)
    with pytest.raises(gw.RoutingError, match="column 'flag' of a list"):
        trainer.fit(task, pairs())
    assert "training_step" not in vars(trainer.strategy)
    assert not any("forward" in vars(module) for module in task.modules())


def test_a_router_of_a_copy_is_refused(tmp_path):
    task = Regression(sgd)
    trainer = lightning_trainer(tmp_path, callbacks=route_first(task), max_epochs=1)
    with pytest.raises(gw.RoutingError, match="another model"):
        trainer.fit(copy.deepcopy(task), pairs())
    with pytest.raises(gw.RoutingError, match="top-level function"):
        pickle.dumps(route_first(Regression(sgd)))


@pytest.mark.parametrize("optimizers", [1, 2])
def test_figures_are_logged_at_the_steps_of_the_loss(optimizers, tmp_path):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.nets = nn.ModuleList(nn.Linear(4, 4) for _ in range(optimizers))
            self.automatic_optimization = optimizers == 1

        def training_step(self, x):
            self.log("loss", loss := sum(net(x).square().mean() for net in self.nets))
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [sgd(net.parameters()) for net in self.nets]

    task, logger = Task(), CSVLogger(tmp_path)
    routing = RouteCallback(gw.isolate(task, "nets.0"), forget=lambda x: [1, 0])
    options = {"max_epochs": 2, "log_every_n_steps": 2, "accumulate_grad_batches": 3 - optimizers}
    trainer = lightning_trainer(
        tmp_path, callbacks=[routing, WatchCallback()], logger=logger, **options
    )
    trainer.fit(task, DataLoader(torch.randn(10, 4), batch_size=2))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        lines = list(csv.DictReader(file))
    keys = ("loss", "gradwire/findings", "routing/forget/grad_norm")
    loss, *ours = ([line["step"] for line in lines if line[key]] for key in keys)
    assert len(loss) > 2 and ours == [loss, loss]


def test_bad_arguments_are_refused_at_once():
    model = nn.Linear(1, 1)
    for wrong in (model, None, "router"):
        with pytest.raises(gw.RoutingError, match="RouteCallback's router"):
            RouteCallback(wrong, forget=1)
    with pytest.raises(gw.RoutingError, match="no region 'al'"):
        RouteCallback(gw.route(model, {"all": gw.REST}), {"al": 1})
