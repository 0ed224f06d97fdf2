import itertools
import json
import os
import random
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from shmring import RingLoader, tune
from shmring._cli.tuning.result import Setting, Trial, setting_of
from shmring._cli.tuning.search import Search
from shmring._os.usage import descendants
from shmring.errors import RingMemoryError, WorkerTimeoutError

pytestmark = pytest.mark.rest

WORKER_BYTES, SLOT_BYTES = 50, 10


def model(cpus, *, python=0.0, native=0.0, latency=0.0, stalls=0.0):
    """A machine and a dataset. `python` seconds hold the GIL; `stalls` cost a shallow queue."""

    def trial(setting):
        workers, threads, prefetch = setting
        cpu, slots = python + native + 1e-6, prefetch or 2 * workers
        rate = min(workers * threads / (cpu + latency), workers / (python + 1e-6), cpus / cpu)
        cores = rate * cpu
        rate *= (1 - stalls * workers / slots) / (1 + 0.002 * threads + 0.01 * workers / cpus)
        ring = SLOT_BYTES * slots
        return Trial(*setting, rate, cores, WORKER_BYTES * workers + ring, ring)

    return trial


def search(measure, cpus, *, noise=0.0, seed=0, memory=10**9, fixed=None, trials=24):
    """As many trials as the default budget affords."""
    fixed, draw = fixed or {}, random.Random(seed)
    state = Search(Setting(cpus, 1, None)._replace(**fixed), cpus, 4 * cpus, 64, memory, fixed)
    for setting in itertools.islice(iter(state.next_setting, None), trials):
        trial = measure(setting)
        rate = trial.batches_per_second * draw.gauss(1, noise)
        state.add(replace(trial, batches_per_second=rate))
    return state


@pytest.mark.parametrize("cpus", [1, 2, 6, 16, 64])
@pytest.mark.parametrize(
    "dataset",
    [
        {"python": 1e-3},
        {"native": 1e-3},
        {"python": 1e-5, "latency": 5e-3},
        {"python": 5e-4, "latency": 5e-3},
        {"python": 1e-4, "native": 2e-3, "latency": 2e-3},
        {"native": 1e-3, "stalls": 0.8},
    ],
    ids=str,
)
def test_the_search_comes_within_a_tenth_of_a_full_grid_despite_noise(cpus, dataset):
    measure = model(cpus, **dataset)
    grid = itertools.product(range(1, 4 * cpus + 1), [1, 2, 4, 8, 16, 32, 64], [2, 4, 8, 16])
    best = max(measure(Setting(w, t, depth * w)).batches_per_second for w, t, depth in grid)
    for seed in range(5):
        chosen = search(measure, cpus, noise=0.015, seed=seed).choice()
        assert measure(setting_of(chosen)).batches_per_second >= 0.9 * best


def test_the_search_prefers_the_cheapest_of_equals_and_ends():
    state = search(model(8, python=1e-3), 8, trials=100)
    assert setting_of(state.choice()) == (8, 1, None)
    assert state.next_setting() is None
    flat = search(lambda setting: Trial(*setting, 100.0, 1.0, 1, 1), 8)
    assert setting_of(flat.choice()) == (1, 1, None)


def test_one_lucky_trial_does_not_decide():
    measure, luck = model(2, python=1e-3), {(4, 1, None): 1.3, (2, 1, None): 0.9}

    def once_off(setting):
        trial = measure(setting)
        return replace(trial, batches_per_second=trial.batches_per_second * luck.pop(setting, 1))

    assert setting_of(search(once_off, 2).choice()) == (2, 1, None) and not luck


def test_the_search_never_tries_what_it_can_tell_will_not_fit():
    state = search(model(2, latency=5e-3), 2, memory=300)
    assert max(trial.memory_bytes for trial in state.trials()) <= 300
    assert state.choice().num_workers == 4


def test_the_search_backs_down_from_a_start_that_does_not_fit():
    assert search(model(8, python=1e-3), 8, memory=150).choice().num_workers == 2


def test_a_fixed_option_is_never_varied():
    state = search(model(2, latency=5e-3), 2, fixed={"threads_per_worker": 1})
    assert {trial.threads_per_worker for trial in state.trials()} == {1}
    assert state.choice().num_workers == 8


