import itertools
import json
import pickle
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shmring.torch
from bench.file_server import serving
from shmring import BatchError, RingLoader, StateError
from shmring.data import Documents, Mix, Packed, Parquet
from tests.engine.support import At, die
from tests.support import Computed

pytestmark = pytest.mark.rest

LENGTHS = np.random.RandomState(0).randint(0, 30, 80)


def documents(lengths):
    """Token `t` of document `d` is `1000 * (d + 1) + t`."""
    return [1000 * (number + 1) + np.arange(length) for number, length in enumerate(lengths)]


def packed(samples, length, **options):
    lengths = [len(s["input_ids"] if isinstance(s, dict) else s) for s in samples]
    return Packed(samples, length, lengths=lengths, **options)


def listed(batches):
    return [{name: field.tolist() for name, field in batch.items()} for batch in batches]


def test_a_row_has_tokens_positions_and_labels():
    assert listed(packed([[1, 2], [3, 4, 5], [6, 7, 8, 9, 10, 11]], 7)) == [
        {
            "input_ids": [3, 4, 5, 1, 2, 0, 0],
            "position_ids": [0, 1, 2, 0, 1, 0, 1],
            "labels": [-100, 4, 5, -100, 2, -100, -100],
        },
        {
            "input_ids": [6, 7, 8, 9, 10, 11, 0],
            "position_ids": [0, 1, 2, 3, 4, 5, 0],
            "labels": [-100, 7, 8, 9, 10, 11, -100],
        },
    ]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 40), max_size=40), st.integers(1, 90), st.booleans())
