import multiprocessing
import pickle

import pytest
import torch
from torch.utils import data

from shmring.torch import DataLoader, adopt
from tests.torch.helpers import frozen, seed_all

pytestmark = pytest.mark.rest

SAMPLES = torch.arange(12.0)


class Doubling(data.DataLoader):
    def __init__(self, dataset, factor):
        super().__init__(dataset, 4, num_workers=1)
        self.factor = factor

    def __iter__(self):
        return (batch * self.factor for batch in super().__iter__())


@pytest.mark.usefixtures("picklable_locals")
def test_adopted_loader_is_the_equal_of_the_original():
    original = data.DataLoader(SAMPLES, 5, True, num_workers=2, drop_last=True)
    original.collate_fn = lambda samples: (torch.stack(samples), torch.rand(1))
    adopted = adopt(original)
    epochs = []
    for loader in (original, adopted):
        seed_all(3)
        epochs.append(frozen([list(loader), list(loader)]))
    assert epochs[0] == epochs[1]
    assert type(adopted) is DataLoader and type(original) is data.DataLoader
    assert adopted.sampler is original.sampler
    assert adopted.stats().batches == 4 and adopted.stats().ring_bytes


def test_running_persistent_workers_are_not_taken_along():
    original = data.DataLoader(SAMPLES, 4, num_workers=1, persistent_workers=True)
    iterator = iter(original)
    adopted = adopt(original)
    assert frozen(list(adopted)) == frozen(list(iterator))
    assert adopted.stats().batches == 3


def test_subclass_keeps_its_methods_also_when_pickled():
    adopted = adopt(Doubling(SAMPLES, 2), device_transform=torch.neg)
    for loader in (adopted, pickle.loads(pickle.dumps(adopted))):
        assert isinstance(loader, Doubling) and isinstance(loader, DataLoader)
        assert torch.equal(torch.cat(list(loader)), SAMPLES * -2)
        assert loader.stats().batches == 3


def test_our_own_loader_keeps_its_options():
    loader = DataLoader(SAMPLES, device_transform=torch.neg)
    assert adopt(loader) is loader
    changed = adopt(loader, device="cpu")
    assert (changed.device, changed.device_transform, loader.device) == ("cpu", torch.neg, None)


def test_what_the_ring_would_not_carry_is_refused():
    class OwnIterator(data.DataLoader):
        def _get_iterator(self):
            return iter(())

    started = data.DataLoader(SAMPLES)
    started.iterator = iter(started)
    for loader in (OwnIterator(SAMPLES), started):
        with pytest.raises(TypeError, match="Derive it from"):
            adopt(loader)
    with pytest.raises(TypeError, match="not list"):
        adopt([1])


def test_a_subclasss_own_close_ends_the_workers_too():
    class Endless(torch.utils.data.DataLoader):
        def close(self):
            self.closed = True

    before = multiprocessing.active_children()
    loader = adopt(Endless(SAMPLES, num_workers=2))
    epoch = iter(loader)
    assert hasattr(epoch, "_workers")  # ultralytics asks, before it calls `_shutdown_workers`.
    loader.close()
    assert loader.closed and multiprocessing.active_children() == before
