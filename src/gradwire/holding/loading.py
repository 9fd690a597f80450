"""What a checkpoint means for entries that are held at zero.

Its values there are set aside, and an ablation gives those back. But a checkpoint that was saved
under the ablation has zeros there, which must not replace the real values. One layer cannot tell
(its biases may well be zero), so each ablation decides once the whole load is over.
"""

from collections.abc import Iterable

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask
from gradwire.core.shards import gathered
from gradwire.holding.record import Claim, Record
from gradwire.holding.stash import Stash, minus, union


def receive(record: Record, load: object) -> None:
    """Set aside what `load` has just put in the entries that must be zero, and zero them."""
    if record.zeros and record.fits and not record.tensor.is_meta:
        record.loaded = Stash.take(gathered(record.tensor.detach()), record.zeros)
        record.load = load
        record.zero()


def settle(records: Iterable[Record], ongoing: object | None = None) -> None:
    """Decide what the ablations will give back, after each load but the `ongoing` one."""
    waiting = [r for r in records if r.load is not None and r.load is not ongoing]
    replaced: set[Claim] = set()
    for record in waiting:
        if record.loaded and record.ablated:
            whole = record.loaded.over()
            for claim, cover in record.claims.items():
                if claim.kind == "ablate" and Stash.take(whole, cover).values.any():
                    replaced.add(claim)
    for record in waiting:
        record.load = None
        if record.loaded and record.saved and record.ablated:
            claims = record.claims.items()
            kept = union(
                c for claim, c in claims if claim.kind == "ablate" and claim not in replaced
            )
            whole = record.loaded.over()
            if kept:
                whole = Stash.take(record.saved.over(), kept).over(whole)
            record.saved = Stash.take(whole, record.ablated)
        if not record.pruned:
            record.loaded = None


def give_back(record: Record, released: EntryMask) -> None:
    """Give a checkpoint's values to entries that were zeroed only because its mask came later."""
    if record.loaded and (free := minus(released, record.zeros)):
        entries.assign_(record.tensor, free, record.loaded.over())