def test_every_token_comes_once_with_its_position_and_label(lengths, length, split):
    length = length if split else max([length, *lengths])
    docs, pieces = documents([*lengths, 1]), []
    for row in packed(docs, length, split=split):
        assert all(field.shape == (length,) and field.dtype == np.int64 for field in row.values())
        tokens, starts = row["input_ids"], np.flatnonzero(row["position_ids"] == 0)
        ignored = (row["position_ids"] == 0) | (tokens == 0)
        assert starts[0] == 0 and (row["labels"] == np.where(ignored, -100, tokens)).all()
        for part in np.split(row["position_ids"], starts[1:]):
            assert part.tolist() == list(range(len(part)))
        pieces += [part.tolist() for part in np.split(tokens, starts[1:]) if part.any()]
    if split:
        assert list(itertools.chain(*pieces)) == np.concatenate(docs).tolist()
        assert all(piece[0] // 1000 == piece[-1] // 1000 for piece in pieces)
    else:
        assert sorted(pieces) == [doc.tolist() for doc in docs if len(doc)]


@pytest.mark.parametrize(
    ("mean", "sigma", "length"), [(6, 1, 8192), (6, 1, 2048), (7, 0.4, 8192), (5, 0.5, 512)]
)
def test_log_normal_lengths_fill_the_rows(mean, sigma, length):
    lengths = np.random.RandomState(1).lognormal(mean, sigma, 50_000).astype(int).clip(1, length)
    for split in False, True:
        rows = Packed(range(len(lengths)), length, lengths=lengths, split=split)
        assert 0.995 < lengths.sum() / (len(rows) * length) <= 1


def test_rows_lie_near_their_documents_and_no_document_is_lost_between_stretches():
    lengths = np.random.RandomState(2).randint(0, 9, 12_000)
    rows = Packed(Computed(12_000, lambda n: [n + 1] * lengths[n]), 8, lengths=lengths)
    tokens = np.array([row["input_ids"] for row in rows])
    assert np.bincount(tokens.ravel(), minlength=12_001)[1:].tolist() == lengths.tolist()
    expected = np.linspace(0, 12_000, len(rows))[:, None]
    assert np.abs(tokens - expected)[tokens > 0].max() < 3000


def test_rows_stay_as_saved_states_know_them():
    rows = [row["input_ids"].tolist() for row in packed(documents(LENGTHS), 50)]
    assert zlib.crc32(repr(rows).encode()) == 1987709442


@pytest.mark.parametrize("split", [False, True])
def test_other_fields_with_an_entry_for_each_token_are_packed_alike(split):
    def sample(tokens):
        return {
            "input_ids": tokens.astype(np.uint32),
            "labels": torch.tensor(np.where(tokens % 2, tokens + 1, -100)),
            "weights": (tokens / 4).tolist(),
            "pairs": np.stack([tokens, -tokens], axis=1).astype(np.int32),
            "attention_mask": [1] * len(tokens),
            "position_ids": np.arange(len(tokens)),
            "text": "words",
            "words": ["a", "b"],
            "id": 7,
        }

    for row in packed(list(map(sample, documents(LENGTHS))), 40, split=split):
        assert {*row} == {"input_ids", "labels", "position_ids", "weights", "pairs"}
        tokens, is_first = row["input_ids"], row["position_ids"] == 0
        assert (row["labels"] == np.where((tokens % 2 == 1) & ~is_first, tokens + 1, -100)).all()
        assert (row["weights"] * 4 == tokens).all() and row["pairs"].dtype == np.int32
        assert (row["pairs"] == tokens[:, None] * [1, -1]).all()


@pytest.mark.parametrize("dtypes", [("i1", "i1"), ("i2", "i4"), ("i4", "u2")])
def test_tokens_and_labels_are_int64_whatever_the_documents_have(dtypes):
    row = packed([dict.fromkeys(["input_ids", "labels"], np.ones(2, d)) for d in dtypes], 5)[0]
    assert {array.dtype for array in row.values()} == {np.dtype(np.int64)}
    assert row["labels"].tolist() == [-100, 1, -100, 1, -100]


def test_fields_chooses_the_other_fields_and_the_documents_are_never_changed():
    sample = {"input_ids": np.array([1, 2]), "labels": np.array([3, 4]), "a": [5, 6], "b": [7]}
    (row,) = listed(packed([sample], 2, fields=["a"]))
    assert row == {"input_ids": [1, 2], "labels": [-100, 4], "a": [5, 6], "position_ids": [0, 1]}
    assert sample["labels"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        ({"input_ids": [1, 2, 3]}, "Document 1 has 3 tokens, but lengths says 2"),
        ({"input_ids": [1, 2], "labels": None}, "'labels' of document 1 must be a flat list"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 tokens, but 1 entries in 'labels'"),
        ({"input_ids": [1, 2], "tags": [1]}, "1 entries in 'tags'.*fields="),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "Document 0 has no array 'labels'"),
        ({"input_ids": [1, 2], "labels": None}, "'labels' of document 1"),
        ({"input_ids": [1, 2], "weights": [1, None]}, "'weights' of document 1"),
        ({"input_ids": np.ma.array([1, 2], mask=[0, 1])}, "'input_ids' of document 1"),
        ({"input_ids": [1.5, 2]}, "array of integers"),
        ({"input_ids": [[1], [2]]}, "array of integers"),
        ({"input_ids": np.array([1, 2**63], np.uint64)}, "array of integers"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "Tokenize without padding"),
        ({"input_ids": [1, 2], "position_ids": [5, 6]}, "do not count from 0"),
        ({"tokens": [1, 2]}, r"no 'input_ids', only \['tokens'\]"),
    ],
)
def test_a_document_that_does_not_fit_is_its_rows_error(other, problem):
    with pytest.raises(BatchError, match=problem):
        Packed([{"input_ids": [1, 2]}, other], 4, lengths=[2, 2])[0]


