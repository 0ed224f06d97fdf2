"""The DataLoader's options, errors and workers."""

import copy
import dataclasses
import gc
import inspect
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time

import pytest
import torch
from torch.utils import data

import shmring
from shmring.torch import DataLoader
from tests.support import wait_until
from tests.torch.helpers import (
    LOADERS,
    frozen,
    in_ring,
    outcomes,
    running,
    same_under_both,
)

pytestmark = pytest.mark.rest


class Calls(data.Dataset):
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def pid(_):
    return os.getpid()


def image(index):
    return torch.full((50_000,), float(index))


def pids(batches):
    return {int(batch) for batch in batches}


def resources():
    gc.collect()
    children = {child.pid for child in multiprocessing.active_children()}
    return len(os.listdir("/proc/self/fd")), threading.active_count(), children


def test_takes_every_argument_of_torchs_in_the_same_order():
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls.__init__).parameters.values()]
        for cls in LOADERS
    )
    assert ours[:-4] == theirs
    added = ["device", "device_transform", "pinning", "newer_options"]
    assert [name for name, *_ in ours[-4:]] == added
    assert isinstance(DataLoader[int]([1]), data.DataLoader)


def test_has_no_state_dict_for_frameworks_to_call():
    assert not hasattr(DataLoader([1]), "state_dict")


def test_constructor_and_stats_start_nothing():
    before = resources()
    loader = DataLoader(Calls(pid), num_workers=2, persistent_workers=True)
    assert (loader.stats().batches, loader.stats().workers) == (0, 2)
    assert resources() == before


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"shuffle": True, "sampler": [0]},
        {"persistent_workers": True},
        {"timeout": 1},
        {"num_workers": 1, "multiprocessing_context": "teleport"},
        {"num_workers": 1, "sampler": 3},
    ],
    ids=str,
)
def test_bad_options_raise_what_torch_raises(options):
    def run(cls):
        with pytest.raises((ValueError, TypeError, AssertionError)) as caught:
            iter(cls([1], **options))
        return caught.type

    same_under_both(run)


def test_no_prefetch_is_refused_as_in_torch():
    with pytest.raises(AssertionError, match="prefetch_factor"):
        iter(DataLoader([1], num_workers=1, prefetch_factor=0))


@pytest.mark.parametrize("options", [{"pinning": "glue"}, {"device_transform": 3}], ids=str)
def test_our_own_options_are_checked_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        DataLoader([1], **options)


def test_workers_restart_each_epoch_and_see_changes_while_the_ring_stays():
    dataset = Calls(lambda index: (os.getpid(), image(index)))
    loader = DataLoader(dataset, num_workers=2)
    first = pids(batch[0] for batch in loader)
    assert len(first) == 2 and not any(map(running, first))
    ring = loader.stats().ring_bytes
    assert ring >= 4 * 200_000
    loader.num_workers, loader.collate_fn = 2, lambda samples: samples[0][0]
    dataset.length = 3
    iterator = iter(loader)
    assert loader.stats().ring_bytes == ring
    second = list(iterator)
    assert len(second) == 3 and not first & set(second)
    loader.num_workers = 3
    assert len(pids(loader)) == 3


def test_persistent_workers_stay_until_lightning_style_teardown():
    loader = DataLoader(Calls(pid), num_workers=2, persistent_workers=True)
    workers = pids(loader)
    assert iter(loader) is iter(loader)
    assert pids(loader) == workers and all(map(running, workers))
    loader._iterator = None
    assert not any(map(running, workers))


