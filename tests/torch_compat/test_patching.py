import gc
import inspect
import itertools
import types
import weakref

import pytest

from gradwire.torch_compat.patching import wrap


def targets():
    """Return a target for each way in which an attribute can be bound, and a call of it."""

    class Base:
        def method(self, text):
            return text + "."

        @classmethod
        def of_class(cls, text):
            return text + "."

        @staticmethod
        def static(text):
            return text + "."

    class Child(Base):
        pass

    module, instance = types.ModuleType("module"), Child()
    module.static = Base.static
    return {
        "method": (Base, "method", lambda: instance.method(text="")),
        "inherited method": (Child, "method", lambda: instance.method(text="")),
        "inherited classmethod": (Child, "of_class", lambda: instance.of_class(text="")),
        "staticmethod": (Base, "static", lambda: instance.static(text="")),
        "module global": (module, "static", lambda: module.static(text="")),
        "instance": (instance, "method", lambda: instance.method(text="")),
    }


def appending(letter):
    return lambda inner, *args, text: inner(*args, text=text + letter)


@pytest.mark.parametrize("kind", targets())
def test_patches_nest_and_leave_in_any_order(kind):
    for order in itertools.permutations("abc"):
        target, name, call = targets()[kind]
        before, left = dict(vars(target)), "cba."
        undo = {letter: wrap(target, name, appending(letter)) for letter in "abc"}
        for letter in order:
            assert call() == left
            undo[letter]()
            left = left.replace(letter, "")
        assert call() == "." and vars(target) == before


def test_the_same_patch_is_counted_and_each_undo_counts_once():
    target, name, call = targets()["method"]
    around = appending("a")
    first, second = wrap(target, name, around), wrap(target, name, around)
    first()
    first()
    assert call() == "a."
    second()
    assert call() == "."


def test_a_patch_that_another_library_puts_back_does_nothing_and_is_cleared_later():
    target, name, call = targets()["instance"]
    undo = wrap(target, name, appending("a"))
    ours = target.method
    target.method = lambda text: ours(text=text + "<")
    undo()
    assert call() == "<."
    target.method = ours
    assert call() == "."
    wrap(target, name, appending("b"))()
    assert not vars(target)


def test_a_classmethod_gets_the_subclass_that_it_was_called_on():
    class Base:
        @classmethod
        def own(cls):
            return cls

    wrap(Base, "own", lambda inner: inner())
    child = type("Child", (Base,), {})
    assert child.own() is child


def test_a_patched_instance_keeps_its_signature_and_can_be_collected():
    target, name, _ = targets()["instance"]
    wrap(target, name, appending("a"))
    assert list(inspect.signature(target.method).parameters) == ["text"]
    reference = weakref.ref(target)
    del target, _
    gc.collect()
    assert reference() is None
