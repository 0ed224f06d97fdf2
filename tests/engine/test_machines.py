"""The limits and oddities of real machines. As root, the scripts first become an ordinary user."""

import os

import pytest

from tests.engine.support import Consumer, run

pytestmark = pytest.mark.survival

AS_A_USER = """
import multiprocessing.heap, multiprocessing.synchronize, resource

def become_a_user(soft, hard):
    list(RingLoader(range(2), num_workers=1, start_method="fork"))  # Its imports, while we may.
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    if os.getuid() == 0:
        os.setuid(65534)
"""


def test_a_python_without_memfd_create_or_pidfd_open_still_gets_both(tmp_path):
    main = """
        vars(os).pop("memfd_create", None), vars(os).pop("pidfd_open", None)
        with RingLoader(Noisy(), 4, num_workers=1) as loader:
            next(iter(loader))
            links = str([os.path.realpath(f"/proc/self/fd/{n}") for n in range(descriptors())])
            say("memfd:shmring" in links, "pidfd" in links, "/dev/shm" in links)
    """
    assert run(tmp_path, main) == ["True True False"]


def test_a_slot_is_never_descriptor_0_1_or_2(tmp_path):
    main = """
        def grumble(index):
            for fd in range(3):
                with contextlib.suppress(OSError):
                    os.write(fd, b"Corrupt JPEG data")
        out = os.dup(1)
        os.closerange(0, 3)
        sys.stdin = sys.stdout = sys.stderr = None
        for workers in (2, 0):
            options = dict(num_workers=workers, start_method="fork")
            with RingLoader(Noisy(24, grumble), 4, **options) as loader:
                os.write(out, b"%d\\n" % (indices(loader) == list(range(24))))
    """
    assert run(tmp_path, main) == ["1", "1"]


def test_a_consumer_that_locks_its_memory_gets_every_batch(tmp_path):
    main = """
        import ctypes
        say(ctypes.CDLL(None).mlockall(2))  # MCL_FUTURE
        for workers in (0, 1):
            say(indices(RingLoader(Noisy(), 4, num_workers=workers)) == list(range(24)))
    """
    if os.geteuid():
        pytest.skip("only root may lock that much memory")
    if (printed := run(tmp_path, main))[0] != "0":
        pytest.skip("mlockall is not permitted here")
    assert printed[1:] == ["True", "True"]


def test_a_slot_whose_descriptor_was_closed_never_grows_into_the_programs_file(tmp_path):
    main = """
        def replace_descriptors(index):
            for fd in range(3, 100) if index == 4 else ():
                if "memfd:shmring" in os.path.realpath(f"/proc/self/fd/{fd}"):
                    os.dup2(own, fd)
            return np.zeros(10_000 * index + 1)
        from tests.support import Computed
        own = os.open("own", os.O_RDWR | os.O_CREAT)
        dataset = Computed(9, replace_descriptors)
        with RingLoader(dataset, None, num_workers=1, start_method="fork") as loader:
            try:
                list(loader)
            except OSError as error:
                say("has been closed" in str(error), os.path.getsize("own"))
    """
    assert run(tmp_path, main) == ["True 0"]


def test_eight_ranks_of_one_user_fit_in_1024_descriptors(tmp_path):
    main = """
        become_a_user(1024, 1024)
        context = multiprocessing.get_context("fork")
        everyone, may_go = context.Barrier(8), context.Event()
        def rank():
            dataset = Noisy(200, lambda index: may_go.wait())
            with RingLoader(dataset, 1, num_workers=1, prefetch=160, start_method="fork") as loader:
                epoch = iter(loader)
                everyone.wait(60)
                may_go.set()
                say(indices(epoch) == list(range(200)))
        ranks = [context.Process(target=rank) for _ in range(8)]
        [process.start() for process in ranks]
        [process.join() for process in ranks]
    """
    assert run(tmp_path, main, top=AS_A_USER) == ["True"] * 8


def test_a_task_waits_while_the_users_other_programs_have_too_many_descriptors_in_flight(tmp_path):
    main = """
        import socket
        become_a_user(100, 100)
        with RingLoader(Noisy(), 4, num_workers=1, start_method="fork") as loader:
            ends = socket.socketpair()
            with contextlib.suppress(OSError):
                for _ in range(150):
                    socket.send_fds(ends[0], [b"."], [0])
            epoch = iter(loader)
            ends[1].close()
            say(indices(epoch) == list(range(24)))
    """
    assert run(tmp_path, main, top=AS_A_USER) == ["True"]


def test_fifty_loaders_raise_the_soft_limit_and_a_hard_one_gives_its_cure(tmp_path):
    main = """
        become_a_user(256, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        def open_more(count):
            for _ in range(count):
                loaders.append(RingLoader(range(200), 8, num_workers=1, start_method="fork"))
                assert len(list(loaders[-1])) == 25
        loaders = []
        open_more(50)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 100,) * 2)
        try:
            open_more(50)
        except (OSError, RingMemoryError) as error:
            say("ulimit -n" in str(error))
    """
    assert run(tmp_path, main, top=AS_A_USER) == ["True"]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_samples_own_alarm_rings(tmp_path, method):
    top = """
        def give_up(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, give_up)
        class Bounded:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.01)
                    time.sleep(20)
                except TimeoutError:
                    return "gave up"
    """
    main = f'say(*RingLoader(Bounded(), None, num_workers=1, start_method="{method}"))'
    assert run(tmp_path, main, top=top) == ["gave up"]


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_script_has_one_set_of_globals_in_a_worker(tmp_path, method):
    top = """
        import functools
        TABLE = OFFSET = None
        def open_table(worker):
            global TABLE
            TABLE = [n * n for n in range(4)]
        @functools.lru_cache
        def look_up(key):
            return TABLE[key]
        class Squares:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return look_up(index) + OFFSET
    """
    main = f"""
        OFFSET = 10
        options = dict(num_workers=1, worker_init_fn=open_table, start_method="{method}")
        say(*RingLoader(Squares(), None, **options))
    """
    assert run(tmp_path, main, top=top) == ["10 11 14 19"]


def test_the_freed_memory_that_a_worker_keeps_is_bounded(tmp_path):
    main = """
        from shmring._os import heap
        from tests.support import wait_until
        heap.KEPT_BYTES = 64 << 20
        kept = []
        def read_a_big_table(index):
            table = np.ones(300 << 20, np.uint8)
            kept.append(table[: 8 << 20].copy())  # It lies behind the table.
        dataset = Noisy(1, read_a_big_table)
        with RingLoader(dataset, sampler=[0], num_workers=1, start_method="fork") as loader:
            list(loader)
            statm = Path(f"/proc/{worker_pids(loader)[0]}/statm")
            wait_until(lambda: int(statm.read_text().split()[1]) * 4096 < 150 << 20)
    """
    with Consumer(tmp_path, main) as consumer:
        assert consumer.finish() == []
