import gc
import multiprocessing
import pickle

import pytest

from shmring import RingLoader, ShmringError
from tests.engine.support import alive
from tests.support import Filled, Numbered, worker_pids

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.0},
        {"batch_size": True},
        {"shuffle": "no"},
        {"shuffle": True, "sampler": [0]},
        {"sampler": 3},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "drop_last": True},
        {"drop_last": True, "batch_size": None},
        {"collate_fn": "stack"},
        {"worker_init_fn": 1},
        {"timeout": -1},
        {"timeout": float("nan")},
        {"timeout": 1, "num_workers": 0},
        {"num_workers": -1},
        {"threads_per_worker": 0},
        {"prefetch": 0},
        {"slot_bytes": "1MB"},
        {"seed": -1},
        {"rank": 0},
        {"rank": 0, "world_size": 2},
        {"rank": 2, "world_size": 2, "seed": 0},
        {"rank": 0, "world_size": 2, "seed": 0, "sampler": [0]},
        {"output": "tensorflow"},
        {"device_transform": 3},
        {"pinning": "yes"},
        {"on_error": "ignore"},
        {"max_restarts": -1},
        {"start_method": "thread"},
        {"trace": "/no/such/folder/trace.json"},
    ],
    ids=str,
)
def test_wrong_argument_is_refused_by_name_at_construction(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        RingLoader(Numbered(), **options)


@pytest.mark.parametrize(
    ("dataset", "options", "cure"),
    [
        (Numbered, {}, "dataset object"),
        ("photos/", {}, "ImageFolder"),
        (3, {}, "needs spec and fill"),
        (Filled(), {"collate_fn": list}, "device_transform"),
        (Filled(), {"batch_size": None}, "Pass a batch_size"),
        (type("Bad", (Filled,), {"spec": {"x": (3, 3)}})(), {}, "shmring.Field"),
        (type("Endless", (), {"__getitem__": int})(), {}, "pass a sampler"),
        ({1}, {"shuffle": True}, "own order"),
        ({1}, {"threads_per_worker": 2}, "more workers"),
    ],
)
def test_wrong_dataset_is_refused_with_the_cure(dataset, options, cure):
    with pytest.raises((TypeError, ValueError), match=cure):
        RingLoader(dataset, **options)


def test_dropping_the_loader_ends_its_workers():
    before = set(multiprocessing.active_children())
    loader = RingLoader(Numbered(), 4, num_workers=2)
    assert set(multiprocessing.active_children()) == before
    next(iter(loader))
    pids = worker_pids(loader)
    assert len(pids) == 2 and all(map(alive, pids))
    del loader
    assert not any(map(alive, pids)) and not set(multiprocessing.active_children()) - before


def test_closed_loader_says_so():
    with RingLoader(Numbered(), 4, num_workers=1) as loader:
        epoch = iter(loader)
    loader.close()
    for use in (lambda: next(epoch), lambda: iter(loader), loader.restart):
        with pytest.raises(ShmringError, match="closed"):
            use()


def test_pickling_a_loader_points_to_state_dict():
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(RingLoader(Numbered()))


def test_loader_that_its_dataset_refers_to_is_collected():
    before = set(multiprocessing.active_children())
    dataset = Numbered()
    next(iter(loader := RingLoader(dataset, 4, num_workers=2)))
    dataset.loader = loader
    del dataset, loader
    gc.collect()
    assert not set(multiprocessing.active_children()) - before


def test_pandas_frame_is_refused_with_cures_that_work():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 2], "b": [3, 4]})
    with pytest.raises(TypeError, match=r"indexed by column.*to_dict.*to_numpy"):
        RingLoader(frame)
    assert next(iter(RingLoader(frame.to_dict("records"), 2)))["b"].tolist() == [3, 4]
    assert next(iter(RingLoader(frame.to_numpy(), 2))).tolist() == [[1, 3], [2, 4]]
