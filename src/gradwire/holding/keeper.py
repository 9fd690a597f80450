"""Follow held parameters through conversions, loads and replacement. Nothing runs in a forward."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from gradwire.core import stillness
from gradwire.core.entry_mask import EntryMask
from gradwire.core.errors import GradwireError
from gradwire.core.guarded_step import GuardedStep
from gradwire.core.plain import lift, overlay
from gradwire.core.shards import is_sharded
from gradwire.core.slots import Slot, parameter_at, slots
from gradwire.holding import loading
from gradwire.holding.record import Record
from gradwire.holding.stepping import protect
from gradwire.torch_compat.fsdp import SETATTR, is_fsdp_managed, reshard
from gradwire.torch_compat.modules import CONVERT, LOAD

_KEEPER = "_gradwire_keeper"

_lock = threading.RLock()
# By the id of their tensor. Modules own their records, so a model that is dropped is freed.
_records: WeakValueDictionary[int, Record] = WeakValueDictionary()
_global_hooks: list[ExitStack] = []


class _Keeper:
    """Stands in the ways by which one module's held parameters get rewritten or replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.records: dict[str, Record] = {}
        self.loading = False
        overlay(module, _KEEPER, self)
        overlay(module, SETATTR, partial(self._call, SETATTR))
        overlay(module, CONVERT, self._convert)
        overlay(module, LOAD, self._load)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), method)(self.module, *args, **kwargs)

    def _convert(self, *args: Any, **kwargs: Any) -> Any:
        with _lock, stillness.between_steps():
            loading.settle(records())
            try:
                return self._call(CONVERT, *args, **kwargs)
            finally:
                for attribute in list(self.records):
                    self._refresh(attribute).zero()  # `to_empty` leaves any values

    def _load(self, state: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        # The list of missing keys is one object for the whole of a `load_state_dict`.
        load = args[2] if len(args) > 2 else kwargs.get("missing_keys", object())
        with _lock, stillness.between_steps():
            loading.settle(records(), ongoing=load)
            self.loading = True
            try:
                return self._call(LOAD, state, prefix, *args, **kwargs)
            finally:
                self.loading = False
                for attribute, before in list(self.records.items()):
                    record = self._refresh(attribute)
                    if getattr(state.get(prefix + attribute), "shape", None) != record.shape:
                        continue
                    if record is not before and record.ablated and not is_sharded(record.tensor):
                        # `assign=True` shares memory with the checkpoint, and with tied twins.
                        record.tensor.data = record.tensor.detach().clone()
                    loading.receive(record, load)

    def _refresh(self, attribute: str) -> Record:
        record = self.follow(attribute, parameter_at(self.module, attribute))
        record.hook()
        record.witness.forget()
        return record

    def follow(self, attribute: str, tensor: Tensor | None) -> Record:
        """Move the claims on a place to the parameter that is, or is about to be, in it."""
        old = self.records[attribute]
        # Anything but a parameter is a stand-in for the length of a call.
        if tensor is old.tensor or not isinstance(tensor, nn.Parameter):
            return old
        new = _record_of(tensor, old.name, old.shape)
        if new.shape != old.shape:  # tied to a held parameter of another shape
            raise GradwireError(
                f"Held parameter {old.name!r} of shape {old.shape} cannot be replaced by "
                f"{new.name!r} of shape {new.shape}. Remove the hold first."
            )
        new.absorb(old)
        self.attach(attribute, new)
        old.places.remove((self.module, attribute))
        if not old.places:
            _retire(old)
        return new

    def attach(self, attribute: str, record: Record) -> None:
        """Make `record` the one for a place."""
        if self.records.get(attribute) is not record:
            self.records[attribute] = record
            record.places.append((self.module, attribute))

    def detach(self, attribute: str) -> None:
        """Stop following a place, and leave the module once there is none."""
        del self.records[attribute]
        if not self.records:
            for name in (LOAD, CONVERT, SETATTR, _KEEPER):
                lift(self.module, name)


def records() -> list[Record]:
    """List the record of every held tensor."""
    return list(_records.values())


def find(slot: Slot) -> Record | None:
    """Return the record of the parameter in a slot, if it is held."""
    for module, attribute in slot.places:
        if (keeper := vars(module).get(_KEEPER)) and attribute in keeper.records:
            record: Record = keeper.records[attribute]
            return record
    return _records.get(id(slot.get()))


def held(model: nn.Module) -> dict[Slot, EntryMask]:
    """Return the entries that any hold names, for each parameter that has some."""
    found = ((slot, find(slot)) for slot in slots(model)) if _records else ()
    return {slot: record.held for slot, record in found if record and record.held}


def enrol(slot: Slot) -> Record:
    """Return the record of the parameter in a slot, and follow the slot's places."""
    tensor = slot.get()
    record = _record_of(tensor, slot.name, tuple(tensor.shape))
    for module, attribute in slot.places:
        (vars(module).get(_KEEPER) or _Keeper(module)).attach(attribute, record)
    return record


@contextmanager
def changing(model: nn.Module) -> Iterator[None]:
    """Bring the records up to date, let the block change claims, and tidy up after it."""
    with _lock, stillness.between_steps(), torch.no_grad():
        reshard(model)
        catch_up()
        try:
            yield
        finally:
            for record in records():
                if not record.claims:
                    _retire(record)
            _set_global_hooks(bool(_records))
            torch.clear_autocast_cache()  # it may hold casts of the old values


def catch_up() -> None:
    """Settle the last load, and follow parameters that were put in place without notice."""
    loading.settle(records())
    for record in records():
        for module, attribute in list(record.places):
            now = parameter_at(module, attribute)
            if now is not record.tensor and not is_fsdp_managed(module):
                _replace(module, attribute, now)


def _replace(module: nn.Module, attribute: str, tensor: Tensor | None) -> None:
    keeper: _Keeper = vars(module)[_KEEPER]
    before = keeper.records[attribute]
    if (record := keeper.follow(attribute, tensor)) is not before:
        if is_sharded(record.tensor):  # cut from the old one, so it brings no new values
            record.zero()
        else:
            loading.receive(record, object())


def _on_registration(module: nn.Module, attribute: str, parameter: Tensor) -> None:
    keeper = vars(module).get(_KEEPER)
    if keeper and attribute in keeper.records and not (keeper.loading or is_fsdp_managed(module)):
        with _lock:
            loading.settle(records())
            _replace(module, attribute, parameter)


def _record_of(tensor: Tensor, name: str, shape: tuple[int, ...]) -> Record:
    if (record := _records.get(id(tensor))) is None:
        record = _records[id(tensor)] = Record(tensor, name, shape)
        record.hook()
    return record


def _retire(record: Record) -> None:
    record.unhook()
    del _records[id(record.tensor)]
    while record.places:
        module, attribute = record.places.pop()
        vars(module)[_KEEPER].detach(attribute)


def _set_global_hooks(wanted: bool) -> None:
    if wanted and not _global_hooks:
        _global_hooks.append(hooks := ExitStack())
        hooks.callback(register_module_parameter_registration_hook(_on_registration).remove)
        hooks.callback(stillness.guard(_before_step))
    elif _global_hooks and not wanted:
        _global_hooks.pop().close()


def _before_step(step: GuardedStep) -> None:
    with _lock:
        catch_up()
        protect(step, records())
