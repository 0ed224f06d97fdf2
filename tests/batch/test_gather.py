"""Tables are gathered a column at a time, into the batches that their samples would give."""

import signal
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import shmring.torch
from shmring import RingLoader
from shmring._batch import gather
from shmring._batch.gather import HasColumns, read_columns
from shmring.data import BlockShuffle
from tests.support import Computed
from tests.torch.helpers import frozen, outcomes, same_under_both

pytestmark = pytest.mark.rest

ROWS = 23
NUMBERS = np.arange(ROWS * 24).reshape(ROWS, 2, 3, 4)
FLOATS = torch.tensor(NUMBERS, dtype=torch.float32)


class Table(HasColumns):
    """Sample `bad` fails. With `names`, it has a column of strings."""

    def __init__(self, names=False, bad=None):
        self.data = {"x": NUMBERS[:, 0].astype("float32"), "id": np.arange(ROWS, dtype="int16")}
        self.names, self.bad = names, bad

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError(index)
        sample = {name: column[index] for name, column in self.data.items()}
        return {**sample, "name": f"row {index}"} if self.names else sample

    def _columns(self, indices):
        assert indices.dtype == np.int64 and indices.min() >= 0 and indices.max() < ROWS
        if self.bad in indices:
            raise OSError("The whole read failed")
        found = {name: column[indices] for name, column in self.data.items()}
        return {**found, "name": [f"row {index}" for index in indices]} if self.names else found


class DoubledTable(Table):
    def __getitem__(self, index):
        return super().__getitem__(index)["id"] * 2


class DoubledTensors(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] * 2


class ReversedBatches(TensorDataset):
    def __getitems__(self, keys):
        assert type(keys) is list
        return [self[key] for key in reversed(keys)]


class OwnColumns:
    """A user's dataset, whose `_columns` means something else."""

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index

    def _columns(self, indices):
        return {"wrong": indices}


GATHERED = {
    "tensors": TensorDataset(FLOATS, torch.arange(ROWS), FLOATS[:, 0, 0, 0] > 99),
    "torch's own dtypes": TensorDataset(FLOATS.bfloat16(), FLOATS.cfloat()),
    "strided tensors": TensorDataset(FLOATS[:, :, 1], torch.ones(1, 3).expand(ROWS, 3)),
    "channels last": TensorDataset(FLOATS.contiguous(memory_format=torch.channels_last)),
    "array": NUMBERS,
    "fortran array": np.asfortranarray(NUMBERS[:, 0, 0]),
    "reversed columns": NUMBERS[:, 0, 0, ::-1],
    "reversed rows": NUMBERS[::-1],
    "empty rows": NUMBERS[:, :0],
    **{
        f"{dtype} scalars": NUMBERS[:, 0, 0, 0].astype(dtype)
        for dtype in ("bool", "uint8", "int16", "uint32", "float16", "float64", "complex64")
    },
    "subset": Subset(TensorDataset(FLOATS), [5, 3, 3, 20, 1, 0, 9]),
    "nested subsets": Subset(Subset(NUMBERS, np.arange(ROWS)[::-1]), torch.tensor([4, 1, 2, 8])),
    "table": Table(),
    "table with strings": Subset(Table(names=True), range(2, 20)),
}
ROW_BY_ROW = {
    "gradients": TensorDataset(FLOATS.clone().requires_grad_()),
    "sparse": TensorDataset(FLOATS[:, 0].to_sparse()),
    "strings": np.array([str(number) for number in range(ROWS)]),
    "swapped bytes": NUMBERS[:, 0, 0, 0].astype(">i4"),
    "subset from the end": Subset(NUMBERS, [-1, -2, -3]),
    "overridden table": DoubledTable(),
    "overridden tensors": DoubledTensors(FLOATS),
    "subset of overridden": Subset(DoubledTensors(FLOATS), [2, 1, 0]),
    "unrelated _columns": OwnColumns(),
}
DATASETS = GATHERED | ROW_BY_ROW


@pytest.fixture(autouse=True)
def _gather_short_batches_too(monkeypatch):
    for name in ("_FEWEST_ARRAY_ROWS", "_FEWEST_TENSOR_ROWS"):
        monkeypatch.setattr(gather, name, 1)


def one_by_one(dataset):
    return Computed(len(dataset), dataset.__getitem__)


def epoch(dataset, *arguments, **options):
    with RingLoader(dataset, *arguments, seed=0, **{"num_workers": 0, **options}) as loader:
        return list(outcomes(iter(loader)))


@pytest.mark.parametrize("name", DATASETS)
def test_only_plain_tables_are_gathered(name):
    assert (read_columns(DATASETS[name], [0, 1, 2]) is not None) == (name in GATHERED)


@pytest.mark.parametrize("name", DATASETS)
def test_ring_loader_gives_the_batches_of_the_samples(name):
    dataset = DATASETS[name]
    assert epoch(dataset, 5, shuffle=True) == epoch(one_by_one(dataset), 5, shuffle=True)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": False, "rank": 1, "world_size": 3},
        {"shuffle": True, "rank": 2, "world_size": 3},
        {"shuffle": BlockShuffle(4, 2), "drop_last": True},
        {"shuffle": True, "threads_per_worker": 3},
        {"shuffle": True, "collate_fn": default_collate},
        {"sampler": np.arange(ROWS)[::-2]},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["tensors", "table with strings"])
