"""How TRL's trainers make their batches. This does not import TRL for any other trainer."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from gradwire.core.errors import RoutingError
from gradwire.integrations.collating import Collate
from gradwire.integrations.route_sources import Source
from gradwire.integrations.transformers.trl_packing import pack_with_columns
from gradwire.integrations.transformers.unsupported import check_attention
from gradwire.torch_compat.other_libraries import require_names

_PAIRED = {"DPOTrainer", "RewardTrainer"}
"""Their batches hold each row's chosen answer, and then each row's rejected one."""
_GENERATING = {"GRPOTrainer", "RLOOTrainer"}
_FUSED = {"SFTTrainer", "DPOTrainer", "KTOTrainer", *_GENERATING}
"""They compute log-probabilities in a custom function, which the engine knows by its name."""
_SUPPORTED = _FUSED | _PAIRED
_LOSSES_BY_PAIR = """
    apo_down apo_zero bco_pair discopop exo_pair hinge ipo nca_pair robust sft sigmoid sigmoid_norm
    sppo_hard udpo
"""
"""The loss types of `DPOTrainer` in which no pair's term reads another pair."""


def trl_trainers(trainer: Any) -> set[str]:
    """Return the names of TRL's trainers of which this is one."""
    names = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}
    return names - {"_BaseTrainer", "BaseTrainer"}


def generates(trainer: Any) -> bool:
    """Whether the trainer learns from completions that it generates."""
    return bool(trl_trainers(trainer) & _GENERATING)


def answers_per_row(trainer: Any) -> int:
    """Return how many times over the trainer's batches have their rows."""
    return 2 if trl_trainers(trainer) & _PAIRED else 1


def prepare_trl(
    trainer: Any, columns: dict[str, Source], allows_mixing: bool, undo: ExitStack
) -> None:
    """Check a trainer of TRL's, and put `columns` through its packing.

    Packing stores each value in the dataset under its key, so `columns` is edited to read that.
    """
    classes = trl_trainers(trainer)
    if unsupported := classes - _SUPPORTED:
        raise RoutingError(
            f"route_trainer does not know how TRL's {min(unsupported)} makes batches from rows. "
            f"Use one of {', '.join(sorted(_SUPPORTED))}."
        )
    if classes & _FUSED:
        require_names("trl", sys.modules["trl"], "kernels.ChunkedLogProbFunction")
    if columns and "DPOTrainer" in classes and not allows_mixing:
        _check_loss_types(trainer.args.loss_type)
    if columns and "SFTTrainer" in classes and has_packed(trainer):
        undo.callback(setattr, trainer, "train_dataset", trainer.train_dataset)
        trainer.train_dataset = pack_with_columns(trainer, columns)
        columns.update({key: key for key in columns})


def _check_loss_types(given: str | list[str]) -> None:
    for name in [given] if isinstance(given, str) else given:
        if name not in _LOSSES_BY_PAIR.split():
            how = "sorts the batch, so" if name.startswith("aot") else "is unknown, so perhaps"
            raise RoutingError(
                f"DPO's loss_type={name!r} {how} one pair's loss reads other pairs, and would "
                "teach their regions. Use another loss_type, such as 'sigmoid'."
            )


def truncation(trainer: Any) -> slice | None:
    """Return the tokens that an `SFTTrainer` has kept of each row, if it has cut long ones."""
    args = trainer.args
    if "SFTTrainer" not in trl_trainers(trainer) or args.packing or args.max_length is None:
        return None
    is_end = getattr(args, "truncation_mode", None) == "keep_end"
    return slice(-args.max_length, None) if is_end else slice(args.max_length)


def _check_packing(trainer: Any) -> None:
    args = trainer.args
    if args.packing and args.packing_strategy == "wrapped":
        raise RoutingError(
            "Under packing_strategy='wrapped', documents attend to each other, so one would teach "
            "the regions of another. Use packing_strategy='bfd' or 'bfd_split'."
        )
    if args.packing or args.padding_free:
        check_attention(trainer.model)


@dataclass(frozen=True)
class _PairCollator:
    """Gives both answers of a row the values that `inner` has put under `keys`."""

    inner: Collate
    keys: list[str]

    def __call__(self, rows: list[Any]) -> Any:
        batch = self.inner(rows)
        for key in self.keys:
            if len(batch[key]) == len(rows):  # else the user's collator has made it for both
                batch[key] = torch.cat([batch[key], batch[key]])
        return batch


def for_pairs(trainer: Any, collator: Collate, keys: list[str]) -> Collate:
    """Wrap a collator that puts values under `keys`, if the trainer's rows are pairs."""
    return _PairCollator(collator, keys) if trl_trainers(trainer) & _PAIRED else collator


def has_packed(trainer: Any) -> bool:
    """Whether an `SFTTrainer` has packed its rows. Packing that cannot be followed is refused."""
    _check_packing(trainer)
    return bool(trainer.args.packing) and prepares_dataset(trainer)


def prepares_dataset(trainer: Any) -> bool:
    """Whether an `SFTTrainer` tokenizes, filters and shuffles its rows as it is made."""
    return not (trainer.args.dataset_kwargs or {}).get("skip_prepare_dataset")
