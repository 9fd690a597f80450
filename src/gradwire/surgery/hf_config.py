"""Find the Hugging Face config that describes a resized model, and prove that it does.

No table says which field sizes which layer. A field is tried by building the model from it on the
meta device, as `from_pretrained` would, and is kept if that gives the shapes that are wanted.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.names import join, named_modules
from gradwire.selection.features import class_names
from gradwire.selection.where import enclosing
from gradwire.surgery.edits import Edit
from gradwire.surgery.resizing import Resize

Fields = dict[tuple[tuple[str, ...], str], Any]
"""New values by the path to a config within the model's, and the field's name."""

# These default to `None`, which means a multiple of the width.
_OPTIONAL_UNIT_FIELDS = ("n_inner", "ffn_hidden_size", "intermediate_size")


def owner_of(resize: Resize) -> str | None:
    """Return the name of the outermost Hugging Face model around a block."""
    modules, name = resize.block.inventory.modules, resize.block.name
    owners = [n for n in (name, *enclosing(name)) if _is(modules[n], "PreTrainedModel")]
    if not owners and _is(vars(resize.block.module).get("config"), "PreTrainedConfig"):
        raise resize.refusal("its config describes other blocks too. Pass the whole model.")
    return owners[-1] if owners else None


def _is(value: Any, kind: str) -> bool:
    return f"transformers.{kind}".lower() in map(str.lower, class_names(value))


def config_edits(owner: str, resizes: list[Resize], edits: list[Edit]) -> list[Edit]:
    """Return the edits of the config, and of the size attributes that follow from it.

    Args:
        owner: The name of the Hugging Face model that holds the blocks.
        resizes: Its blocks' changes.
        edits: The new tensors.
    """
    model: Any = resizes[0].block.inventory.modules[owner]
    modules = dict(named_modules(model))
    tensors = {(id(e.target), e.attribute): e.value for e in edits if isinstance(e.value, Tensor)}
    try:
        before = _build(model, {})
    except Exception as error:
        raise resizes[0].refusal(
            f"{type(model).__name__} cannot be built from its config alone, so the new one cannot "
            "be checked. Use gw.ablate, which keeps the size."
        ) from error
    wanted = _shapes(before)
    for name, module in modules.items():
        for attribute in [a for key, a in tensors if key == id(module)]:
            wanted[join(name, attribute)] = tensors[id(module), attribute].shape
    fields: Fields = {}
    after, rejection = before, None
    for candidate in _candidates(model.config, resizes):
        if not (wrong := _differing(after, wanted)):
            break
        try:
            built = _build(model, fields | candidate)
        except Exception as error:
            rejection = error
            continue
        if _differing(built, wanted) < wrong:
            fields, after = fields | candidate, built
    if wrong := _differing(after, wanted):
        raise _inexpressible(resizes, owner, min(wrong), rejection) from rejection
    return [
        *_field_edits(model, modules, fields),
        *_attribute_edits(modules, before, after, resizes),
    ]


def _inexpressible(
    resizes: list[Resize], owner: str, name: str, rejection: Exception | None
) -> Exception:
    full = join(owner, name)
    resize = next((r for r in resizes if full.startswith(f"{r.block.name}.")), resizes[0])
    if rejection is not None:
        said = str(rejection).strip().splitlines()[-1:] or [type(rejection).__name__]
        cause = f"transformers rejects a config with {resize.count} ({said[0].strip()[:150]})"
    else:
        cause = f"no config gives the model these sizes, as at {full!r}"
    need = ", and heads need a head_dim of their own and no norm across them"
    return resize.refusal(
        f"{cause}. Every layer must change alike{need if resize.is_attention else ''}. "
        "gw.ablate has no such limits."
    )


def _configs(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, config
    for name, value in vars(config).items():
        if _is(value, "PreTrainedConfig"):
            yield from _configs(value, (*path, name))


def _candidates(config: Any, resizes: list[Resize]) -> Iterator[Fields]:
    """Yield the changes of a config that could give the blocks their new sizes."""
    distinct = {(r.is_attention, r.block.count, r.groups, r.count): r for r in resizes}
    for resize in distinct.values():
        for path, each in _configs(config):
            values = {name: v for name, v in vars(each).items() if v is None or type(v) is int}
            if resize.is_attention:
                counts = (resize.block.count, resize.groups)
                heads = {n: v for n, v in values.items() if "head" in n and "dim" not in n}
                found = {(path, n): resize.scaled(v) for n, v in heads.items() if v in counts}
                # Some models read a `head_dim` that their config does not have by default.
                yield from (found, found | {(path, "head_dim"): resize.block.size}) if found else ()
                continue
            for name, value in values.items():
                if value == resize.block.count or (value is None and name in _OPTIONAL_UNIT_FIELDS):
                    yield {(path, name): resize.count}


def _build(model: Any, fields: Fields) -> nn.Module:
    config = copy.deepcopy(model.config)
    for (path, name), value in fields.items():
        vars(dict(_configs(config))[path])[name] = value
    # Through a dict, as a saved config goes, so that it is validated and derived fields follow.
    config = type(config).from_dict(config.to_dict())
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        built: nn.Module = type(model)(config)
    return built


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def _differing(model: nn.Module, wanted: dict[str, torch.Size]) -> set[str]:
    return {name for name, _ in _shapes(model).items() ^ wanted.items()}


def _field_edits(model: Any, modules: dict[str, nn.Module], fields: Fields) -> Iterator[Edit]:
    configs = dict(_configs(model.config))
    held = {id(c): c for m in modules.values() if (c := vars(m).get("config")) is not None}
    for (path, name), value in fields.items():
        yield Edit(configs[path], name, value)
        # Parts of a model may hold copies of the config, as T5's encoder and decoder do.
        for other in held.values():
            is_copy = type(other) is type(configs[path])
            if is_copy and id(other) not in map(id, configs.values()):
                yield Edit(other, name, value)


def _attribute_edits(
    modules: dict[str, nn.Module], before: nn.Module, after: nn.Module, resizes: list[Resize]
) -> Iterator[Edit]:
    """Yield the sizes that the new config gives the modules. Any other difference is refused."""
    old = dict(named_modules(before))
    for name, module in named_modules(after):
        for attribute, value in vars(module).items():
            if type(value) in (int, float) and vars(old[name]).get(attribute) != value:
                if type(value) is float:
                    raise resizes[0].refusal(
                        f"the new config would also change {join(name, attribute)!r}, and with it "
                        "the output. Use gw.ablate, which keeps the size."
                    )
                if name in modules:
                    yield Edit(modules[name], attribute, value)
