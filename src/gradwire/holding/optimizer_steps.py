"""What holds do just before an optimizer step."""

from collections.abc import Mapping, Sequence
from weakref import WeakSet

from torch.optim import Optimizer

from gradwire.core.guarded_step import GuardedStep
from gradwire.holding import momentum
from gradwire.holding.copy_detection import warn_of_moved
from gradwire.holding.held_parameter import HeldParameter
from gradwire.torch_compat.autograd import next_node_number

_AUDITS_PER_ITERATION = 8


class StepAudit:
    """Checks the held parameters that an optimizer does *not* have: it may have their substitutes.

    That visits every held parameter. With an optimizer for each parameter, doing it in each step
    would be quadratic, so only the first few steps of a training iteration do. An iteration ends
    when an optimizer steps again, or when autograd has recorded something.
    """

    def __init__(self) -> None:
        self._stepped: WeakSet[Optimizer] = WeakSet()
        self._node_number = -1
        self.reparametrized: WeakSet[HeldParameter] = WeakSet()

    def is_due(self, step: GuardedStep) -> bool:
        """Count a step, and return whether it should `run` the audit."""
        if step.optimizer in self._stepped or self._node_number != next_node_number():
            self._stepped.clear()
            self._node_number = next_node_number()
        self._stepped.add(step.optimizer)
        return len(self._stepped) <= _AUDITS_PER_ITERATION

    def run(self, step: GuardedStep, parameters: Sequence[HeldParameter]) -> None:
        """Note the parameters that were reparametrized, and warn of others whose entries moved."""
        self.reparametrized = WeakSet(p for p in parameters if p.fits and p.successors())
        moved = [
            p.name
            for p in parameters
            if id(p.tensor) not in step.ids and p.held and p.fits and p not in self.reparametrized
            if p.copy_detector.stepped_without(step.optimizer, p.tensor, p.held)
        ]
        warn_of_moved(moved)


AUDIT = StepAudit()


def protect(step: GuardedStep, by_tensor_id: Mapping[int, HeldParameter]) -> None:
    """Have `step` leave the held entries of its own parameters. No other tensor is touched."""
    momentum.KNOWN_OPTIMIZERS.add(step.optimizer)
    for parameter in AUDIT.reparametrized:
        if parameter.held and any(id(tensor) in step.ids for tensor in parameter.successors()):
            raise parameter.reparametrized_error()
    # In the optimizer's order, which is the same on every rank.
    ids = dict.fromkeys(id(t) for group in step.optimizer.param_groups for t in group["params"])
    parameters = list(filter(None, map(by_tensor_id.get, ids)))
    for parameter in parameters:
        parameter.check_shape()
    for parameter in parameters:
        parameter.copy_detector.stepped()
        parameter.loaded = None
        parameter.pending_gradient.clear()
        parameter.report_dense_gradient()
        # If the hook has masked this gradient, an entrywise optimizer needs no second pass: should
        # the user have edited it since, that moves only the held entries, which are put back.
        masked_by_hook = parameter.has_new_gradient and parameter.hook_mask is parameter.held
        if not (masked_by_hook and step.entrywise):
            parameter.mask_gradient()
        parameter.has_new_gradient = False
        if parameter.held and parameter.held.whole:
            step.skip(parameter.tensor)
        if parameter.frozen:
            step.keep(parameter.tensor, parameter.frozen)
        if parameter.zeros:
            step.zero(parameter.tensor, parameter.zeros)