class Slow:
    def __init__(self, latency=0.0, size=4):
        self.latency, self.size = latency, size

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        time.sleep(self.latency)
        return np.full(self.size, index, np.int32)


def add_up(samples):
    return sum(samples)


@pytest.fixture(scope="module")
def result():
    return tune(Slow(0.004), 8, seconds=3, max_workers=1, progress=False, collate_fn=add_up)


def test_a_dataset_that_waits_gets_threads_and_the_options_make_a_loader(result):
    assert result.options["threads_per_worker"] > 1
    with RingLoader(Slow(), 8, **result.options) as loader:
        assert next(iter(loader)).tolist() == [sum(range(8))] * 4


def test_trials_come_as_a_table_as_json_and_as_a_plot(result, tmp_path):
    record = json.loads(result.to_json())
    assert record["options"] == setting_of(result.chosen)._asdict()
    assert len(record["trials"]) == len(result.trials) > 1
    for trial in record["trials"]:
        assert min(trial["batches_per_second"], trial["cpu_cores"], trial["memory_bytes"]) > 0
    assert f"Use {setting_of(result.chosen)}" in str(result) and "thread-safe" in str(result)
    result.plot(tmp_path / "tune.png")
    assert (tmp_path / "tune.png").read_bytes().startswith(b"\x89PNG")


def test_tuning_shows_progress_and_leaves_nothing_running(capsys):
    RingLoader(Slow(), 8, num_workers=1).close()
    before = set(descendants(os.getpid())), threading.active_count()
    tune(Slow(), 8, seconds=1, max_workers=2)
    assert "tune" in capsys.readouterr().err
    assert set(descendants(os.getpid())) <= before[0] and threading.active_count() <= before[1]


class NotThreadSafe(Slow):
    busy = False

    def __getitem__(self, index):
        if self.busy:
            raise OSError("the handle is in use")
        self.busy = True
        sample = super().__getitem__(index)
        self.busy = False
        return sample


def test_a_setting_that_breaks_the_dataset_is_reported_and_not_chosen():
    found = tune(NotThreadSafe(0.001), 8, seconds=2, max_workers=1, progress=False)
    assert found.options["threads_per_worker"] == 1
    assert "OSError: the handle is in use" in str(found)


class Stream:
    def __iter__(self):
        return (np.full(4, index) for index in range(1000))


def test_an_iterable_dataset_is_not_given_workers_that_would_repeat_it():
    found = tune(Stream(), 8, seconds=1, progress=False)
    assert {(trial.num_workers, trial.threads_per_worker) for trial in found.trials} == {(1, 1)}


def test_a_broken_dataset_raises_its_own_error():
    with pytest.raises(ValueError, match="negative dimensions"):
        tune(Slow(size=-1), 8, progress=False)


def test_an_empty_dataset_is_an_error():
    with pytest.raises((ValueError, RuntimeError), match=r"empty|no batch"):
        tune([], 8, progress=False)


def test_a_dataset_too_slow_for_the_budget_says_so():
    with pytest.raises(WorkerTimeoutError, match="Raise seconds"):
        tune(Slow(1.0), 1, seconds=0.3, progress=False)


def test_a_memory_budget_that_nothing_fits_gives_both_numbers():
    with pytest.raises(RingMemoryError, match=r"takes [\d,]+ bytes, but the budget is 1,000\."):
        tune(Slow(size=1000), 8, seconds=2, memory_bytes=1000, progress=False)


@pytest.mark.parametrize(
    "wrong",
    [
        {"seconds": 0},
        {"seconds": float("nan")},
        {"memory_bytes": "4GB"},
        {"max_workers": 1.5},
        {"num_workers": 0},
        {"prefetch": -1},
        {"no_such_option": 1},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_by_name(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        tune(Slow(), 8, progress=False, **wrong)


def test_tune_takes_a_dataloaders_dataset_batching_and_collation():
    from torch.utils.data import DataLoader

    loader = DataLoader(list(range(512)), 8, shuffle=True, num_workers=2, collate_fn=len)
    result = tune(loader, seconds=1, progress=False, threads_per_worker=1)
    assert result.options["collate_fn"] is len and result.options["sampler"] is loader.sampler
    with RingLoader(loader.dataset, 8, **result.options) as tuned:
        assert list(tuned) == [8] * 64
    with pytest.raises(TypeError, match="needs a batch_size"):
        tune(loader.dataset)
