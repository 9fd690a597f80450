"""Columns follow their rows and tokens through real collators."""

import pickle

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import gradwire as gw
from gradwire.integrations import with_columns
from tests.integrations import reference as r


@given(
    st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=4), min_size=1, max_size=5),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, False, True]),
)
def test_rows_that_resemble_each_other_on_any_side_in_any_order(sequences, side, descending):
    rows = [
        {"input_ids": ids, "row": n, "token": [10 * n + t for t in range(len(ids))]}
        for n, ids in enumerate(sequences)
    ]

    def ordered(rows):
        if descending is None:
            return rows
        return sorted(rows, key=lambda row: len(row["input_ids"]), reverse=descending)

    def collate(rows):
        ids = [torch.tensor(row["input_ids"]) for row in ordered(rows)]
        return {"input_ids": pad_sequence(ids, batch_first=True, padding_side=side)}

    batch, width = with_columns(collate, "row", "token")(rows), max(map(len, sequences))
    assert batch["row"].tolist() == [row["row"] for row in ordered(rows)]
    for line, row in zip(batch["token"].tolist(), ordered(rows), strict=True):
        own, spare = row["token"], width - len(row["token"])
        assert line == (own + own[-1:] * spare if side == "right" else own[:1] * spare + own)


def test_masked_tokens_are_found_through_the_labels():
    rows = [{"input_ids": row["input_ids"], "copy": row["input_ids"]} for row in r.rows()]
    collate = with_columns(r.collator("left", mlm=True, mlm_probability=0.9), "copy")
    batch = pickle.loads(pickle.dumps(collate))(rows)
    hidden = batch["labels"] != -100
    assert (batch["input_ids"] != batch["copy"])[hidden].any()
    assert torch.equal(batch["copy"][hidden], batch["labels"][hidden])


def test_numbers_and_lists_mix_in_a_column_when_packed():
    rows = [{"input_ids": [3, 4], "w": 2}, {"input_ids": [5, 6, 7], "w": [0.5, 0, 1]}]
    batch = with_columns(transformers.DataCollatorWithFlattening(), "w")(rows)
    assert batch["w"].tolist() == [[2, 2, 0.5, 0, 1]]


def prefixing(rows):
    ids = torch.tensor([[9, *row["input_ids"], 9] for row in rows])
    return {"input_ids": ids, "made": ids > 3}


def test_a_collator_that_changes_the_tokens_keeps_the_order_or_makes_the_column():
    rows = [{"input_ids": [3, 4], "w": 2}, {"input_ids": [5, 1], "w": 3}]
    batch = with_columns(prefixing, "w", "made")(rows)
    assert batch["w"].tolist() == [2, 3] and torch.equal(batch["made"], batch["input_ids"] > 3)


@pytest.mark.parametrize(
    ("collate", "value", "message"),
    [
        (r.collator(), [1, 0, 1], "'w' has 3 values in a row that has 2 tokens"),
        (r.collator(), None, "'w' is None in one row"),
        (r.collator(), "yes", "'w' is 'yes' in one row"),
        (r.collator(), [[1], [0]], r"'w' has shape \(2, 1\)"),
        (prefixing, [1, 0], "Have the collator make this column"),
        (tuple, 1, "returned a tuple"),
    ],
)
def test_bad_columns(collate, value, message):
    with pytest.raises(gw.RoutingError, match=message):
        with_columns(collate, "w")([{"input_ids": [3, 4], "w": value}])
