"""What the holds ask of one optimizer step."""

from collections.abc import Sequence

from gradwire.core.guarded_step import GuardedStep
from gradwire.holding import momentum, strays
from gradwire.holding.record import Record


def protect(step: GuardedStep, records: Sequence[Record]) -> None:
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
            if any(id(successor) in step.ids for successor in record.successors()):
                raise record.reparametrized()
            if record.witness.passed_over(optimizer, record.tensor, record.held):
                moved.append(record.name)
    strays.warn_of(moved)
    for record in ours:
        record.witness.stepped()
        record.loaded = None
        record.withheld.parts.clear()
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
