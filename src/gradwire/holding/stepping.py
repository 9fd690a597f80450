"""What the holds ask of one optimizer step."""

from collections.abc import Sequence

from gradwire.core.errors import GradwireError
from gradwire.core.private.modules import own_parameters
from gradwire.core.step import Step
from gradwire.holding import momentum, strays
from gradwire.holding.record import Record


def protect(step: Step, records: Sequence[Record]) -> None:
    """Have `step` leave the held entries of its own parameters, and touch no other tensor."""
    optimizer = step.optimizer()
    assert optimizer is not None
    momentum.OPTIMIZERS.add(optimizer)
    ours, moved = [], []
    for record in records:
        if id(record.tensor) in step.ids:
            record.check()
            ours.append(record)
        elif record.held and record.fits:
            _check_places(step, record)
            if record.witness.passed_over(optimizer, record.tensor, record.held):
                moved.append(record.name)
    strays.warn_of(moved)
    for record in ours:
        record.witness.stepped()
        record.loaded = None
        record.show_grad()
        # The hook has masked a fresh gradient. Were it edited since, an entrywise optimizer
        # would still change nothing but the held entries, which are put back.
        if not (record.fresh and step.entrywise and record.masked is record.held):
            record.mask_grad()
        record.fresh = False
        if record.held and record.held.whole:
            step.hide(record.tensor)
        if record.frozen:
            step.keep(record.tensor, record.frozen)
        if record.zeros:
            step.zero(record.tensor, record.zeros)


def _check_places(step: Step, record: Record) -> None:
    for module, attribute in record.places:
        if attribute not in own_parameters(module) and any(
            id(parameter) in step.ids and attribute in name
            for name, parameter in module.named_parameters()
        ):
            raise GradwireError(
                f"Held parameter {record.name!r} was reparametrized, so the optimizer now moves "
                "it through other parameters. Remove the hold, then hold those."
            )
