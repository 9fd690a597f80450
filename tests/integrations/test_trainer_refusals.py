"""Bad routes, trainers and data get an error that says what to do."""

import pytest
import torch
from transformers import Trainer

import gradwire as gw
from gradwire.integrations.transformers import route_trainer
from tests.integrations import reference as r
from tests.integrations.reference import LABELS
from tests.integrations.support import arguments
from tests.integrations.trainer_setup import trainer_for


@pytest.mark.parametrize(
    ("make", "routes", "message"),
    [
        (gw.isolate, {}, "give forget=, retain="),
        (gw.isolate, {"weights": {"forget": "weight"}}, "give forget=, retain="),
        (gw.isolate, {"forget": gw.per_token("marked")}, "needs no gw.per_token"),
        (gw.isolate, {"forget": 0.5}, "forget= must be a column's name, a function, 0 or 1"),
        (gw.isolate, {"forget": ""}, "not empty"),
        (gw.isolate, {"forget": torch.ones(4)}, r"got a float32 tensor of shape \(4,\)"),
        (gw.isolate, {"forget": 1, "tokens": 1}, "tokens= must be a string"),
        (gw.route, {"weights": {"units": torch.nan, "rest": 1}}, r"weights\['units'\].* finite"),
        (gw.route, {"weights": {0: 1}}, "Each key of weights="),
        (gw.route, {"weights": torch.ones(4)}, "takes a dict.*got a float32 tensor"),
        (gw.route, {"forget": "is_forget"}, "give the regions' weights"),
        (gw.route, {"weights": "weight"}, "takes a dict"),
        (gw.route, {"weights": {"unit": 1}}, "no region 'unit'. Nearest: 'units'"),
        (gw.route, {"weights": {"units": 1}}, "No weights for region 'rest'"),
        (lambda model, _: model, LABELS, "Expected what gw.route"),
        (lambda _, regions: gw.route(r.gpt2(), regions), LABELS, "another model"),
    ],
)
def test_bad_routes_are_refused_at_once(make, routes, message, tmp_path):
    trainer = trainer_for(r.gpt2(), r.rows(), tmp_path)
    before = set(vars(trainer))
    regions = r.UNITS if make is gw.isolate else {"units": r.UNITS, "rest": gw.REST}
    with pytest.raises(gw.RoutingError, match=message):
        route_trainer(trainer, make(trainer.model, regions), **routes)
    assert set(vars(trainer)) == before


def test_bad_trainers_and_data(tmp_path):
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([r.inputs_of(r.rows(), r.collator())], None)

    model = r.gpt2()
    split = gw.isolate(model, r.UNITS)
    with pytest.raises(gw.GradwireError, match="Trainer first"):
        route_trainer(split, model)
    with pytest.raises(gw.GradwireError, match="model_init"):
        route_trainer(Trainer(None, arguments(tmp_path), model_init=r.gpt2), split, **LABELS)
    for kind, column, message in [
        (Trainer, "is_forgot", "no column 'is_forgot'. Nearest: 'is_forget'"),
        (Trainer, "weight", "must be bool"),
        (OwnLoader, "is_forget", "collate with self.data_collator"),
    ]:
        trainer = trainer_for(model, r.rows(), tmp_path, kind=kind)
        route_trainer(trainer, split, forget=column)
        with pytest.raises(gw.RoutingError, match=message):
            trainer.train()
    with pytest.raises(gw.RoutingError, match="already routed"):
        route_trainer(trainer, split, **LABELS)
    trainer = trainer_for(model, r.rows(), tmp_path)
    trainer.args._n_gpu = 2  # as in one process that sees two GPUs
    with pytest.raises(gw.RoutingError, match="DataParallel"):
        route_trainer(trainer, split, **LABELS)
