import asyncio
import dataclasses
import itertools
import threading
import traceback

import pytest

from shmring import BatchError, RingLoader, ShmringError, WorkerTimeoutError
from tests.engine.support import At, Noisy, NoisyFill, Stream, fail, hang, indices
from tests.support import Computed, wait_until

pytestmark = pytest.mark.survival

KINDS = pytest.mark.parametrize("kind", [Noisy, NoisyFill])


def loader_of(dataset, **options):
    return RingLoader(dataset, 4, **{"num_workers": 2, "start_method": "fork", **options})


class Resilient(Stream):
    """An iterator that, unlike a generator, can go on after it raised."""

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


@pytest.mark.parametrize(
    ("kind", "workers"), [(Noisy, 0), (Noisy, 2), (NoisyFill, 0), (NoisyFill, 3), (Resilient, 1)]
)
def test_skipped_samples_are_logged_counted_and_leave_no_row(kind, workers, caplog):
    bad = {0, 6, 8, 9, 10, 11, 23}
    with loader_of(kind(24, At(bad, fail)), on_error="skip", num_workers=workers) as loader:
        for epoch in (1, 2):
            assert indices(loader) == [index for index in range(24) if index not in bad]
            assert loader.stats().skipped == epoch * len(bad)
    for index, message in zip(sorted(bad) * 2, caplog.messages, strict=True):
        assert f" {index} " in message and "ValueError: a bad sample" in message


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Noisy, {}),
        (NoisyFill, {}),
        (Noisy, {"rank": 1, "world_size": 2, "seed": 0}),
        (Noisy, {"sampler": itertools.cycle(range(24))}),
        (Resilient, {"num_workers": 1}),
    ],
)
def test_dataset_in_which_everything_fails_is_an_error(kind, options):
    loader = loader_of(kind(24, At(range(24), fail)), on_error="skip", **options)
    with loader, pytest.raises(BatchError, match=r"(?s)Every sample failed.*a bad sample"):
        list(loader)


@KINDS
def test_ranks_get_equally_many_batches_when_whole_batches_are_skipped(kind):
    bad = set(range(0, 24, 2))  # All of rank 0's first three batches.
    for rank in (0, 1):
        options = {"rank": rank, "world_size": 2, "seed": 0, "on_error": "skip"}
        with loader_of(kind(31, At(bad, fail)), **options) as loader:
            batches = list(loader)
            assert len(batches) == len(loader) == 4
            assert not bad & set(indices(batches))


def test_generator_that_raises_is_an_error_even_when_skipping():
    loader = loader_of(Stream(24, At({9}, fail)), on_error="skip", num_workers=1)
    with loader, pytest.raises(ValueError, match="a bad sample"):
        list(loader)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_iter_that_raises_is_an_error_and_the_next_epoch_is_whole(on_error):
    class Closed(Stream):
        mishap = At({0}, fail, 1)

        def __iter__(self):
            self.mishap(0)
            return super().__iter__()

    with loader_of(Closed(), on_error=on_error, num_workers=1) as loader:
        with pytest.raises(ValueError, match="a bad sample"):
            list(loader)
        assert indices(loader) == list(range(24))


@KINDS
def test_timeout_names_the_worker_the_sample_and_the_stack(kind):
    with loader_of(kind(24, At({9}, hang, 1)), timeout=1) as loader:
        expected = r"(?s)Worker \d \(pid \d+\) is stuck on sample 9\b.*support\.py.* in hang"
        with pytest.raises(WorkerTimeoutError, match=expected):
            list(loader)
        assert indices(loader) == list(range(24))


def test_wait_can_go_on_after_a_timeout():
    slow = At({0}, lambda: wait_until(lambda: slow.left.value < 0), 1)
    with loader_of(Noisy(24, slow), timeout=1) as loader:
        epoch = iter(loader)
        with pytest.raises(WorkerTimeoutError):
            next(epoch)
        slow.left.value = -1
        assert indices(epoch) == list(range(24))


class SeveralArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path} at {line}")


class HoldsALock(Exception):
    def __init__(self):
        self.lock = threading.Lock()
        super().__init__("locked out", self.lock)


class RefusesPickling(Exception):
    def __reduce__(self):
        raise RuntimeError("no")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (lambda: SeveralArguments("a.txt", 3), SeveralArguments, "a.txt at 3"),
        (HoldsALock, HoldsALock, "locked out"),
        (lambda: RefusesPickling("stubborn"), RefusesPickling, "stubborn"),
        (lambda: Frozen("cold"), Frozen, "cold"),
        (lambda: type("Late", (Exception,), {})("made late"), Exception, "made late"),
        (lambda: FileNotFoundError(2, "gone", "a.jpg"), FileNotFoundError, "a.jpg"),
        (lambda: ValueError("long" * 10**6), ValueError, "longlong"),
        (lambda: StopIteration("early"), ShmringError, "early"),
        (lambda: asyncio.CancelledError("called off"), ShmringError, "called off"),
    ],
)
def test_odd_exception_arrives_with_its_text_and_traceback(make, kind, text):
    def misbehave():
        raise make()

    with loader_of(Noisy(8, At({1}, misbehave))) as loader:
        epoch = iter(loader)
        with pytest.raises(kind) as caught:
            next(epoch)
        assert text in str(caught.value)
        assert "in misbehave" in "".join(traceback.format_exception(caught.value))
        assert indices(epoch) == [4, 5, 6, 7]


class CannotBeRebuilt:
    def __reduce__(self):
        return fail, ()


@pytest.mark.parametrize(
    ("make", "kind"), [(threading.Lock, BatchError), (CannotBeRebuilt, ValueError)]
)
def test_sample_that_cannot_travel_is_an_error(make, kind):
    with loader_of(Computed(8, lambda index: (index, make() if index == 1 else None))) as loader:
        epoch = iter(loader)
        with pytest.raises(kind, match=r"cannot be pickled|a bad sample"):
            next(epoch)
        assert next(epoch)[0].tolist() == [4, 5, 6, 7]


@KINDS
@pytest.mark.parametrize("length", [10, 30])
def test_new_length_is_seen_although_the_next_epoch_was_prefetched(kind, length):
    with loader_of(dataset := kind(20), shuffle=True) as loader:
        assert len(indices(loader)) == 20
        dataset.length = length
        assert sorted(indices(loader)) == list(range(length))
