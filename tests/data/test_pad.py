import collections
import dataclasses
import functools

import numpy as np
import pytest
import torch

import shmring.torch
from shmring import BatchError, RingLoader
from shmring._batch.stacking import collate_into
from shmring._batch.writer import SlotWriter
from shmring._slots.segment import Segment
from shmring.data import pad
from tests.support import one_batch

pytestmark = pytest.mark.rest

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Clip:
    frames: np.ndarray
    words: list


def test_any_structure_is_padded_and_the_rest_collated():
    def make(n):
        clip = Clip(np.ones((n, 3 - n), np.float16), ["word"] * n)
        return {"ids": list(range(1, n + 1)), "pair": Pair([[n, n]] * n, n / 2), "clip": clip}

    batch = one_batch([{**make(n), "name": str(n)} for n in (2, 0, 1)], collate_fn=pad)
    assert (batch["ids"].dtype, batch["ids"].tolist()) == (np.int64, [[1, 2], [0, 0], [1, 0]])
    assert batch["pair"].left.tolist() == [[[2, 2]] * 2, [[0, 0]] * 2, [[1, 1], [0, 0]]]
    assert batch["pair"].right.tolist() == [1, 0, 0.5] and batch["name"] == ["2", "0", "1"]
    frames = batch["clip"].frames
    assert (frames.shape, frames.dtype, frames.sum()) == ((3, 2, 3), np.float16, 4)
    assert batch["clip"].words == [["word"] * 2, [], ["word"]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, shmring.torch.DataLoader])
def test_tensors_come_as_pad_sequence_gives_them(kind, dtype):
    rows = [torch.ones(n, 2, dtype=dtype) for n in (3, 1, 2)]
    (batch,) = kind(rows, 3, collate_fn=functools.partial(pad, value=-1), num_workers=1)
    wanted = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    assert batch.dtype == dtype and torch.equal(batch, wanted)


def test_each_field_may_have_its_value_and_lengths_a_multiple():
    samples = [{"ids": [5] * n, "labels": [6] * n} for n in (1, 3)]
    batch = pad(samples, value={"labels": -100}, multiple=4)
    assert batch["ids"].tolist() == [[5, 0, 0, 0], [5, 5, 5, 0]]
    assert batch["labels"][0].tolist() == [6, -100, -100, -100]


