"""Any batch arrives as it does from torch's loader."""

import collections
import dataclasses
import os

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from shmring import BatchError, RingLoader
from shmring.data import pad
from shmring.torch import DataLoader
from tests.torch.helpers import frozen, in_ring, outcomes, same_under_both

pytestmark = pytest.mark.rest

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    names: list


class Custom:
    def __init__(self, tensor):
        self.tensor, self.array = tensor, tensor.numpy() + 1


class Boxes(torch.Tensor):
    pass


def boxes(tensor):
    result = tensor.as_subclass(Boxes)
    result.canvas = (480, 640)
    return result


def image():
    return torch.rand(2, 3, 50, 50)


BATCHES = {
    "namedtuple": lambda: Point(image(), [None, "text", b"bytes"]),
    "dataclass": lambda: Record(image(), ["a"]),
    "mappings": lambda: [collections.OrderedDict(b=image()), collections.UserDict(a=1)],
    "custom": lambda: Custom(image()),
    "subclass": lambda: boxes(image()),
    "parameter": lambda: torch.nn.Parameter(image()),
    "sparse": lambda: [torch.eye(5).to_sparse(), torch.eye(5).to_sparse_csr()],
    "requires_grad": lambda: image().requires_grad_(),
    "channels_last": lambda: image().contiguous(memory_format=torch.channels_last),
    "dtypes": lambda: [image().to(t) for t in (torch.bfloat16, torch.complex64, torch.bool)],
    "empty": lambda: (torch.empty(0, 4), torch.tensor(3), np.empty((0,))),
    "packed": lambda: torch.nn.utils.rnn.pack_sequence([torch.rand(3), torch.rand(2)]),
    "none": lambda: None,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.usefixtures("picklable_locals")
def test_any_batch_arrives_as_from_torch():
    def run(cls):
        loader = cls(list(BATCHES), None, num_workers=1, collate_fn=lambda name: BATCHES[name]())
        batches = dict(zip(BATCHES, loader, strict=True))
        assert batches["subclass"].canvas == (480, 640)
        return {name: frozen(batch) for name, batch in batches.items()}

    same_under_both(run)


def test_default_collation_agrees_with_torch_on_odd_and_faulty_samples():
    grid = np.arange(12).reshape(3, 4)
    names = ["bool", "uint8", "uint16", "int32", "longlong", "float16", "complex64", ">i4", "U2"]
    alike = [
        *(grid.astype(name) for name in names),
        *(kind(3) for kind in (int, float, bool, str, np.int32, np.int64, np.float32, np.float64)),
        *(grid.T, grid[::-1], grid[:, ::2], grid[:0], grid[:, :0], np.array(2.5), np.array(True)),
        *(torch.rand(2, 3).T, torch.tensor(1), torch.empty(0), torch.eye(2).to_sparse()),
        *(torch.rand(2, requires_grad=True), torch.Tensor.as_subclass(torch.rand(3), Boxes)),
        torch.nn.Parameter(torch.rand(2), False),
        *((), {}, {1: 2}, {True: 2}, (1, (2, 3)), Point(1, grid), None, 2**63, float("nan")),
        {f"long name {n}" * 40: n for n in range(40)},
    ]
    unlike = [
        (1, 2.5),
        (2.5, 1),
        (1, True),
        (1, 2**70),
        (grid, grid[:1]),
        (grid, grid.T),
        (grid, grid.astype("float32")),
        (grid.astype("float32"), grid),
        (torch.ones(2), torch.ones(2).long()),
        (torch.ones(2).long(), torch.ones(2)),
        (torch.ones(2), torch.ones(1)),
        (torch.ones(2), np.ones(2)),
        ((1, 2), (1,)),
        ((1, 2), [3, 4]),
        ({"a": 1}, {"b": 1}),
        ({"a": 1}, {"b": 1, "a": 2}),
        ({"a": 1, "b": 2.0}, {"b": 3.0, "a": 4}),
    ]
    pairs = [(value, value) for value in alike] + unlike
    # Each comes twice, since the second batch of a form takes a shorter way.
    samples = [sample for pair in pairs for sample in pair * 2]

    def run(cls):
        return list(outcomes(iter(cls(samples, 2, num_workers=1))))

    assert len(same_under_both(run)) == 2 * len(pairs)


@pytest.mark.parametrize("kind", [Custom, int, np.ndarray, tuple, torch.Tensor])
@pytest.mark.usefixtures("forked_workers")
def test_types_added_to_default_collate_are_honoured(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    last = Custom(torch.ones(1)) if kind is Custom else 0.5
    samples = [(1, np.ones(2), torch.ones(2), last)] * 3
    (batch,) = same_under_both(lambda cls: [frozen(b) for b in cls(samples, 3, num_workers=1)])
    assert frozen(3) in ([batch] if kind is tuple else batch[1])


@pytest.mark.parametrize("kind", [torch.Tensor, Boxes])
def test_default_collate_inside_a_collate_fn_stacks_into_the_slot(kind):
    def collate(samples):
        inherited = shared_files()
        batch = default_collate(samples)
        fresh_segments = any(name.startswith("torch_") for name in shared_files() - inherited)
        return batch.add_(1), in_ring(batch), fresh_segments

    def shared_files():
        with open(f"/proc/{os.getpid()}/maps") as maps:
            return {line.split("/dev/shm/")[1] for line in maps if "/dev/shm/" in line}

    samples = [torch.ones(10_000).as_subclass(kind)] * 4
    loader = DataLoader(samples, 4, num_workers=1, collate_fn=collate)
    ((batch, stacked_in_ring, fresh_segments),) = loader
    assert stacked_in_ring and in_ring(batch) and not fresh_segments
    assert type(batch) is kind and batch.eq(2).all()
    assert loader.stats().ring_bytes < 2 * batch.nbytes


def test_batch_that_a_collate_fn_keeps_is_never_overwritten():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples))
        return kept[-1], kept[0].sum()

    samples = [torch.full((10_000,), float(n + 1)) for n in range(12)]
    loader = DataLoader(samples, num_workers=1, collate_fn=collate)
    assert {total.item() for _, total in loader} == {10_000}


