import collections
import multiprocessing
import os

import cv2
import numpy as np
import pytest

from shmring import BatchError, Field, RingLoader
from tests.support import Filled, labels

pytestmark = pytest.mark.core


class Writes:
    def __init__(self, spec, write, length=8):
        self.spec, self.write, self.length = spec, write, length

    def __len__(self):
        return self.length

    def fill(self, index, out, rng):
        self.write(index, out)


def assigned(field, value):
    dataset = Writes({"x": field}, lambda _, out: out.__setitem__("x", value), 1)
    with RingLoader(dataset, num_workers=0) as loader:
        return next(iter(loader))["x"][0]


def test_one_batch_is_split_among_the_workers():
    dataset = Writes({"pid": Field((), "int64")}, lambda _, out: out["pid"].fill(os.getpid()))
    with RingLoader(dataset, 8, num_workers=4) as loader:
        assert len(set(next(iter(loader))["pid"])) == 4


def test_ring_memory_does_not_grow_with_the_workers(monkeypatch):
    monkeypatch.setattr("shmring._engine.window._STALL_SECONDS", 1000)  # A busy machine stalls.
    sizes = []
    for workers in (2, 16):
        with RingLoader(Filled(640), 32, num_workers=workers) as loader:
            assert labels(loader) == list(range(640))
        sizes.append(loader.stats().ring_slots)
    assert sizes[0] == sizes[1]


def test_short_last_batch_has_only_its_own_rows():
    with RingLoader(Filled(9), 4, num_workers=3) as loader:
        assert [labels([batch]) for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


def test_batch_follows_a_named_tuple_spec():
    Pair = collections.namedtuple("Pair", "a b")

    def write(index, out):
        a, b = out
        a[...], b[...] = index, -index

    with RingLoader(Writes(Pair(Field((), "i4"), Field(2, "i1")), write), 2) as loader:
        batch = next(iter(loader))
    assert type(batch) is Pair and batch.b.tolist() == [[0, 0], [-1, -1]]


def test_spec_method_sets_the_shape_of_each_batch():
    def spec(rng):
        side = int(rng.choice([8, 64, 512]))
        return Field((side, side), "float32"), Field((), "int64")

    def shapes(workers):
        dataset = Filled(80)
        dataset.spec = spec
        with RingLoader(dataset, 4, num_workers=workers, seed=0) as loader:
            batches = list(loader)
        assert labels(batches) == list(range(80))
        return [batch[0].shape[1] for batch in batches]

    assert shapes(1) == shapes(3) and set(shapes(0)) == {8, 64, 512}


def test_padding_never_shows_an_older_batch():
    spec = {"x": Field(5, "int32", initial=-1)}
    dataset = Writes(spec, lambda i, out: out["x"][: i % 5].fill(i), 200)
    with RingLoader(dataset, 3, num_workers=2) as loader:
        rows = np.concatenate([batch["x"] for batch in loader]).tolist()
    assert rows == [[i] * (i % 5) + [-1] * (5 - i % 5) for i in range(200)]


def test_row_that_opencv_left_unwritten_is_an_error():
    def write(index, out):
        cv2.resize(np.zeros((9, 9), "float32" if index == 6 else "uint8"), (4, 4), dst=out["x"])

    with (
        RingLoader(Writes({"x": Field((4, 4), "uint8")}, write), 4, num_workers=2) as loader,
        pytest.raises(BatchError, match=r"(?s)'x' was not written") as caught,
    ):
        list(loader)
    assert "sample 6" in str(caught.value.__cause__)


def test_every_byte_value_counts_as_written():
    dataset = Writes({"x": Field(3, "uint8")}, lambda i, out: out["x"].fill(i), 256)
    with RingLoader(dataset, 256, num_workers=2) as loader:
        assert next(iter(loader))["x"][:, 0].tolist() == list(range(256))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (Field((3, 2), "f4"), np.ones((1, 2), "f4")),
        (Field(3, "f4"), 1.0),
        (Field((), "u1"), 0.7),
        (Field((), "u1"), 256),
        (Field((), "u8"), -1),
        (Field((), "f2"), 1e9),
        (Field((), "f4"), 2**24 + 1),
        (Field(1, "f4"), np.array([0.1])),
        (Field((), "f8"), 1j),
        (Field((), "U2"), "abc"),
        (Field((), "i8"), "1"),
        (Field((), "f8"), None),
    ],
)
def test_assignment_neither_broadcasts_nor_narrows(field, value):
    with pytest.raises(BatchError, match="Field 'x'"):
        assigned(field, value)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (Field((), "u1"), 255),
        (Field((), "i4"), np.int64(-7)),
        (Field(2, "f4"), [0.1, float("inf")]),
        (Field(2, "f4"), np.array([0.5, np.nan])),
        (Field((), "U4"), "abc"),
        (Field((0, 4), "f4"), np.zeros((0, 4))),
    ],
)
def test_assignment_takes_what_fits(field, value):
    np.testing.assert_array_equal(assigned(field, value), np.asarray(value, field.dtype))


@pytest.mark.parametrize(
    "arguments", [((-1, 3), "u1"), ((2.5,), "u1"), ((), object), ((), "u1", 300), ((), "u1", [1])]
)
def test_wrong_field_is_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"Field|initial"):
        Field(*arguments)


@pytest.mark.parametrize("kind", ["fill", "indexed"])
def test_threads_of_a_worker_load_samples_at_once(kind):
    barrier = multiprocessing.Barrier(4)

    class Indexed(list):
        def __getitem__(self, index):
            return {"x": barrier.wait(30)}

    filled = Writes({"x": Field((), "i8")}, lambda _, out: out["x"].fill(barrier.wait(30)), 4)
    dataset = filled if kind == "fill" else Indexed(range(4))
    with RingLoader(dataset, 4, num_workers=1, threads_per_worker=4, sampler=range(4)) as loader:
        assert sorted(next(iter(loader))["x"]) == [0, 1, 2, 3]


def test_spec_changed_behind_the_workers_is_an_error_until_restart():
    dataset = Filled(8)
    with RingLoader(dataset, 4, num_workers=2) as loader:
        dataset.spec = (Field((3, 3), "int32"), Field((), "int64"))
        with pytest.raises(BatchError, match="restart"):
            list(loader)
        loader.restart()
        assert labels(loader) == list(range(8))