def test_workers_gather_in_any_order(name, options):
    dataset = DATASETS[name]
    assert epoch(dataset, 5, num_workers=2, **options) == epoch(one_by_one(dataset), 5, **options)


def test_a_file_of_rows_is_gathered(tmp_path):
    np.save(tmp_path / "rows.npy", NUMBERS)
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert read_columns(rows, [1]) is not None
    assert epoch(rows, 5, shuffle=True, num_workers=1) == epoch(NUMBERS, 5, shuffle=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", DATASETS)
def test_drop_in_gives_torchs_batches(name, workers):
    same_under_both(
        lambda cls: list(outcomes(iter(cls(DATASETS[name], 5, True, num_workers=workers))))
    )


KEYS = [[0, -1], [1, ROWS], [True, 2], [1.0], ["1"], [2**70], [np.int64(1), 2], [slice(2)]]


@pytest.mark.parametrize("name", ["tensors", "array", "table", "subset"])
def test_unusual_keys_behave_as_they_do_row_by_row(name):
    dataset = DATASETS[name]
    assert epoch(dataset, batch_sampler=KEYS) == epoch(one_by_one(dataset), batch_sampler=KEYS)
    batches = [*KEYS, [], np.array([2, 1]), torch.tensor([3, 0]), range(3), np.array([[1, 2]])]
    same_under_both(lambda cls: list(outcomes(iter(cls(dataset, batch_sampler=batches)))))


def test_getitems_of_a_subclass_is_used():
    dataset = ReversedBatches(torch.arange(4))
    assert epoch(dataset, 4) == [frozen((torch.tensor([3, 2, 1, 0]),))]
    same_under_both(lambda cls: list(outcomes(iter(cls(dataset, 4)))))


def test_a_failed_read_is_blamed_on_its_sample():
    with RingLoader(Table(bad=7), 5, num_workers=1) as loader, pytest.raises(KeyError) as caught:
        list(loader)
    assert "sample 7" in str(caught.value.__cause__)
    with RingLoader(Table(bad=7), 5, num_workers=1, on_error="skip") as loader:
        assert [n for batch in loader for n in batch["id"]] == [*range(7), *range(8, ROWS)]


def test_a_signal_handlers_exception_is_not_dropped(on_signal, monkeypatch):
    def time_out():
        raise TimeoutError

    on_signal(time_out)
    monkeypatch.setattr(Table, "_columns", lambda *_: signal.raise_signal(signal.SIGUSR1))
    assert epoch(Table(), ROWS) == [TimeoutError]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [20, ROWS])
@pytest.mark.parametrize("shuffle", [False, "global generator", "own generator"])
def test_drop_in_draws_when_torchs_samplers_do(shuffle, length, drop_last, workers):
    def run(cls):
        generator = torch.Generator().manual_seed(1) if shuffle == "own generator" else None
        options = {"drop_last": drop_last, "generator": generator, "num_workers": workers}
        loader = cls(NUMBERS[:length], 5, bool(shuffle), persistent_workers=workers > 0, **options)
        return [
            (frozen(batch), torch.rand((), generator=generator).item())
            for _ in range(2)
            for batch in loader
        ]

    assert same_under_both(run)


@pytest.mark.parametrize("name", ["tensors", "array"])
def test_without_workers_the_dataset_and_its_batches_can_still_be_resized(name):
    rows = torch.ones(4, 2)
    dataset = TensorDataset(rows) if name == "tensors" else np.ones((4, 2))
    (batch,) = shmring.torch.DataLoader(dataset, 4)
    for tensor in (rows, batch[0] if name == "tensors" else batch):
        assert tensor.resize_(100, 2).shape == (100, 2)


def test_a_librarys_own_collation_is_respected(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
    assert list(shmring.torch.DataLoader(TensorDataset(FLOATS), 20)) == [[20], [3]]


LOADERS = {
    "RingLoader": lambda *arguments: RingLoader(*arguments, shuffle=True, num_workers=0),
    "DataLoader": lambda *arguments: shmring.torch.DataLoader(*arguments, shuffle=True),
    "Stateful": lambda *arguments: shmring.torch.StatefulDataLoader(*arguments, shuffle=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_no_python_runs_for_each_row(name):
    rows, calls = 20_000, []
    batches = iter(LOADERS[name](TensorDataset(torch.arange(3 * rows)), rows))
    next(batches)
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        (batch,) = next(batches)
    finally:
        sys.setprofile(None)
    assert len(batch) == rows
    assert len(calls) < rows / 10


def test_the_drop_in_takes_dtypes_that_torch_can_only_stack():
    dataset = TensorDataset(torch.arange(4, dtype=torch.uint8).view(torch.bits8))
    batches = [
        batch.view(torch.uint8).tolist() for (batch,) in shmring.torch.DataLoader(dataset, 2)
    ]
    assert batches == [[0, 1], [2, 3]]