def test_write_to_an_array_never_reaches_the_batch_that_a_collate_fn_keeps():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples))
        return kept[-1].numpy(), kept[0].sum().item()

    totals = set()
    for rows, total in DataLoader([torch.ones(10_000)] * 9, num_workers=1, collate_fn=collate):
        rows[...] = 0
        totals.add(total)
    assert totals == {10_000}


@pytest.mark.parametrize("persistent", [False, True])
def test_held_batches_survive_later_epochs_and_the_loader(persistent):
    samples = torch.arange(24.0)[:, None].repeat(1, 10_000)
    loader = DataLoader(samples, 2, num_workers=2, persistent_workers=persistent)
    held = [batch[:, :5].detach() for _ in range(3) for batch in loader]
    del loader
    assert torch.equal(torch.cat(held), samples[:, :5].repeat(3, 1))


def test_batches_may_outgrow_the_first():
    sizes = [1, 100_000, 3, 2_000_000, 50_000]
    loader = DataLoader(sizes, None, num_workers=2, collate_fn=torch.arange)
    assert all(torch.equal(b, torch.arange(n)) for b, n in zip(loader, sizes, strict=True))


@pytest.mark.usefixtures("picklable_locals")
def test_collate_fn_meets_torchs_own_functions():
    def pair(row):
        return torch.stack([row, -row])

    def collate(rows):
        traced = torch.fx.symbolic_trace(pair)
        mapped = torch.vmap(pair)(torch.stack(rows))
        return [traced(row) for row in rows], mapped, type(torch.stack).__name__

    rows = [torch.full((40_000,), float(n)) for n in range(4)]
    same_under_both(lambda cls: frozen(list(cls(rows, 4, num_workers=1, collate_fn=collate))))


TWO_FIELDS = {
    "two arrays": lambda ids: (ids.numpy(), ids.numpy()),
    "array and tensor": lambda ids: (ids.numpy(), ids),
    "tensor and array": lambda ids: (ids, ids.numpy()),
    "overlapping arrays": lambda ids: (ids.numpy()[:3], ids.numpy()[1:]),
    "transposed array": lambda ids: (ids.numpy(), ids.numpy().T),
    "two storages": lambda ids: (ids, torch.from_numpy(ids.numpy())),
    "one storage": lambda ids: (ids, ids.view(-1)),
    "one array": lambda ids: (ids.numpy(),) * 2,
}


@pytest.mark.parametrize("stack", [default_collate, pad])
@pytest.mark.usefixtures("picklable_locals")
def test_write_to_one_field_changes_the_other_only_where_it_does_under_torch(stack):
    def collate(name):
        return TWO_FIELDS[name](stack([torch.arange(8192) + n for n in range(4)]))

    def run(cls):
        batches = list(cls(list(TWO_FIELDS), None, num_workers=1, collate_fn=collate))
        for _, labels in batches:
            labels[...] = -100
        return [(name, frozen(batch)) for name, batch in zip(TWO_FIELDS, batches, strict=True)]

    same_under_both(run)


class Measured(torch.Tensor):
    """As MONAI's MetaTensor does, it passes its attributes on through torch's functions."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.stack:
            result.spacing = [row.spacing for row in args[0]]
        elif func is torch.Tensor.clone:
            result.spacing = args[0].spacing
        return result


@pytest.mark.parametrize("workers", [0, 1])
def test_ring_loader_keeps_a_tensor_subclass_as_torch_does(workers):
    samples = [(torch.full((4, 4), float(n)).as_subclass(Measured), n) for n in range(6)]
    for volume, number in samples:
        volume.spacing = number / 2
    with RingLoader(samples, 2, num_workers=workers) as loader:
        ours = [(frozen(volumes), volumes.spacing) for volumes, _ in loader]
    theirs = torch.utils.data.DataLoader(samples, 2)
    assert ours == [(frozen(volumes), volumes.spacing) for volumes, _ in theirs]
    with pytest.raises(BatchError, match=r"has shape \(3, 4\).*a Measured of shape \(4, 4\)"):
        list(RingLoader([samples[0][0], torch.ones(3, 4)], 2, num_workers=workers))


def test_subclass_in_two_dtypes_is_promoted():
    samples = [torch.ones(2).as_subclass(Boxes), torch.ones(2).double().as_subclass(Boxes)]
    (batch,) = RingLoader(samples, 2, num_workers=0)
    assert (type(batch), batch.dtype) == (Boxes, torch.float64)


def test_subclass_that_a_batch_cannot_keep_is_named():
    class Metres(np.ndarray):
        pass

    with pytest.warns(RuntimeWarning, match="each Metres, but not its type"):
        list(RingLoader([np.ones(2).view(Metres)] * 2, 2, num_workers=0))
    with pytest.warns(RuntimeWarning, match="each Boxes, but not its type"):
        list(RingLoader([torch.ones(2), boxes(torch.ones(2))], 2, num_workers=0))
    with pytest.warns(RuntimeWarning, match="each Boxes, but not its type"):
        pad([boxes(torch.ones(2)), boxes(torch.ones(3))])
