import json
import multiprocessing
import pickle

import numpy as np
import pytest
import torch

from shmring import RingLoader
from shmring.torch import RingIterableDataset
from tests.torch.helpers import LOADERS, frozen

pytestmark = pytest.mark.rest


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"noise": np.random.rand(3), "index": index}


def make(**options):
    return RingIterableDataset(
        Noisy(), 3, **{"shuffle": True, "seed": 1, "num_workers": 2} | options
    )


def test_yields_ring_loaders_batches_as_tensors():
    with make() as dataset, RingLoader(Noisy(), 3, shuffle=True, seed=1, output="torch") as loader:
        assert isinstance(dataset, torch.utils.data.IterableDataset)
        batches = list(dataset)
        assert isinstance(batches[0]["noise"], torch.Tensor)
        assert frozen(batches) == frozen(list(loader))
        assert len(dataset) == dataset.stats().batches == 4


@pytest.mark.parametrize("cls", LOADERS)
def test_works_inside_a_loader_and_follows_set_epoch(cls):
    with make() as dataset:
        epochs = [frozen(list(dataset)) for _ in range(2)]
        dataset.set_epoch(0)
        loader = cls(dataset, batch_size=None)
        assert len(loader) == 4
        assert [frozen(list(loader)) for _ in range(2)] == epochs
        assert epochs[0] != epochs[1]


@pytest.mark.parametrize("cls", [*LOADERS, RingLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_refuses_to_run_in_another_loaders_workers(cls, workers):
    with make(num_workers=workers) as dataset:
        with pytest.raises(RuntimeError, match=r"repeat all the data.*num_workers=0"):
            next(iter(cls(dataset, batch_size=None, num_workers=2)))
        assert len(list(dataset)) == 4


def test_resumes_at_every_step():
    with make() as dataset, make(seed=None, num_workers=1) as other:
        states, batches = [], []
        for batch in dataset:
            batches.append(frozen(batch))
            states.append(json.dumps(dataset.state_dict()))
        for step, state in enumerate(states[:-1], 1):
            other.load_state_dict(json.loads(state))
            assert [frozen(batch) for batch in other] == batches[step:]


def test_pickled_or_forked_copy_goes_on_with_a_ring_of_its_own():
    with make(seed=None) as dataset:
        list(dataset)
        with pickle.loads(pickle.dumps(dataset)) as twin:
            expected = frozen(list(twin))

        def child():
            assert frozen(list(dataset)) == expected

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert frozen(list(dataset)) == expected


def test_other_outputs_and_unknown_options_are_refused():
    with pytest.raises(ValueError, match="RingLoader"):
        make(output="numpy")
    with pytest.raises(TypeError, match="prefetch_factor"):
        make(prefetch_factor=2)
