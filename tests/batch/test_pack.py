import dataclasses

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import default_collate

from shmring import RingLoader
from tests.support import Numbered, carried, labels, one_batch

pytestmark = pytest.mark.core


@dataclasses.dataclass
class Holder:
    value: object


class Tagged(torch.Tensor):
    pass


def test_ragged_lists_from_a_collate_fn_come_through():
    samples = [(np.arange(n * 5000), "é" * n, None) for n in range(4)]
    batch = one_batch(samples, collate_fn=lambda samples: list(zip(*samples, strict=True)))
    assert all(np.array_equal(a, s[0]) for a, s in zip(batch[0], samples, strict=True))
    assert batch[1:] == [("", "é", "éé", "ééé"), (None,) * 4]


@pytest.mark.parametrize("batch", [None, (), "text", [str(i) for i in range(50_000)]], ids=type)
def test_batch_without_arrays_comes_through(batch):
    assert carried(batch) == batch


@pytest.mark.parametrize(
    "array",
    [
        np.arange(60_000).reshape(30, 20, 100)[::2, ::-1],
        np.arange(60_000).reshape(30, 20, 100).transpose(2, 0, 1),
        np.broadcast_to(np.arange(3), (4, 3)),
        np.array(3.5),
        np.zeros((0, 3)),
        np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")]),
        np.array(["2020-01-01"], "M8[D]"),
        np.array([{}, None]),
    ],
)
def test_any_array_comes_through_writable(array):
    result = carried(array)
    assert result.dtype == array.dtype and np.array_equal(result, array) and result.flags.writeable


def test_tensors_keep_strides_subclass_and_flags():
    tagged = torch.ones(3).as_subclass(Tagged)
    tagged.note = "kept"
    batch = {
        "last": torch.rand(2, 3, 64, 64).to(memory_format=torch.channels_last),
        "tagged": tagged,
        "grad": torch.ones(2, requires_grad=True),
        "conj": torch.tensor([1j]).conj(),
        "scalar": torch.tensor(2.0).bfloat16(),
        "sparse": torch.eye(3).to_sparse(),
    }
    result = carried(batch)
    assert all(torch.equal(result[k].to_dense(), batch[k].to_dense()) for k in batch)
    assert result["last"].stride() == batch["last"].stride()
    assert type(result["tagged"]) is Tagged and result["tagged"].note == "kept"
    assert result["grad"].requires_grad and result["sparse"].is_sparse


def test_output_converts_fields_but_not_the_insides_of_objects():
    holder, matrix = carried((Holder(np.ones(2)), scipy.sparse.eye(3).tocsr()), output="torch")
    assert type(holder.value) is torch.Tensor and type(matrix.data) is np.ndarray


def test_default_collate_inside_a_collate_fn_stacks_into_the_slot():
    def collate(samples):
        images, numbers = default_collate(samples)
        return images, numbers, images.is_shared()

    with RingLoader(Numbered(), 4, num_workers=1, collate_fn=collate) as loader:
        batches = list(loader)
    assert labels(batch[:2] for batch in batches) == list(range(40))
    assert not any(batch[2] for batch in batches)
    assert loader.stats().ring_bytes / loader.stats().ring_slots < 1.1 * batches[0][0].nbytes


def test_stack_that_a_collate_fn_keeps_is_never_overwritten():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples))
        return kept[0]

    with RingLoader(Numbered(), 4, num_workers=1, collate_fn=collate) as loader:
        assert labels(loader) == [0, 1, 2, 3] * 10


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_dropped_sparse_batch_frees_its_slot(layout):
    dense = torch.rand(128, 128)
    with RingLoader([dense.to_sparse(layout=layout)] * 30, None, num_workers=1) as loader:
        assert all(b.layout == layout and torch.equal(b.to_dense(), dense) for b in loader)
        assert loader.stats().copied_out == 0
