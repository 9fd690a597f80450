"""What holds do just before an optimizer step, and to its state when they let entries go."""

import gc
from collections.abc import Iterable, Mapping
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from gradwire.core.entry_mask import EntryMask
from gradwire.core.guarded_step import GuardedStep
from gradwire.core.optimizer_state import State, clear_momentum, match_weight_copies
from gradwire.holding.copy_detection import warn_of_moved
from gradwire.holding.held_parameter import HeldParameter
from gradwire.torch_compat.autograd import next_node_number

# Those that have stepped under a hold, or that a search found.
_known_optimizers: WeakSet[Optimizer] = WeakSet()


class OncePerIteration:
    """Picks one step in each training iteration, for work that visits every held parameter.

    With an optimizer for each parameter, doing it in each step would be quadratic. An iteration
    ends when an optimizer steps again, or when autograd has recorded something.
    """

    def __init__(self) -> None:
        self._stepped: WeakSet[Optimizer] = WeakSet()
        self._node_number = -1

    def is_due(self, step: GuardedStep) -> bool:
        """Count a step, and return whether it is the first of its iteration to be counted."""
        if step.optimizer in self._stepped or self._node_number != next_node_number():
            self._stepped.clear()
            self._node_number = next_node_number()
        self._stepped.add(step.optimizer)
        return len(self._stepped) == 1


def detect_copies(step: GuardedStep, parameters: Iterable[HeldParameter]) -> None:
    """Warn of held entries that have moved though no optimizer has their parameter."""
    moved = [
        p.name
        for p in parameters
        if id(p.tensor) not in step.parameters and p.held and p.fits
        if p.copy_detector.stepped_without(step.optimizer, p.tensor, p.held)
    ]
    warn_of_moved(moved)


def protect(step: GuardedStep, by_tensor_id: Mapping[int, HeldParameter]) -> None:
    """Have `step` leave the held entries of its own parameters. No other tensor is touched."""
    _known_optimizers.add(step.optimizer)
    parameters = list(filter(None, map(by_tensor_id.get, step.parameters)))
    for parameter in parameters:
        parameter.check_fit()
    for parameter in parameters:
        if step.method not in ("train", "eval"):
            _use_gradient(parameter, step)
        masks = parameter.masks
        if masks.held and masks.held.whole:
            step.skip(parameter.tensor)
        if masks.frozen:
            step.keep(parameter.tensor, masks.frozen)
        if masks.zeros:
            step.zero(parameter.tensor, masks.zeros)


def _use_gradient(parameter: HeldParameter, step: GuardedStep) -> None:
    for claim in parameter.claims:
        claim.has_stepped = True
    parameter.copy_detector.stepped()
    parameter.loaded = None
    parameter.pending_gradient.clear()
    parameter.report_dense_gradient()
    # If the hook has masked this gradient, an entrywise optimizer needs no second pass: should
    # the user have edited it since, that moves only the held entries, which are put back.
    masked_by_hook = parameter.has_new_gradient and parameter.masks.hooked is parameter.held
    if not (masked_by_hook and step.entrywise):
        parameter.mask_gradient()
    parameter.has_new_gradient = False


def _states(parameter: Tensor) -> list[State]:
    tables = (vars(optimizer).get("state") for optimizer in list(_known_optimizers))
    return [table[parameter] for table in tables if isinstance(table, dict) and parameter in table]


def find_optimizers(parameters: Iterable[Tensor]) -> None:
    """Find these parameters' optimizers, if they have not stepped since the hold began.

    PyTorch keeps no list of optimizers, and a parameter does not know its own, so that takes a
    pass over the garbage collector's objects. Waiting for the next step instead would leave the
    momentum of released entries in a checkpoint that is saved before it.
    """
    if not all(map(_states, parameters)):
        _known_optimizers.update(o for o in gc.get_objects() if issubclass(type(o), Optimizer))


def release(parameter: Tensor, mask: EntryMask, momentum: bool) -> None:
    """Have optimizers go on from the entries' present values, and if asked clear their momentum."""
    for state in _states(parameter):
        match_weight_copies(state, parameter, mask)
        if momentum:
            clear_momentum(state, mask)
