"""Whatever is replayed is checked, and no position is dropped in silence."""

import dataclasses
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from shmring import RingLoader, ShmringError, StateError
from shmring._loader import digests

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::RuntimeWarning")]


@dataclasses.dataclass
class Clip:
    number: int


class Plain:
    def __init__(self, number):
        self.number = number


KINDS = {
    "path": lambda n: Path(f"{n}.jpg"),
    "dataclass": Clip,
    "object": Plain,
    "dict": lambda n: {"file": n, "tags": {"a", "b"}},
    "slice": lambda n: slice(n, n + 1),
    "array": lambda n: np.full((300, 300, 3), n, np.uint8),
    "tensor": lambda n: torch.full((4,), n, dtype=torch.bfloat16),
    "bytes": lambda n: bytes([n]) * 5000,
    "image": lambda n: Image.new("RGB", (40, 40), (n, 0, 0)),
}


class Shuffled:
    """Only its first two items depend on `flip`."""

    def __init__(self, make, flip=False):
        self.make, self.flip = make, flip

    def __iter__(self):
        return map(self.make, [int(self.flip), int(not self.flip), *range(2, 12)])


class AnyKey:
    def __getitem__(self, key):
        return 0


def as_sampler(source, **options):
    return RingLoader(AnyKey(), 2, sampler=source, num_workers=0, **options)


def as_stream(source, workers=0):
    return RingLoader(source, 2, collate_fn=len, num_workers=workers)


def state_after(loader, batches):
    with loader:
        epoch = iter(loader)
        for _ in range(batches):
            next(epoch)
        return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [as_sampler, as_stream])
def test_a_replay_that_differs_anywhere_is_refused_and_an_equal_one_goes_on(make, kind):
    state = state_after(make(Shuffled(KINDS[kind])), 4)
    with make(Shuffled(KINDS[kind])) as same, make(Shuffled(KINDS[kind], flip=True)) as other:
        same.load_state_dict(state)
        assert len(list(same)) == 2
        other.load_state_dict(state)
        with pytest.raises(StateError, match="does not repeat"):
            list(other)


def test_a_stream_can_be_resumed_twice_in_one_epoch():
    state = state_after(as_stream(Shuffled(int), workers=1), 2)
    second = as_stream(Shuffled(int), workers=1)
    second.load_state_dict(state)
    with as_stream(Shuffled(int)) as third:
        third.load_state_dict(state_after(second, 1))
        assert len(list(third)) == 3


@pytest.mark.parametrize("make", [as_sampler, as_stream])
def test_a_replay_that_cannot_be_checked_gives_a_warning(make):
    unreadable = Shuffled(lambda n: threading.Lock())
    state = state_after(make(unreadable), 2)
    with make(unreadable) as loader:
        with pytest.warns(RuntimeWarning, match="cannot be checked, because its .* cannot be read"):
            loader.load_state_dict(state)
        assert len(list(loader)) == 4


def test_a_value_that_contains_itself_has_no_digest():
    cycle = {"children": []}
    cycle["children"] += [cycle, cycle]
    assert digests.extend(0, cycle) is None


def test_digests_never_change_since_saved_states_hold_them():
    found = [digests.extend(0, KINDS[kind](7)) for kind in sorted(KINDS) if kind != "image"]
    assert found == [
        2198788788,
        352915349,
        3789181714,
        4118525315,
        793285724,
        2414203433,
        1929071845,
        3863198916,
    ]


@pytest.mark.parametrize("named", [0, 1])
def test_set_epoch_during_an_epoch_does_not_make_the_state_forget_it(named):
    with RingLoader(range(10), 2, num_workers=0) as loader:
        epoch = iter(loader)
        loader.set_epoch(named)
        next(epoch)
        assert [loader.state_dict()[name] for name in ("epoch", "batches")] == [0, 1]


def test_set_epoch_warns_when_it_drops_a_loaded_position():
    with RingLoader(range(10), 2, num_workers=0) as loader:
        loader.load_state_dict(state_after(RingLoader(range(10), 2, num_workers=0), 5))
        loader.set_epoch(1)  # Nothing was left of epoch 0.
        loader.load_state_dict(state_after(RingLoader(range(10), 2, num_workers=0), 3))
        with pytest.warns(RuntimeWarning, match="drops the loaded position, 3 batches"):
            loader.set_epoch(1)


class ReadsAGenerator:
    def __init__(self):
        self.items = (random.random() for _ in range(4))

    def __iter__(self):
        yield from self.items


@pytest.mark.parametrize(
    "make",
    [lambda: as_stream(ReadsAGenerator()), lambda: as_sampler(iter(range(4)))],
    ids=["dataset", "sampler"],
)
def test_an_epoch_that_is_empty_because_an_iterator_is_spent_is_an_error(make):
    with make() as loader:
        assert len(list(loader)) == 2
        with pytest.raises(ShmringError, match="one-shot iterator"):
            list(loader)
