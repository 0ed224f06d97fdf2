import collections
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shmring import BatchError, RingLoader
from tests.support import Computed, one_batch

pytestmark = pytest.mark.core

Point = collections.namedtuple("Point", "x y")


def test_batch_has_the_structure_of_a_sample():
    batch = one_batch(
        [
            {
                "a": (np.full(2, i, "u1"), [i / 2, bool(i)]),
                "point": Point(i, f"p{i}"),
                "ordered": collections.OrderedDict(z=np.float16(i)),
                "other": (None, b"x", {i}, i or None),
                "empty": np.zeros((0, 4)),
            }
            for i in range(2)
        ]
    )
    image, (half, flag) = batch["a"]
    assert type(batch["a"]) is tuple and type(batch["a"][1]) is list
    assert (image.dtype, image.tolist()) == ("u1", [[0, 0], [1, 1]])
    assert (half.dtype, half.tolist(), flag.dtype) == ("f8", [0, 0.5], bool)
    assert type(batch["point"]) is Point and batch["point"].y == ["p0", "p1"]
    assert type(batch["ordered"]) is collections.OrderedDict and batch["ordered"]["z"].dtype == "f2"
    assert batch["other"] == ([None, None], [b"x", b"x"], [{0}, {1}], [None, 1])
    assert batch["empty"].shape == (2, 0, 4)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(min_len=1),
        arrays.array_shapes(min_dims=2, max_dims=4, min_side=0).filter(lambda shape: shape[0]),
    )
)
def test_rows_of_any_array_come_back_as_that_array(whole):
    whole = np.asfortranarray(whole)[..., ::-1]
    (batch,) = RingLoader(whole, len(whole), num_workers=0)
    assert (batch.dtype, batch.shape) == (whole.dtype, whole.shape)
    assert batch.tobytes() == whole.tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.cfloat])
def test_tensor_samples_give_tensors(dtype):
    whole = torch.arange(24).reshape(2, 3, 4).to(dtype).permute(0, 2, 1)
    tensors, numbers = one_batch([(row, 7) for row in whole])
    assert tensors.dtype == dtype and tensors.tolist() == whole.tolist()
    assert numbers.dtype == torch.int64


def test_output_chooses_the_kind_of_array():
    assert type(one_batch([torch.ones(2, requires_grad=True)], output="numpy")) is np.ndarray
    numbers, words = one_batch([(np.ones(2, ">i4"), np.array(["a"]))], output="torch")
    assert numbers.tolist() == [[1, 1]] and type(numbers) is torch.Tensor
    assert words.tolist() == [["a"]]
    with pytest.raises(BatchError, match="bfloat16"):
        one_batch([torch.ones(2).bfloat16()], output="numpy")


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("pair", "dtype"),
    [
        ([np.array([1], "u1"), np.array([0.7], "f4")], "float32"),
        ([np.array([255], "u1"), np.array([-1], "i1")], "int16"),
        ([np.array([0.1], "f4"), np.array([0.1])], "float64"),
        ([np.array(["a"]), np.array(["long"])], "<U4"),
        ([1, 2.5], "float64"),
        ([True, 3], "int64"),
        ([np.array(1, "u1"), 300], "int64"),
        ([torch.tensor([1.5]).bfloat16(), torch.tensor([0.1])], "torch.float32"),
        ([torch.tensor([1.5]).bfloat16(), torch.tensor([3], dtype=torch.int16)], "torch.float32"),
    ],
)
def test_mixed_dtypes_are_promoted_without_loss(pair, dtype, flip):
    pair = pair[::-1] if flip else pair
    batch = one_batch(pair)
    assert str(batch.dtype) == dtype
    assert batch.tolist() == [x.tolist() if hasattr(x, "tolist") else x for x in pair]


@pytest.mark.parametrize(
    "pair",
    [
        [2**53 + 1, 0.5],
        [2**63 + 1, -1],
        [np.array([2**53 + 1]), np.array([0.5], "f4")],
        [np.array([1]), np.array(["1"])],
    ],
)
def test_mixed_dtypes_that_would_lose_a_value_are_refused(pair):
    with pytest.raises(BatchError, match="no one dtype"):
        one_batch(pair)


def test_what_an_array_cannot_hold_stays_a_list():
    masked = np.ma.array([1, 2], mask=[0, 1])
    huge, masks = one_batch([(2**80, masked), (1, masked)])
    assert huge == [2**80, 1] and masks[1].mask.tolist() == [False, True]


def test_shape_mismatch_names_field_sample_and_both_shapes():
    samples = [{"image": np.zeros((3, 4, 4))}] * 2 + [{"image": np.zeros((1, 4, 4))}]
    with pytest.raises(BatchError, match=r"'image' of sample 2 .*\(1, 4, 4\).*\(3, 4, 4\)"):
        one_batch(samples)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    "pair",
    [
        [{"a": 1}, {"a": 1, "b": 2}],
        [[1, 2], [1, 2, 3]],
        [np.ones(2), None],
        [np.ones(2), 1.0],
        [(1, 2), "ab"],
    ],
)
def test_structure_mismatch_is_an_error(pair, flip):
    with pytest.raises(BatchError, match=r"Sample 1 has .* collate_fn"):
        one_batch(pair[::-1] if flip else pair)


def test_dataset_may_reuse_its_buffer():
    buffer = np.zeros(3)
    assert one_batch(Computed(3, lambda i: buffer.fill(i) or buffer))[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("collate_fn", [None, np.stack])
def test_late_batch_a_hundred_times_the_first_fits(collate_fn):
    dataset = Computed(40, lambda i: np.full(10_000 * (100 if 30 <= i < 34 else 1), i, "i4"))
    with RingLoader(dataset, 2, num_workers=2, collate_fn=collate_fn) as loader:
        early = next(iter(loader))
        for number, batch in enumerate(loader):
            assert np.array_equal(batch, [dataset[2 * number], dataset[2 * number + 1]])
    assert np.array_equal(early, [dataset[0], dataset[1]])


VARIANTS = [
    *(1, True, 2.5, 2**63, np.int8(1), np.datetime64(1, "D"), np.datetime64(1, "s"), "s", None),
    *(np.ones(2), np.ones(3), np.ones(2, "f4"), np.array(4), torch.ones(2), torch.ones(2).double()),
    *([1], (1,), (1, 2), Point(1, 2), {"a": 1, "b": 2}, {"b": 1, "a": 2}, {1: 1}, {True: 1}),
]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(VARIANTS), min_size=2, max_size=3), st.integers(0, 99))
def test_batch_is_the_same_whatever_came_before_it(kinds, seed):
    samples = [(v, i) for i, v in enumerate(random.Random(seed).choices(kinds, k=41))]

    def outcome(epoch):
        try:
            return repr(next(epoch))
        except BatchError:
            return "refused"

    epoch = iter(RingLoader(samples, 2, num_workers=0))
    for first in range(0, 41, 2):
        alone = RingLoader(samples[first : first + 2], 2, num_workers=0)
        assert outcome(epoch) == outcome(iter(alone))