@pytest.mark.parametrize(
    ("dataset", "lengths", "problem"),
    [
        ([[1], [1] * 9], [1, 9], "Sample 1 has 9 tokens.*split=True"),
        ([[1]], None, "Pass lengths="),
        (Mix([[[1], [2, 3]]], [1], shuffle=True), [1, 2], "Pack each source, and mix those"),
        ([[1]], [1, 1], "2 entries, but the dataset has 1"),
        ([[]], [0], "nothing to pack"),
        ({1}, [1], "must be indexed"),
    ],
)
def test_what_cannot_be_packed_is_refused_at_construction(dataset, lengths, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Packed(dataset, 8, lengths=lengths)


@pytest.mark.parametrize("split", [False, True])
def test_every_loader_gives_the_same_rows_even_through_killed_workers(split):
    docs = documents(LENGTHS)
    rows = packed(docs, 40, split=split)
    wanted = listed(torch.utils.data.DataLoader(rows, 4, num_workers=2))
    assert listed(shmring.torch.DataLoader(rows, 4, num_workers=2)) == wanted
    with RingLoader(pickle.loads(pickle.dumps(rows)), 4, num_workers=0) as loader:
        assert listed(loader) == wanted
    mishap = At(range(20, 30), die, times=2)
    dying = Packed(Computed(80, lambda n: mishap(n) or docs[n]), 40, lengths=LENGTHS, split=split)
    with RingLoader(dying, 4, num_workers=2) as loader, pytest.warns(RuntimeWarning, match="KILL"):
        assert listed(loader) == wanted


def test_a_state_resumes_on_another_world_size_and_refuses_another_packing():
    def loader(world_size, rank=0):
        mix = Mix([packed(documents(LENGTHS), 40)], [1], 24)
        options = {"shuffle": True, "seed": 0, "num_workers": 0}
        return RingLoader(mix, 4 // world_size, rank=rank, world_size=world_size, **options)

    next(batches := iter(first := loader(1)))
    state, shards = json.loads(json.dumps(first.state_dict())), [loader(2, 0), loader(2, 1)]
    for shard in shards:
        shard.load_state_dict(state)
    for whole, *halves in zip(*map(listed, [batches, *shards]), strict=True):
        assert sorted(whole["labels"]) == sorted(halves[0]["labels"] + halves[1]["labels"])
    rows, reversed_rows = (packed(documents(n), 40, split=True) for n in (LENGTHS, LENGTHS[::-1]))
    with pytest.raises(StateError, match="saved with packing="):
        RingLoader(reversed_rows).load_state_dict(RingLoader(rows).state_dict())


@pytest.mark.parametrize("split", [False, True])
def test_parquet_knows_its_lengths_and_a_decode_that_changes_them_is_noticed(tmp_path, split):
    samples = [{"input_ids": d, "weights": d / 2, "text": "a"} for d in documents(LENGTHS)]
    pq.write_table(pa.Table.from_pylist(samples), tmp_path / "a.parquet", row_group_size=16)
    with RingLoader(Packed(Parquet(tmp_path), 40, split=split), None, num_workers=2) as loader:
        assert listed(loader) == listed(packed(samples, 40, split=split))
    longer = Parquet(tmp_path, decode=lambda row: {"input_ids": [*row["input_ids"], 2]})
    with pytest.raises(BatchError, match="after any decode"):
        Packed(longer, 40, split=split)[0]


@pytest.mark.parametrize("files", ["megatron/wide", "datatrove/narrow"])
def test_documents_are_packed_by_their_own_boundaries_and_long_ones_are_read_in_parts(
    files, monkeypatch
):
    class Reversed(Documents):
        def __getitem__(self, index):
            return super().__getitem__(index)[::-1]

    folder = Path(__file__).parent / "formats/by_tools" / files
    for docs in Documents(folder), Reversed(folder):
        for length, split in (40, False), (8, True):
            wanted = listed(packed(list(docs), length, split=split))
            assert listed(Packed(docs, length, split=split)) == wanted
    monkeypatch.setattr(Documents, "__getitem__", None)
    assert len(list(Packed(Documents(folder), 8, split=True))) == 8


def test_the_datasets_own_set_epoch_is_called():
    class Masked(Computed):
        def set_epoch(self, epoch):
            self.make = lambda index: [epoch]

    with RingLoader(Packed(Masked(2, None), 2, lengths=[1, 1]), num_workers=1) as loader:
        assert [next(iter(loader))["input_ids"].tolist() for _ in range(2)] == [[[0, 0]], [[1, 1]]]
    assert not hasattr(packed([[1]], 1), "set_epoch")


@pytest.mark.parametrize(("length", "split"), [(40, False), (12, True)])
def test_documents_at_a_url_give_the_rows_of_the_local_files(length, split):
    folder = Path(__file__).parent / "formats/by_tools/megatron/wide"
    with serving(folder) as url:
        rows = Packed(Documents(f"{url}/text_document"), length, split=split)
        with RingLoader(rows, None, num_workers=2) as loader:
            assert listed(loader) == listed(Packed(Documents(folder), length, split=split))


@pytest.mark.parametrize("sizes", [(200_000, 3, 50_000), (100_000, 100_000)])
def test_a_row_copies_only_its_part_of_a_long_document_in_parquet(tmp_path, sizes):
    tokens = np.arange(sum(sizes), dtype=np.uint32)
    documents = np.split(tokens, np.cumsum(sizes)[:-1])
    table = pa.table({"input_ids": documents, "weights": [-each for each in documents]})
    pq.write_table(table, tmp_path / "books.parquet")
    packed = Packed(Parquet(tmp_path), 1000, split=True)
    rows = list(packed)
    for name, wanted in ("input_ids", tokens), ("weights", -tokens):
        assert np.array_equal(np.concatenate([row[name] for row in rows])[: len(tokens)], wanted)
    tracemalloc.start()
    try:
        packed[7]
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
