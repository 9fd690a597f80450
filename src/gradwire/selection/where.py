"""From a `where` to the modules that it names."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from torch import Tensor, nn

from gradwire.core.errors import SelectionError, suggest
from gradwire.core.names import named_modules, unwrap
from gradwire.core.slots import slots

Where: TypeAlias = (
    str | type[nn.Module] | nn.Module | Callable[[str, nn.Module], bool] | Sequence["Where"]
)
"""A name or glob, a module class, a module, a predicate `(name, module)`, or a list of these."""

_TOKEN = re.compile(r"(?<![^.])\*\*\.|\*\*|\[[^\].]+\]|.", re.DOTALL)
_WILDCARDS = {"**.": r"(?:[^.]+\.)*", "**": ".*", "*": "[^.]*", "?": "[^.]"}


def select(model: nn.Module, where: Where) -> dict[str, nn.Module]:
    """Return the modules that `where` names, by name, in the model's order.

    Args:
        model: The model, which may be wrapped by DDP or `torch.compile`.
        where: A dotted name or glob (`*` within one level, `**` across levels, `""` for the model
            itself), a module class, a module, a predicate `(name, module) -> bool`, or a list of
            these. A module that has several names comes once, under the first that matches.

    Raises:
        SelectionError: If `where`, or any item of a list, matches nothing.
    """
    return among(dict(named_modules(model)), where)


def among(modules: dict[str, nn.Module], where: object) -> dict[str, nn.Module]:
    """Do `select` on a model's `named_modules`."""
    names = {name for item in items(where) for name in _match(modules, item)}
    found: dict[int, str] = {}
    for name, module in modules.items():
        if name in names:
            found.setdefault(id(module), name)
    return {name: modules[name] for name in found.values()}


def items(value: object) -> list[object]:
    """Flatten nested lists. An empty one is a search that found nothing, so it is an error."""
    if not isinstance(value, list | tuple | set | frozenset):
        return [value]
    if not value:
        raise SelectionError("An empty list selects nothing. Name at least one module or region.")
    return [leaf for item in value for leaf in items(item)]


def glob(pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that match a pattern. An exact name is never read as a glob."""
    if pattern in names:
        return [pattern]
    matches = _compile(pattern).fullmatch
    return [name for name in names if matches(name) and (name or pattern == "**")]


@functools.lru_cache(maxsize=256)
def _compile(pattern: str) -> re.Pattern[str]:
    def translate(token: str) -> str:
        if token in _WILDCARDS or len(token) == 1:
            return _WILDCARDS.get(token) or re.escape(token)
        return "[^." + token[2:] if token[1] == "!" else token

    try:
        return re.compile("".join(map(translate, _TOKEN.findall(pattern))))
    except re.error as error:
        raise SelectionError(f"{pattern!r} is not a valid glob: {error.msg}.") from None


def nearest(pattern: str, names: Collection[str]) -> str:
    """Return a sentence that helps to mend a pattern that matched none of `names`."""
    for deeper in (f"**.{pattern}", f"**.{pattern.removeprefix('*.')}"):
        if found := glob(deeper, names):
            return f" Names start at the model: {deeper!r} matches {found[0]!r}."
    if pattern.startswith("**."):  # compare like with like
        depth = pattern.count(".")
        tails = {"**." + ".".join(name.split(".")[-depth:]): name for name in names if name}
        if hint := suggest(pattern, tails):
            return hint
    return suggest(pattern, names)


def _match(modules: dict[str, nn.Module], item: object) -> list[str]:
    if isinstance(item, str):
        if found := glob(item, modules):
            return found
        if named := glob(item, [name for slot in slots(modules[""]) for name in slot.names]):
            raise SelectionError(
                f"{item!r} names a parameter, but a module is needed here, such as "
                f"{named[0].rpartition('.')[0]!r}."
            )
        raise SelectionError(f"No module matches {item!r}.{nearest(item, modules)}")
    if isinstance(item, nn.Module):
        target = unwrap(item)
        found = [name for name, module in modules.items() if module is target]
        problem = f"That {type(target).__name__} is not part of this model. Is it from a copy?"
    elif isinstance(item, type):
        found = [name for name, module in modules.items() if isinstance(module, item)]
        kinds = {type(module).__name__ for module in modules.values()}
        problem = "" if found else f"No module is a {item.__name__}.{suggest(item.__name__, kinds)}"
    elif callable(item):
        found = [name for name, module in modules.items() if _ask(item, name, module)]
        problem = f"The predicate {getattr(item, '__name__', item)} is true of no module."
    else:
        kind = "a tensor" if isinstance(item, Tensor) else repr(item)
        raise SelectionError(
            f"Cannot select modules by {kind}. Give a name or glob, a module class, a module, "
            "a predicate (name, module) -> bool, or a list of these."
        )
    if not found:
        raise SelectionError(problem)
    return found


def _ask(predicate: Callable[..., object], name: str, module: nn.Module) -> bool:
    try:
        return bool(predicate(name, module))
    except Exception as error:
        raise SelectionError(
            f"The predicate raised on {name!r}: {error!r}. It is called as "
            "predicate(name, module), on every module."
        ) from error
