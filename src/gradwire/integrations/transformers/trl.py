"""What `route_trainer` does for TRL's trainers. It does not import TRL for any other trainer."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from gradwire.core.errors import RoutingError
from gradwire.integrations.collating import Collate
from gradwire.integrations.route_sources import Source
from gradwire.integrations.transformers.trl_loss import chunked_log_probs
from gradwire.integrations.transformers.trl_packing import pack_with_columns
from gradwire.parameter_uses.custom_ops.registry import register_op
from gradwire.torch_compat.hf_trainer import attention_implementation

_PAIRED = {"DPOTrainer", "RewardTrainer"}
"""Their batches hold each row's chosen answer, and then each row's rejected one."""
_SUPPORTED = {"_BaseTrainer", "BaseTrainer", "SFTTrainer", *_PAIRED}


def _trl_classes(trainer: Any) -> set[str]:
    return {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}


def prepare_trl(trainer: Any, columns: dict[str, Source], undo: ExitStack) -> None:
    """Register TRL's loss, and put `columns` through packing. Their sources may be replaced."""
    if not (classes := _trl_classes(trainer)):
        return
    if unsupported := classes - _SUPPORTED:
        raise RoutingError(
            f"route_trainer does not know how TRL's {min(unsupported)} makes batches from rows. "
            "Use SFTTrainer, DPOTrainer or RewardTrainer; or subclass it, and call "
            "router.batch(...) around its compute_loss."
        )
    if function := getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None):
        undo.callback(register_op(function, like=chunked_log_probs).remove)
    if columns and "SFTTrainer" in classes:
        _check_packing(trainer)
        is_prepared_by_user = (trainer.args.dataset_kwargs or {}).get("skip_prepare_dataset")
        if trainer.args.packing and not is_prepared_by_user:
            undo.callback(setattr, trainer, "train_dataset", trainer.train_dataset)
            trainer.train_dataset = pack_with_columns(trainer, columns)
            columns.update({key: key for key in columns})


def _check_packing(trainer: Any) -> None:
    args = trainer.args
    if args.packing and args.packing_strategy == "wrapped":
        raise RoutingError(
            "Under packing_strategy='wrapped', documents attend to each other, so one would teach "
            "the regions of another. Use packing_strategy='bfd' or 'bfd_split'."
        )
    if (args.packing or args.padding_free) and attention_implementation(trainer.model) == "eager":
        raise RoutingError(
            "Routing cannot check that attn_implementation='eager' keeps packed documents apart. "
            "Load the model with attn_implementation='sdpa'."
        )


def is_packed(trainer: Any, batch: Mapping[str, Any]) -> bool:
    """Whether the lines of a batch may hold several documents, as `SFTTrainer` packs them."""
    has_documents = "position_ids" in batch and "attention_mask" not in batch
    return has_documents and "SFTTrainer" in _trl_classes(trainer)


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
    return _PairCollator(collator, keys) if _trl_classes(trainer) & _PAIRED else collator
