"""The DataLoader over the stand-in for the CUDA runtime, which is no GPU."""

import pytest
import torch

from shmring._engine.engine import Engine
from shmring.torch import DataLoader
from tests.output.scenarios import Rows, assert_rows
from tests.output.simulator import SCHEDULES, cuda, to_host
from tests.torch.helpers import draws, seed_all
from tests.torch.test_equality import Lazy

pytestmark = pytest.mark.rest

__all__ = ["cuda"]

WORKERS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize("pinning", ["register", "stage"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_batches_reach_the_device_also_after_a_break(cuda, options, pinning, schedule):
    cuda.schedule = schedule
    ours = {"device": "cuda", "device_transform": lambda batch: batch[0] + 1, "pinning": pinning}
    loader = DataLoader(Rows(), 2, **ours, **options)
    first = next(iter(loader))
    batches = list(loader)
    assert first.is_cuda and all(batch.is_cuda for batch in batches)
    assert_rows(batches, plus=1)
    assert_rows([first], 1, plus=1)
    assert loader.stats().pinning == pinning
    loader.close()


def test_looking_ahead_for_the_device_does_not_move_the_samplers_draws(cuda):
    seen = []
    for cls, options in ((torch.utils.data.DataLoader, {}), (DataLoader, {"device": "cuda"})):
        seed_all(0)
        loader = cls(Rows(), 2, sampler=Lazy(20), num_workers=2, **options)
        copy = to_host if options else torch.Tensor.numpy
        seen.append([(copy(indices).tolist(), draws()) for _, indices in loader])
    loader.close()
    assert seen[0] == seen[1]


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_pin_memory_pins_where_torch_would(cuda, options):
    loader = DataLoader(Rows(), 2, pin_memory=True, **options)
    next(iter(loader))
    batches = list(loader)
    assert all(field.is_pinned() for batch in batches for field in batch)
    assert_rows([rows.to("cuda", non_blocking=True) for rows, _ in batches])
    loader.close()


def test_a_handlers_exception_without_workers_costs_one_batch_and_no_more(cuda, monkeypatch):
    def get(engine):
        monkeypatch.undo()
        raise TimeoutError

    epoch = iter(DataLoader(Rows(8), 2, device="cuda"))
    monkeypatch.setattr(Engine, "get", get)
    with pytest.raises(TimeoutError):
        next(epoch)
    assert [to_host(labels).tolist() for _, labels in epoch] == [[2, 3], [4, 5], [6, 7]]


def with_repeats(samples):
    ids = torch.tensor(samples)
    inner = {"ids": ids}
    return {"input_ids": ids, "labels": ids, "views": [inner, inner], "shifted": ids[1:]}


def mask_each_field_in_turn(batch):
    """All the fields' values, after each write."""
    fields = [batch["labels"], batch["views"][0]["ids"], batch["views"][1]["ids"], batch["shifted"]]
    fields.append(batch["input_ids"])
    batch["views"][0]["extra"] = 1
    seen = [list(batch["views"][1])]
    for number, field in enumerate(fields):
        field[-1] = -number
        seen.append([field.tolist() for field in fields])
    return seen


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_a_write_to_one_field_changes_no_other_that_it_would_not_under_torch(cuda, workers, option):
    options = {"collate_fn": with_repeats, "num_workers": workers}
    (theirs,) = torch.utils.data.DataLoader(range(4), 4, pin_memory=True, **options)
    (ours,) = DataLoader(range(4), 4, **option, **options)
    for field in (ours["labels"], ours["views"][1]["ids"]):
        assert field.is_cuda if "device" in option else field.is_pinned()
    assert mask_each_field_in_turn(ours) == mask_each_field_in_turn(theirs)