def test_padding_never_shows_an_older_batch():
    rows = [np.full(n, 7) for n in [20_000] * 16 + [20_000, 1] * 8]
    with RingLoader(rows, 2, collate_fn=pad, num_workers=1) as loader:
        assert [int(batch.sum()) // 7 for batch in loader] == [40_000] * 8 + [20_001] * 8


def test_the_batch_lies_in_the_slot_only_once():
    header = collate_into(SlotWriter(Segment()), pad, [np.ones(10_000, np.uint8)] * 2)
    assert header.nbytes == 20_000


@pytest.mark.parametrize(
    ("samples", "value", "problem"),
    [
        ([np.ones(2, np.uint8)], -100, "cannot hold the padding -100"),
        ([np.ones(2, np.int8)], 128, "cannot hold the padding 128"),
        ([[1]], 0.5, "cannot hold the padding"),
        ([[2**63 - 1], [0.5]], 0, "No one dtype"),
        ([[1], [[1]]], 0, "equally many axes"),
        ([[[1], [1, 2]]], 0, "equally long"),
        ([{"a": [1]}, {"b": [1]}], 0, "in the first sample, but not in all"),
        ([None, [1]], 0, "holds numbers in some samples"),
        ([{"labels": [1]}], {"label": -100}, "no such field"),
    ],
)
def test_nothing_is_changed_or_guessed_in_silence(samples, value, problem):
    with pytest.raises(BatchError, match=problem):
        pad(samples, value=value)


@pytest.mark.parametrize(
    "rows",
    [
        [[2**63 + 1, 12345], [7]],
        [[2**63 + 1], [7]],
        [[[2**60 + 1, 0.5]], [[1, 2]]],
        [[np.uint64(2**63 + 1), np.int64(5)]],
        [[2**70, 1]],
    ],
)
def test_large_integers_are_never_rounded(rows):
    with pytest.raises(BatchError):
        pad(rows)


def test_large_integers_that_one_dtype_holds_stay_exact():
    rows = [[2**63 + 1, 2**63 + 3], [2**63 + 5]]
    assert pad(rows).tolist() == [[2**63 + 1, 2**63 + 3], [2**63 + 5, 0]]
    assert pad([[2**60 + 1, -1], [3]]).tolist() == [[2**60 + 1, -1], [3, 0]]
    assert pad([[1e300, 2], [float("inf")]]).tolist() == [[1e300, 2], [float("inf"), 0]]


def test_text_is_padded_beside_an_image_that_is_left_alone():
    def make(n):
        return {"ids": [5] * n, "labels": [6] * n, "image": np.full((3, 4, 4), n, np.uint8), "n": n}

    options = {"value": {"labels": -100}, "side": "left", "mask": "mask", "multiple": 2}
    collate = functools.partial(pad, fields=["ids", "labels"], **options)
    batch = one_batch([make(3), make(0), make(1)], collate_fn=collate)
    assert batch["ids"].tolist() == [[0, 5, 5, 5], [0] * 4, [0, 0, 0, 5]]
    assert batch["labels"][2].tolist() == [-100, -100, -100, 6]
    assert batch["mask"].dtype == np.int64 and (batch["mask"] == (batch["ids"] == 5)).all()
    assert batch["image"].shape == (3, 3, 4, 4) and batch["image"].dtype == np.uint8
    assert batch["image"][:, 2, 3, 3].tolist() == batch["n"].tolist() == [3, 0, 1]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_spectrogram_has_its_own_axis_side_and_mask(side):
    samples = [{"mel": torch.ones(3, n), "ids": [7] * (6 - n)} for n in (5, 2)]
    masks = {"mel": "frames", "ids": "tokens"}
    batch = pad(samples, axis={"mel": -1}, side={"mel": side}, mask=masks, multiple=2, value=-1)
    wanted = torch.tensor([[1] * 5 + [0], [1] * 2 + [0] * 4])
    assert torch.equal(batch["frames"], wanted.flip(1) if side == "left" else wanted)
    assert torch.equal(batch["mel"], (2.0 * batch["frames"] - 1)[:, None].expand(2, 3, 6))
    assert batch["tokens"].tolist() == [[1, 0, 0, 0], [1, 1, 1, 1]]


def test_other_axes_are_padded_at_their_end_whatever_the_side():
    batch = pad([np.ones((1, 2), int), np.full((2, 1), 2)], side="left", axis=1)
    assert batch.tolist() == [[[1, 1], [0, 0]], [[0, 2], [0, 2]]]


@pytest.mark.parametrize("fields", [None, "ids", ["ids", "mask"]])
def test_a_mask_that_the_samples_bring_keeps_its_zeros(fields):
    samples = [{"mask": [1, 0, 1], "ids": [4, 5, 6]}, {"mask": [True], "ids": [7]}]
    batch = pad(samples, value=9, side="left", mask="mask", fields=fields)
    assert batch["mask"].tolist() == [[1, 0, 1], [0, 0, 1]] and list(batch) == ["mask", "ids"]


def test_each_nested_mapping_gets_its_mask_and_keeps_its_type():
    def make(n):
        return {"chosen": collections.UserDict(ids=[1] * n), "rejected": {"ids": [2] * (3 - n)}}

    batch = pad([make(1), make(2)], mask="mask")
    assert type(batch["chosen"]) is collections.UserDict and "mask" not in batch
    assert batch["chosen"]["mask"].tolist() == batch["rejected"]["mask"][::-1].tolist()
    assert batch["chosen"]["mask"].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"fields": ["a"]}, r"\['b'\] has shape \(1,\) in one sample.*list it in fields"),
        ({"fields": ["a", "b", "c"]}, "padding for 'c', but the samples have no such field"),
        ({"fields": iter(["a", "b"])}, "is an iterator"),
        ({"side": {"c": "left"}}, "no such field"),
        ({"side": "top"}, "side must be one of"),
        ({"axis": 1}, "has no axis 1"),
        ({"axis": 0.5}, "integer"),
        ({"mask": "m"}, r"differ in length or side.*mask=\{'a': 'm'\}"),
        ({"mask": "b"}, r"\['b'\] is already there"),
        ({"mask": {"n": "m"}}, "cannot add mask"),
        ({"mask": True}, "mask must be"),
    ],
)
def test_arguments_that_cannot_be_followed_are_refused(options, problem):
    samples = [{"a": [1], "b": [1, 2], "n": 0}, {"a": [1, 2], "b": [1], "n": 1}]
    with pytest.raises((BatchError, TypeError, ValueError), match=problem):
        pad(samples, **options)


def test_a_mask_needs_a_dict_to_go_in():
    with pytest.raises(BatchError, match="make each sample one"):
        pad([[1], [1, 2]], mask="mask")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(3, 0, 5), (0, 0), (4,)])
def test_arrays_lists_and_tensors_of_tokens_give_equal_batches(lengths, side):
    def batch(kind):
        samples = [{"ids": kind(np.arange(1, 2 * n + 1)[::2])} for n in lengths]
        padded = pad(samples, value=-1, side=side, multiple=2, mask="mask")
        return padded["ids"].tolist(), padded["mask"].tolist()

    assert batch(np.asarray) == batch(np.ndarray.tolist) == batch(torch.tensor)