@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_leaves_nothing_even_without_the_collector(persistent):
    before = resources()
    gc.disable()
    try:
        loader = DataLoader(Calls(lambda i: 1 // i), num_workers=2, persistent_workers=persistent)
        iterator = iter(loader)
        del loader
        assert list(outcomes(iterator, 2)) == [ZeroDivisionError, frozen(torch.tensor([1]))]
        del iterator
        assert {child.pid for child in multiprocessing.active_children()} == before[2]
    finally:
        gc.enable()
    assert resources() == before


def test_loader_whose_functions_refer_to_it_is_still_collected():
    class Job:
        def __init__(self):
            options = {"collate_fn": self.same, "device_transform": self.same}
            self.loader = DataLoader(
                Calls(pid), None, num_workers=1, persistent_workers=True, **options
            )

        def same(self, batch):
            return batch

    (worker,) = pids(Job().loader)
    gc.collect()
    assert not running(worker)


def test_abandoned_generator_is_finalised_in_its_worker():
    finalised = multiprocessing.RawValue("i", 0)

    class Endless(data.IterableDataset):
        def __iter__(self):
            try:
                yield from itertools.count()
            finally:
                finalised.value += 1

    assert next(iter(DataLoader(Endless(), None, num_workers=1))) == 0
    assert finalised.value == 1


def test_interrupt_that_loses_a_batch_ends_the_epoch():
    def keys():
        yield from range(3)
        raise KeyboardInterrupt

    iterator = iter(DataLoader(Calls(int), sampler=keys(), num_workers=1))
    next(iterator)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(RuntimeError, match="interrupted"):
        next(iterator)


def test_advice_names_only_the_data_loaders_options():
    stats = dataclasses.replace(
        DataLoader([1], num_workers=2).stats(), batches=9, bottleneck="workers"
    )
    assert "raise prefetch_factor" in str(dataclasses.replace(stats, worker_busy_share=0.1))
    waiting = str(dataclasses.replace(stats, worker_busy_share=1.0, worker_cpu_share=0.01))
    assert "raise num_workers" in waiting and "threads_per_worker" not in waiting


def test_close_ends_stuck_workers_and_the_loader_starts_anew():
    before, stuck = resources(), multiprocessing.RawValue("i", 1)
    dataset = Calls(lambda index: time.sleep(600 * stuck.value * (index > 1)) or image(index))
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    iterator = iter(loader)
    next(iterator)
    second = next(iterator)
    loader.close()
    assert resources()[2] == before[2] and second.eq(1).all()
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    stuck.value = 0
    assert [int(batch[0, 0]) for batch in loader] == list(range(8))


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Locked(Exception):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("forked_workers")
def test_errors_have_torchs_types_and_iteration_goes_on(workers):
    faults = {1: KeyError("odd"), 2: TwoArguments("odd", 2), 4: Locked("odd"), 6: StopIteration()}

    def sample(index):
        if index in faults:
            raise faults[index]
        return index

    def run(cls):
        iterator = iter(cls(Calls(sample), num_workers=workers))
        return list(outcomes(iterator)), list(outcomes(iterator))

    first, rest = same_under_both(run)
    assert first[1:3] == [KeyError, RuntimeError if workers else TwoArguments]
    assert (len(first), len(rest)) == (6, 1)


def test_error_has_torchs_words_the_traceback_and_the_sample():
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(Calls(lambda index: 1 / (index - 5)), 2, num_workers=1))
    for words in ("Caught ZeroDivisionError in DataLoader worker process 0", "1 / (", "sample 5"):
        assert words in str(caught.value)


@pytest.mark.usefixtures("picklable_locals")
def test_worker_init_fn_error_arrives_at_the_first_batch():
    def run(cls):
        loader = cls([1, 2], num_workers=1, worker_init_fn=lambda worker: [][worker])
        return list(outcomes(iter(loader), 1))

    assert same_under_both(run) == [IndexError]


def test_sampler_error_arrives_when_torchs_does():
    def run(cls):
        sampler = (1 // (7 - n) for n in range(9))
        return list(outcomes(iter(cls([5, 6], sampler=sampler, num_workers=2))))

    assert same_under_both(run).index(ZeroDivisionError) == 3


def test_unpicklable_batch_is_an_error_and_no_hang():
    iterator = iter(DataLoader(Calls(lambda i: i or threading.Lock()), None, num_workers=1))
    with pytest.raises(RuntimeError, match="cannot be pickled"):
        next(iterator)
    assert list(iterator) == list(range(1, 8))


@pytest.mark.parametrize("persistent", [False, True])
def test_dead_worker_is_torchs_runtime_error_and_the_next_epoch_works(persistent):
    deadly = multiprocessing.RawValue("i", 5)

    def sample(index):
        if index == deadly.value:
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    loader = DataLoader(Calls(sample), num_workers=2, persistent_workers=persistent)
    words = r"DataLoader worker \(pid\(s\) \d+\) exited unexpectedly.*SIGKILL on sample 5"
    with pytest.raises(RuntimeError, match=words):
        list(loader)
    deadly.value = -1
    assert torch.cat(list(loader)).tolist() == list(range(8))


def test_timeout_is_torchs_runtime_error_and_can_be_waited_out():
    gate = multiprocessing.Event()
    dataset = Calls(lambda index: (index == 0 and not gate.wait(60), os.getpid())[1], 4)
    loader = DataLoader(dataset, num_workers=2, timeout=1, persistent_workers=True)
    iterator = iter(loader)
    with pytest.raises(RuntimeError, match=r"(?s)DataLoader timed out after 1 seconds.*sample 0"):
        next(iterator)
    gate.set()
    batches = list(iterator)
    assert len(batches) == 4 and pids(loader) == pids(batches)


def test_out_of_order_batches_pass_a_slow_one():
    gate = multiprocessing.Event()
    dataset = Calls(lambda index: (index == 0 and gate.wait(60), index)[1], 20)
    iterator = iter(DataLoader(dataset, None, num_workers=2, in_order=False))
    early = [next(iterator) for _ in range(18)]
    gate.set()
    assert 0 not in early and sorted([*early, *iterator]) == list(range(20))


class Shared(data.Dataset):
    def __init__(self, context):
        self.value = context.Value("i", 1)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        info = data.get_worker_info()
        assert info.dataset is self
        return self.value.value, info.id, info.seed, torch.rand(())


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_shared_value_and_seeds_reach_workers_under_each_start_method(method):
    def run(cls):
        # Torch's results do not depend on the method, and fork is quick.
        context = multiprocessing.get_context(method if cls is DataLoader else "fork")
        dataset = Shared(context)
        options = {"multiprocessing_context": context, "worker_init_fn": lambda _: torch.rand(1)}
        loader = cls(dataset, 2, num_workers=1, persistent_workers=True, **options)
        (first,) = loader
        dataset.value.value = 7
        (second,) = loader
        assert (first[0].tolist(), second[0].tolist()) == ([1, 1], [7, 7])
        return frozen([first, second])

    same_under_both(run)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_used_loader_can_be_copied(clone):
    loader = DataLoader(Calls(image), 2, num_workers=2, device_transform=torch.neg)
    expected = frozen(list(loader))
    twin = clone(loader)
    assert type(twin) is DataLoader
    assert [frozen(list(side)) for side in zip(*zip(loader, twin, strict=True), strict=True)] == [
        expected
    ] * 2


@pytest.mark.parametrize("persistent", [False, True])
def test_forked_child_has_its_own_workers_and_leaves_the_parents_alone(persistent):
    loader = DataLoader(Calls(pid), num_workers=1, persistent_workers=persistent)
    iterator = iter(loader)
    worker = int(next(iterator))

    def child():
        assert len(found := pids(loader)) == 1 and worker not in found

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert [int(batch) for batch in iterator] == [worker] * 7


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_can_be_iterated_again_after_ctrl_c(persistent, request):
    # A shell's background job starts with SIGINT ignored, and Python leaves it so.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    consumer, armed = os.getpid(), multiprocessing.RawValue("i", 1)

    def sample(index):
        if index == 5 and armed.value:
            armed.value = 0
            for target in (os.getpid(), consumer):
                os.kill(target, signal.SIGINT)
            time.sleep(600)
        return index, os.getpid()

    loader = DataLoader(Calls(sample), None, num_workers=2, persistent_workers=persistent)
    seen = set()
    with pytest.raises(KeyboardInterrupt) as kept_traceback:
        for _, worker in loader:
            seen.add(worker)
    assert [index for index, _ in loader] == list(range(8))
    wait_until(lambda: not any(map(running, seen)))
    assert kept_traceback.value


@pytest.mark.parametrize("workers", [0, 2])
def test_device_transform_runs_in_the_consumer_and_stats_count(workers):
    dataset = Calls(lambda index: time.sleep(0.3 * (index == 6)) or index, 9)
    transform = lambda batch: (batch * 2, os.getpid())  # noqa: E731
    loader = DataLoader(dataset, 2, num_workers=workers, device="cpu", device_transform=transform)
    batches, places = zip(*loader, strict=True)
    assert torch.cat(batches).tolist() == list(range(0, 18, 2)) and set(places) == {os.getpid()}
    stats = loader.stats()
    assert (stats.batches, stats.samples, stats.workers) == (5, 9, workers)
    assert stats.slowest[0][0] == 6 and stats.bottleneck == "workers"


def test_time_spent_in_iter_counts_as_waiting():
    class SlowStart:
        def __iter__(self):
            time.sleep(0.5)
            return iter(range(2))

    loader = DataLoader([1, 2], sampler=SlowStart(), num_workers=1)
    assert sum(loader).item() == 3
    assert loader.stats().first_batch_seconds >= 0.5


def test_plain_loop_copies_nothing():
    loader = DataLoader(Calls(image, 20), num_workers=2)
    assert all(in_ring(batch) for batch in loader)
    assert loader.stats().copied_out == 0


def test_without_workers_the_batch_is_the_collate_fns_own_object():
    lock = threading.Lock()
    assert next(iter(DataLoader([1], collate_fn=lambda _: lock))) is lock


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch would pin")
def test_pin_memory_without_an_accelerator_warns_as_torch_does():
    with pytest.warns(UserWarning, match="'pin_memory' argument is set as true"):
        (batch,) = DataLoader([1], num_workers=1, pin_memory=True)
    assert batch.tolist() == [1]


def test_iterable_dataset_that_outruns_its_length_warns():
    class Unsharded(data.IterableDataset):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter([shmring.get_worker_info().id] * 2)

    loader = DataLoader(Unsharded(), None, num_workers=2)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        assert list(loader) == [0, 1, 0, 1]


def test_profiler_sees_the_wait_for_a_batch():
    with torch.autograd.profiler.profile() as profile:
        list(DataLoader([1]))
    assert any(event.name.startswith("enumerate(DataLoader)#") for event in profile.function_events)
