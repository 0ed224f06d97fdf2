"""StatefulDataLoader saves and resumes as torchdata's does, and as an unbroken run goes on."""

import io
import itertools
import multiprocessing
import pickle
import random
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchdata import stateful_dataloader as torchdata

from shmring import StateError
from shmring.torch import RingIterableDataset, StatefulDataLoader
from tests.torch.helpers import draws, frozen, in_ring, seed_all

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore:The iterable dataset has no", "ignore:.set_vital"),
]


class Indexed(data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, random.random()


class Counting(Indexed):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return 100 * self.calls + index, random.random()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Stream(data.IterableDataset):
    """Later workers have shorter shares."""

    def __init__(self, length):
        self.length = length

    def share(self):
        worker = (data.get_worker_info() or self).id
        return [(100 * worker + n, random.random()) for n in range(self.length // (1 + worker))]

    id = 0

    def __iter__(self):
        return iter(self.share())


class Cursor:
    def __init__(self, items):
        self.items, self.place = items, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.items):
            raise StopIteration
        self.place += 1
        return self.items[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class StreamWithCursor(Stream):
    def __iter__(self):
        return Cursor(self.share())


class OwnIterator(Stream, Cursor):
    def __iter__(self):
        Cursor.__init__(self, self.share())
        return self


class StreamThatResumesOnce(Stream):
    place = start = 0

    def __iter__(self):
        self.place = self.start
        return self.generate()

    def generate(self):
        self.start = 0
        for item in self.share()[self.place :]:
            self.place += 1
            yield item

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class StreamThatResetsItself(Stream):
    place = 0

    def __iter__(self):
        for item in self.share()[self.place :]:
            self.place += 1
            yield item
        self.place = 0

    state_dict, load_state_dict = Cursor.state_dict, Cursor.load_state_dict


class SamplerWithCursor:
    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        return Cursor(self.keys)


def pairs(length):
    return [list(range(first, min(first + 2, length))) for first in range(0, length, 2)][::-1]


ORDERS = {
    "in order": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "shuffled by a generator": lambda n: {"shuffle": True, "generator": torch.Generator()},
    "a list": lambda n: {"sampler": list(range(n))[::-1]},
    "an iterator with state": lambda n: {"sampler": SamplerWithCursor(list(range(n))[::-1])},
    "a sampler with state": lambda n: {
        "sampler": torchdata.sampler.StatefulDistributedSampler(range(n), 2, 1)
    },
    "a list of batches": lambda n: {"batch_sampler": pairs(n)},
    "batches with state": lambda n: {"batch_sampler": SamplerWithCursor(pairs(n))},
}
INDEXED, STREAMS = (Indexed, Counting), (Stream, StreamWithCursor, OwnIterator)
STREAMS += (StreamThatResumesOnce,)


@st.composite
def cases(draw, streams=STREAMS):
    dataset, length = draw(st.sampled_from(INDEXED + streams)), draw(st.integers(2, 13))
    order = draw(st.sampled_from(list(ORDERS))) if dataset in INDEXED else "in order"
    options = {"num_workers": draw(st.sampled_from([0, 1, 2, 2, 3]))}
    if "batches" not in order:
        options["batch_size"] = draw(st.sampled_from([None, 1, 2, 3]))
        options["drop_last"] = bool(options["batch_size"]) and draw(st.booleans())
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.integers(1, 3))
        options["snapshot_every_n_steps"] = draw(st.sampled_from([1, 1, 2, 5, None]))
    return dataset, length, order, options


def make(cls, case):
    dataset, length, order, options = case
    return cls(dataset(length), **ORDERS[order](length), **options)


def keys(batches):
    return [torch.as_tensor(batch[0]).tolist() for batch in batches]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def stop_and_resume(saver, loader, case, epochs, steps):
    """All the batches, the resumed epoch and the next included, and the generators after them."""
    seed_all(0)
    first = make(saver, case)
    batches = [batch for _ in range(epochs) for batch in first]
    batches += itertools.islice(first, steps)
    state = through_a_file(first.state_dict())
    seed_all(1)
    second = make(loader, case)
    second.load_state_dict(state)
    batches += [*second, *second]
    del first, second
    return frozen(batches), draws()


@pytest.mark.timeout(300)
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(cases(), st.integers(0, 1), st.integers(0, 9))
def test_it_is_torchdatas_and_each_loads_the_others_state(case, epochs, steps):
    theirs, ours = torchdata.StatefulDataLoader, StatefulDataLoader
    wanted = stop_and_resume(theirs, theirs, case, epochs, steps)
    assert stop_and_resume(ours, ours, case, epochs, steps) == wanted
    crossed = (theirs, ours) if steps % 2 else (ours, theirs)
    assert stop_and_resume(*crossed, case, epochs, steps) == wanted


@pytest.mark.timeout(300)
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(cases((*STREAMS, StreamThatResetsItself)), st.integers(1, 3))
@example((Indexed, 9, "a sampler with state", {"num_workers": 0, "batch_size": None}), 2)
@example((Indexed, 9, "a sampler with state", {"num_workers": 0, "batch_size": 1}), 2)
@example((Indexed, 9, "a sampler with state", {"num_workers": 2, "batch_size": None}), 2)
def test_an_epoch_that_is_resumed_again_and_again_is_the_unbroken_one(case, stride):
    seed_all(0)
    wanted = keys(make(StatefulDataLoader, case))
    seed_all(0)
    loader, found = make(StatefulDataLoader, case), []
    while len(found) < len(wanted):
        found += (more := keys(itertools.islice(loader, min(stride, len(wanted) - len(found)))))
        assert more
        state, loader = through_a_file(loader.state_dict()), make(StatefulDataLoader, case)
        loader.load_state_dict(state)
        if stride == 2:  # A state that is saved again at once says the same.
            loader.load_state_dict(loader.state_dict())
    assert found + keys(loader) == wanted or not wanted


@pytest.mark.parametrize("name", ["shuffled", "stream"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_of_the_first_release_resumes(name, workers):
    """Never write the file anew."""
    saved = torch.load(Path(__file__).with_name("stateful_states.pt"))[name, workers]
    loader = released_loader(name, workers)
    loader.load_state_dict(saved["state"])
    assert keys(loader) == saved["rest"] != []


def released_loader(name, workers):
    dataset = Counting(11) if name == "shuffled" else StreamWithCursor(11)
    return StatefulDataLoader(dataset, 2, name == "shuffled", num_workers=workers)


def test_batches_come_through_the_ring_and_a_transforms_draws_resume():
    def transform(batch, rng):
        return in_ring(batch), batch[:, 0].tolist(), rng.random()

    def loader():
        rows, options = torch.arange(12.0)[:, None].repeat(1, 9999), {"persistent_workers": True}
        return StatefulDataLoader(
            rows, 2, True, num_workers=2, device_transform=transform, **options
        )

    first, second = loader(), loader()
    list(first)
    batches = iter(first)
    assert next(batches)[0]
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches) != []


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_sampler_that_does_not_repeat_itself_is_noticed(workers, batch_size):
    def loader():
        sampler = data.RandomSampler(range(10**4))
        return StatefulDataLoader(range(10**4), batch_size, sampler=sampler, num_workers=workers)

    torch.manual_seed(0)
    first, second = loader(), loader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="does not repeat the order"):
        next(iter(second))


def test_a_state_that_does_not_fit_is_refused():
    loader = StatefulDataLoader(Stream(6), num_workers=1)
    list(itertools.islice(loader, 5))
    state = loader.state_dict()
    with pytest.raises(StateError, match="num_workers=1, and this loader has 0"):
        StatefulDataLoader(Stream(6)).load_state_dict(state)
    with pytest.raises(StateError, match="not a StatefulDataLoader's"):
        loader.load_state_dict({"epoch": 1})
    shorter = StatefulDataLoader(Stream(3), num_workers=1)
    shorter.load_state_dict(state)
    with pytest.raises(StateError, match="ends after 3"):
        iter(shorter)
    plain = StatefulDataLoader(Indexed(3))
    plain.load_state_dict(StatefulDataLoader(Counting(3)).state_dict())
    with pytest.raises(StateError, match="with load_state_dict"):
        iter(plain)
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 6


def test_a_state_that_cannot_be_exact_says_so():
    loader = StatefulDataLoader(range(9), num_workers=2, in_order=False)
    with pytest.warns(RuntimeWarning, match="in_order=False"):
        loader.state_dict()
    loader = StatefulDataLoader(range(9), collate_fn=lambda _: loader.state_dict())
    with pytest.warns(RuntimeWarning, match="was being loaded"):
        next(iter(loader))


def test_a_worker_whose_state_fails_raises_and_the_loader_goes_on():
    class Broken(Counting):
        def state_dict(self):
            return {"calls": 1 // (self.calls - 2)}

    batches = iter(StatefulDataLoader(Broken(3), num_workers=1))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert keys(batches) == [[302]]


def test_it_resumes_a_ring_iterable_dataset_as_torchdatas_does():
    def run(cls):
        def loader():
            batches = RingIterableDataset(range(12), 2, shuffle=True, seed=0, num_workers=1)
            return cls(batches, batch_size=None)

        first, second = loader(), loader()
        found = [*first, *itertools.islice(first, 2)]
        second.load_state_dict(first.state_dict())
        return frozen([*found, *second, *second])

    assert run(StatefulDataLoader) == run(torchdata.StatefulDataLoader)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (2, True)])
def test_under_lightning_no_epoch_is_lost_and_a_lost_batch_is_named(tmp_path, workers, persistent):
    lightning = pytest.importorskip("lightning")
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.seen.append((self.current_epoch, keys([batch])[0]))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], 0.1)

    def fit(dataset, callbacks=(), resume=None):
        module, options = Module(), {"num_workers": workers, "persistent_workers": persistent}
        module.seen, module.weight = [], torch.nn.Parameter(torch.ones(1))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": not resume}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, callbacks=[*callbacks], **quiet
        )
        torch.manual_seed(0)
        loader = StatefulDataLoader(dataset, 2, type(dataset) is Indexed, **options)
        trainer.fit(module, loader, ckpt_path=resume and tmp_path / f"{resume}.ckpt")
        return module.seen

    by_step = checkpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(Indexed(6), [by_step])
    for name, done in ("step=2", 2), ("step=3", 3), ("step=4", 4):
        assert fit(Indexed(6), resume=name) == whole[done:], name
    fit(
        StreamWithCursor(9), [checkpoint(tmp_path, "s{step}", every_n_train_steps=1, save_top_k=-1)]
    )
    with pytest.warns(RuntimeWarning, match="That batch is lost"):
        fit(StreamWithCursor(9), resume="sstep=2")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_seeded_sampler_is_replayed_before_the_datasets_state_moves_its_generator(
    workers, batch_size
):
    class HoldsTheGenerator(Indexed):
        def state_dict(self):
            return {"draws": torch.get_rng_state()}

        def load_state_dict(self, state):
            torch.set_rng_state(state["draws"])

    def loader():
        torch.manual_seed(5)
        sampler = data.RandomSampler(dataset := HoldsTheGenerator(20))
        return StatefulDataLoader(dataset, batch_size, sampler=sampler, num_workers=workers)

    whole = keys(loader())
    found = keys(itertools.islice(first := loader(), 4))
    state = first.state_dict()
    (second := loader()).load_state_dict(state)
    assert found + keys(second) == whole


@pytest.mark.filterwarnings("ignore:This state is not exact")
@pytest.mark.parametrize("interval", [1, 3, None])
@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_that_came_out_of_order_are_neither_lost_nor_repeated(interval, shuffle):
    release = multiprocessing.Event()

    def collate(samples):
        if data.get_worker_info().id == 0:
            release.wait(60)
        return samples[0]

    def loader(state):
        options = {"in_order": False, "snapshot_every_n_steps": interval, "collate_fn": collate}
        made = StatefulDataLoader(range(30), 1, shuffle, num_workers=2, **options)
        made.load_state_dict(state)
        return made

    found = list(itertools.islice(first := loader({}), 4))
    found += itertools.islice(second := loader(through_a_file(first.state_dict())), 2)
    release.set()
    found += itertools.islice(third := loader(second.state_dict()), 12)
    assert sorted([*found, *loader(third.state_dict())]) == list(range(30))
