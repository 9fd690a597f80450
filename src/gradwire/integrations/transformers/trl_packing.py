"""Carry routing columns through `SFTTrainer`'s packing, which keeps only tokens and labels.

The trainer packs as it is made, before `route_trainer` can see it. So importing this file makes
each `SFTTrainer` remember the dataset that it was given, which can then be prepared again.
"""

import copy
import inspect
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from gradwire.core.errors import RoutingError
from gradwire.core.extras import require
from gradwire.integrations.collating import row_value, wrong_length
from gradwire.integrations.route_sources import Source, label_of, read
from gradwire.integrations.transformers.library import transformers
from gradwire.torch_compat.hf_trainer import PREPARE_DATASET, SFT_MODULE, check_packing_names
from gradwire.torch_compat.other_libraries import changed_library
from gradwire.torch_compat.patching import wrap

_preparations: WeakKeyDictionary[Any, tuple[dict[str, Any], Any]] = WeakKeyDictionary()
"""By trainer: the arguments with which it prepared its training data, and what came out."""


def _prepare(inner: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = inner(trainer, *args, **kwargs)
    given = dict(inspect.signature(inner).bind(trainer, *args, **kwargs).arguments)
    if given.get("dataset_name") == "train":
        del given["self"]
        _preparations[trainer] = given, prepared
    return prepared


def _patch_if_sft(cls: type) -> None:
    if cls.__module__ == SFT_MODULE and PREPARE_DATASET in vars(cls):
        wrap(cls, PREPARE_DATASET, _prepare)


def _on_subclass(inner: Callable[..., None], **kwargs: Any) -> None:
    inner(**kwargs)
    _patch_if_sft(inner.__self__)  # type: ignore[attr-defined]


def _patch_subclasses(cls: type[object]) -> None:
    for subclass in cls.__subclasses__():
        _patch_if_sft(subclass)
        _patch_subclasses(subclass)


# TRL may be imported before this file, after it, or never.
_patch_subclasses(transformers.Trainer)
wrap(transformers.Trainer, "__init_subclass__", _on_subclass)


def given_dataset(trainer: Any) -> Any:
    """Return the dataset from which an `SFTTrainer` has prepared its present one, or `None`."""
    given, prepared = _preparations.get(trainer, ({}, None))
    return given["dataset"] if prepared is trainer.train_dataset else None


def was_seen_preparing(trainer: Any) -> bool:
    """Whether an `SFTTrainer` has prepared its training data since this file was imported."""
    return trainer in _preparations


def prepare_again(trainer: Any, dataset: Any) -> Any:
    """Prepare, in place of `given_dataset`, one that has further columns. It is not packed."""
    return _prepared(trainer, _preparations[trainer][0] | {"dataset": dataset})


def _prepared(trainer: Any, arguments: dict[str, Any]) -> Any:
    remembered = _preparations[trainer]
    try:
        return getattr(trainer, PREPARE_DATASET)(**arguments)
    finally:
        _preparations[trainer] = remembered


def pack_with_columns(trainer: Any, columns: Mapping[str, Source]) -> Any:
    """Return the trainer's packed dataset, with each source's value for each token."""
    return pack_again(trainer, partial(_for_each_token, columns=dict(columns)), list(columns))


def pack_again(
    trainer: Any, for_each_token: Callable[[Any], Any], columns: list[str], dataset: Any = None
) -> Any:
    """Return the trainer's packed dataset, with the `columns` that a function makes for a row.

    `dataset` is `given_dataset` with further columns, if the function needs any.
    """
    check_packing_names(trainer)
    given, prepared = _preparations.get(trainer, ({}, None))
    if prepared is not trainer.train_dataset:
        raise RoutingError(
            "SFTTrainer's packing has dropped the dataset's columns. Import "
            "gradwire.integrations.transformers before you make the trainer, and leave its "
            "train_dataset as it is."
        )
    args, unpacked = given["args"], copy.copy(given["args"])
    unpacked.max_length, unpacked.shuffle_dataset = None, False
    given = given if dataset is None else given | {"dataset": dataset}
    rows = _prepared(trainer, given | {"args": unpacked, "packing": False})
    is_stream = not hasattr(rows, "__len__")
    # `datasets` would find last run's values in its cache, if a function has changed only inside.
    uncached = {} if is_stream else {"new_fingerprint": uuid.uuid4().hex}
    rows = rows.map(for_each_token, **uncached)
    # These steps are the trainer's own, so that the rows come out as they did.
    rows = rows.select_columns(["input_ids", "labels", *columns])
    rows = rows.shuffle(seed=args.seed) if args.shuffle_dataset else rows
    options = {} if is_stream else {"num_proc": args.dataset_num_proc}
    rows = require("trl", "trl").pack_dataset(rows, args.max_length, args.packing_strategy, options)
    rows = rows.shuffle(seed=args.seed) if args.shuffle_dataset else rows
    if not is_stream and not _are_alike(rows, prepared):
        raise changed_library("trl", "has changed the steps of packing")
    return rows


def _are_alike(own: Any, theirs: Any) -> bool:
    """Compare two datasets by their lengths and their first rows."""
    first = own[0]
    is_same = all(key in first and list(first[key]) == list(v) for key, v in theirs[0].items())
    return is_same and len(own) == len(theirs)


def _for_each_token(row: Mapping[str, Any], columns: Mapping[str, Source]) -> dict[str, Any]:
    found, length = {}, len(row["input_ids"])
    for key, source in columns.items():
        label = label_of(key, source)
        value = row_value(read(source, row), label)
        if value.ndim and len(value) != length:
            raise wrong_length(label, len(value), length, "input_ids")
        found[key] = value.double().expand(length).tolist()
    return found
