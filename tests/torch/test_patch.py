"""Under `patch()`, torch's own loaders give their own batches, through the ring."""

import copy
import gc
import multiprocessing
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import _utils
from torchdata.stateful_dataloader import StatefulDataLoader

from shmring.torch import patch
from tests.torch.helpers import draws, frozen, in_ring, seed_all, shut_down_torch

pytestmark = pytest.mark.rest


class Noisy(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.rand(10_000), index, np.random.rand()


class Endless(data.DataLoader):
    """As ultralytics and timm have: it begins in its constructor, and has a `device` of its own."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.device, self.batches = "mps", super().__iter__()

    def __iter__(self):
        return self.batches


def carried(loader):
    return {in_ring(batch[0]) for batch in loader}


@pytest.mark.parametrize("cls", [data.DataLoader, Endless])
@pytest.mark.parametrize("persistent", [False, True])
def test_batches_and_generators_are_torchs(cls, persistent):
    def run():
        seed_all(0)
        loader = cls(Noisy(), 4, True, num_workers=2, persistent_workers=persistent)
        batches = [(frozen(b), in_ring(b[0])) for _ in range(2) for b in loader]
        shut_down_torch()
        return *zip(*batches, strict=True), draws()

    theirs, on_ring, their_draws = run()
    assert not any(on_ring)
    with patch():
        assert run() == (theirs, (True,) * len(theirs), their_draws)


def test_it_reaches_older_loaders_nests_and_is_undone_without_a_trace():
    before = data.DataLoader._get_iterator, data.dataloader._BaseDataLoaderIter._reset
    loader = data.DataLoader(Noisy(), 4, num_workers=1)
    outer = patch()
    with patch():
        assert carried(loader) == {True}
    assert carried(loader) == carried(copy.deepcopy(loader)) == {True}
    assert carried(pickle.loads(pickle.dumps(loader))) == {True}
    begun = iter(loader)
    outer.undo(), outer.undo()
    assert carried(begun) == {True} and carried(loader) == {False}
    assert before == (data.DataLoader._get_iterator, data.dataloader._BaseDataLoaderIter._reset)


def test_a_loader_without_workers_is_left_alone_and_a_dropped_one_leaves_none():
    gc.collect()
    children = multiprocessing.active_children()
    with patch(), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert carried(data.DataLoader(Noisy(), 4)) == {False}
        assert carried(data.DataLoader(Noisy(), 4, num_workers=2, persistent_workers=True))
    assert multiprocessing.active_children() == children


def test_many_finished_loaders_keep_few_rings_and_workers_have_the_usual_names():
    def name(_):
        return multiprocessing.current_process().name

    loaders = [data.DataLoader([0], num_workers=1, collate_fn=name) for _ in range(12)]
    descriptors, names = [], []
    gc.collect()
    with patch():
        for loader in loaders * 2:
            names += loader
            descriptors.append(len(os.listdir("/proc/self/fd")))
    assert max(descriptors) <= descriptors[3]
    assert len({int(name.split("-")[1]) for name in names}) == 24


class OwnContext(multiprocessing.context.ForkContext):
    class Process(multiprocessing.context.ForkProcess):
        pass


@pytest.mark.parametrize("reason", ["StatefulDataLoader can", "Process class", "before", "fetcher"])
def test_a_loader_that_stays_with_torch_says_why_once(reason, monkeypatch):
    cls, options = data.DataLoader, {"persistent_workers": reason == "before"}
    if reason == "StatefulDataLoader can":
        cls = StatefulDataLoader
    elif reason == "Process class":
        options["multiprocessing_context"] = OwnContext()
    elif reason == "fetcher":
        fetch = _utils.fetch._MapDatasetFetcher.fetch
        monkeypatch.setattr(_utils.fetch._MapDatasetFetcher, "fetch", lambda *a: fetch(*a))
    loader = cls(Noisy(), 4, num_workers=1, **options)
    assert carried(loader) == {False}
    with patch(), pytest.warns(RuntimeWarning, match=reason) as caught:
        assert carried(loader) == carried(loader) == {False}
    assert sum("does not carry" in str(warning.message) for warning in caught) == 1


def test_a_wrapper_that_came_later_survives_the_undoing(monkeypatch):
    handle, calls = patch(), []
    with monkeypatch.context() as later:
        ours = data.DataLoader._get_iterator
        later.setattr(data.DataLoader, "_get_iterator", lambda self: calls.append(1) or ours(self))
        handle.undo()
        assert carried(data.DataLoader(Noisy(), 4, num_workers=1)) == {False} and calls
        with patch():
            assert carried(data.DataLoader(Noisy(), 4, num_workers=1)) == {True}
    patch().undo()
    assert data.DataLoader._get_iterator is not ours
