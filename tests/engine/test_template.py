"""Workers are forked from a template process, unless sharing its dataset would change a sample."""

import logging
import multiprocessing
import os
import random
import signal
import socket
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

from shmring import Field, Pipeline, RingLoader, WorkerDiedError, WorkerTimeoutError
from shmring._os import usage
from shmring._slots.shared_array import SharedArray
from tests.engine.support import Consumer, Noisy, alive, descriptors, digests, run, shm_names
from tests.support import Computed, engine_of, wait_until, worker_pids

pytestmark = pytest.mark.core

METHODS = ["forkserver", "spawn"]


def get_template_pids(owner):
    return [template.process.pid for template in engine_of(owner)._templates._templates]


def get_parent_pid(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


class Unpickled:
    """Each copy calls `action` as it is unpickled. A sample is what `read` makes of the result."""

    def __init__(self, action, read=lambda result, index: result):
        self.action, self.read = action, read
        self.unpickle_count = multiprocessing.Value("i")

    def __setstate__(self, state):
        vars(self).update(state)
        self.result = self.action()
        self.unpickle_count.get_obj().value += 1

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(self.result, index)


def load_by_worker(dataset, **options):
    """For each of two workers, the list of its samples."""
    samples = {}
    options |= {"collate_fn": lambda sample: (os.getpid(), sample), "num_workers": 2}
    with RingLoader(dataset, None, **options) as loader:
        wait_until(
            lambda: (
                [samples.setdefault(pid, []).append(x) for pid, x in loader] and len(samples) == 2
            )
        )
    return list(samples.values())


@pytest.mark.parametrize("method", METHODS)
def test_dataset_is_unpickled_once_for_all_workers_and_restarts(method):
    dataset = Unpickled(list, lambda result, index: index)
    with RingLoader(dataset, 4, num_workers=3, start_method=method) as loader:
        for _ in range(2):
            assert np.concatenate(list(loader)).tolist() == list(range(8))
            parent_pids = set(map(get_parent_pid, worker_pids(loader)))
            assert parent_pids == set(get_template_pids(loader))
            loader.restart()
    assert dataset.unpickle_count.value == 1 and not any(map(alive, parent_pids))


def test_pipeline_forks_its_workers_from_one_template():
    def preprocess(item, out):
        out[0] = item

    with Pipeline(
        preprocess, lambda batch: batch[0], spec=[Field((), "int64")], num_workers=2
    ) as pipeline:
        assert list(pipeline.map(range(9))) == list(range(9))
        assert set(map(get_parent_pid, worker_pids(pipeline))) == set(get_template_pids(pipeline))


def test_changed_dataset_gets_a_new_template_and_the_old_one_ends():
    table = np.zeros((8, 10_000))
    with RingLoader(table, 8, num_workers=1) as loader:
        for value in range(3):
            old_pids = get_template_pids(loader)
            table[-1, -1] = value + 1
            loader.restart()
            assert next(iter(loader))[-1, -1] == value + 1
            assert len(get_template_pids(loader)) == 1 and not any(map(alive, old_pids))


@pytest.mark.parametrize(
    "open_file", [open, lambda path, mode, size: os.fdopen(os.open(path, 0), mode, size)]
)
def test_file_that_unpickling_opens_has_its_own_offset_in_each_worker(tmp_path, open_file, caplog):
    (path := tmp_path / "bytes").write_bytes(bytes(range(256)))
    dataset = Unpickled(lambda: open_file(path, "rb", 0), lambda file, index: file.read(1)[0])
    with caplog.at_level(logging.INFO, "shmring"):
        for samples in load_by_worker(dataset):
            assert samples == list(range(len(samples)))
    assert "Each worker unpickles its own copy" in caplog.text


@pytest.mark.parametrize(
    "create_seed",
    [
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: random.random(),
        lambda: os.getpid(),
        lambda: time.time_ns(),
    ],
)
def test_seed_that_unpickling_draws_differs_between_workers(create_seed):
    first, second = load_by_worker(Unpickled(create_seed))
    assert first[0] != second[0]


def test_generator_that_the_unpickler_itself_seeds_differs_between_workers():
    class FreshGenerator:
        def __reduce__(self):
            return np.random.default_rng, ()

    rng = FreshGenerator()
    first, second = load_by_worker(Computed(8, lambda index: rng.random()))
    assert first[0] != second[0]


def test_thread_that_unpickling_starts_runs_in_each_worker():
    def start_thread():
        (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
        return thread

    dataset = Unpickled(start_thread, lambda thread, index: thread.is_alive())
    assert all(map(all, load_by_worker(dataset)))


def test_socket_that_unpickling_creates_differs_between_workers():
    dataset = Unpickled(socket.socketpair, lambda pair, index: os.fstat(pair[0].fileno()).st_ino)
    first, second = load_by_worker(dataset)
    assert first[0] != second[0]


@pytest.mark.parametrize(
    "read", [lambda path: path.read_bytes()[0], lambda path: np.fromfile(str(path), "u1")[0]]
)
def test_file_that_unpickling_reads_is_read_again_for_new_workers(tmp_path, read):
    path = tmp_path / "label"
    with RingLoader(Unpickled(lambda: read(path)), 8, num_workers=1) as loader:
        for label in range(2):
            path.write_bytes(bytes([label]))
            loader.restart()
            assert next(iter(loader)).tolist() == [label] * 8


@pytest.mark.parametrize("statement", ["open(__file__, 'rb', 0).read", "random.Random().randbytes"])
def test_file_or_generator_of_a_spawned_script_belongs_to_each_worker(tmp_path, statement):
    top = f"""
    import random
    read = {statement}
    def initialize(worker):
        say(read(6).hex())
    """
    main = """
    options = {"worker_init_fn": lambda worker: sys.modules["__main__"].initialize(worker)}
    with RingLoader(range(4), num_workers=2, start_method="spawn", **options) as loader:
        worker_pids(loader)
        list(loader)
    """
    first, second = run(tmp_path, main, top=top)
    assert (first == second) == statement.startswith("open")


def test_stored_generators_and_a_new_lock_do_not_prevent_sharing():
    dataset = Unpickled(lambda: threading.Lock(), lambda result, index: index)
    dataset.generators = random.Random(1), np.random.default_rng(1), np.random.RandomState(1)
    with RingLoader(dataset, 4, num_workers=2) as loader:
        worker_pids(loader)
    assert dataset.unpickle_count.value == 1


def test_death_of_the_template_loses_nothing():
    options = {"num_workers": 2, "shuffle": True, "seed": 0}
    with RingLoader(Noisy(600), 4, **options) as loader:
        expected = [digests(loader) for _ in range(3)]
    with RingLoader(Noisy(600), 4, **options) as loader, warnings.catch_warnings(action="error"):
        os.kill(*get_template_pids(loader), signal.SIGKILL)  # While it starts.
        assert digests(loader) == expected[0]
        pids = worker_pids(loader)
        os.kill(*get_template_pids(loader), signal.SIGKILL)  # While its workers run.
        assert digests(loader) == expected[1] and worker_pids(loader) == pids
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: not alive(pids[0]))
        with pytest.warns(RuntimeWarning, match="its template process died"):
            assert digests(loader) == expected[2]


def test_request_that_a_dying_template_never_read_is_repeated():
    with RingLoader(range(4), 4, num_workers=1, max_restarts=0) as loader:
        list(loader)
        loader.restart()
        (template_pid,) = get_template_pids(loader)
        os.kill(template_pid, signal.SIGSTOP)
        batches = iter(loader)
        os.kill(template_pid, signal.SIGKILL)
        assert next(batches).tolist() == [0, 1, 2, 3]


def test_crash_while_unpickling_is_a_workers_death():
    with (
        RingLoader(Unpickled(lambda: os._exit(7)), num_workers=1, max_restarts=0) as loader,
        pytest.raises(WorkerDiedError, match="exited with code 7"),
    ):
        list(loader)


def test_hang_while_unpickling_times_out_with_its_stack_and_leaves_nothing():
    descriptor_count = descriptors()
    with RingLoader(Unpickled(signal.pause), num_workers=2, timeout=2) as loader:
        pids = get_template_pids(loader)
        with pytest.raises(WorkerTimeoutError, match="in __setstate__"):
            list(loader)
    assert not any(map(alive, pids)) and descriptors() <= descriptor_count


def test_more_shared_files_than_the_fork_server_can_pass():
    arrays = [SharedArray(np.int64, [np.int64(index).tobytes()]) for index in range(300)]
    dataset = Computed(300, lambda index: arrays[index].values[0])
    with RingLoader(dataset, 300, num_workers=1) as loader:
        assert next(iter(loader)).tolist() == list(range(300))


@pytest.mark.parametrize("method", METHODS)
def test_kill_while_the_template_imports_the_script_leaves_nothing(tmp_path, method):
    top = """
    if __name__ == "__mp_main__" and multiprocessing.current_process().name == "shmring-template":
        say("importing")
        hang()
    """
    main = f"""
    multiprocessing.set_forkserver_preload([])
    list(RingLoader(range(4), num_workers=2, start_method={method!r}))
    """
    names = shm_names()
    with Consumer(tmp_path, main, top) as consumer:
        assert consumer.line() == "importing"
        pids = usage.descendants(consumer.pid)
        os.kill(consumer.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(alive, pids)))
    assert not [name for name in shm_names() - names if "shmring" in name]


def test_fork_warning_as_an_error_loses_no_worker(tmp_path):
    main = """
    import warnings
    from shmring._os.usage import descendants
    warnings.simplefilter("error")
    threading.Thread(target=hang, daemon=True).start()
    with RingLoader(range(4), 4, num_workers=1, start_method="fork") as loader:
        say(*loader)
    say(descendants(os.getpid()))
    """
    assert run(tmp_path, main) == ["[0 1 2 3]", "[]"]


def test_lazy_imports_reach_a_worker_that_lacks_the_script():
    namespace = {"__name__": "__main__"}
    source = """
lazy import statistics, xml.dom.minidom, not_installed
def load(index):
    if index < 0:
        return not_installed.value
    document = xml.dom.minidom.parseString("<a/>")
    return statistics.fmean([index, index + 2]), document.firstChild.tagName
"""
    exec(source, namespace)
    with RingLoader(Computed(2, namespace["load"]), None, num_workers=1) as loader:
        assert list(loader) == [(1.0, "a"), (2.0, "a")]
