"""Each private name of CPython's that we use does what we take it to do."""

import ctypes
import gc
import multiprocessing
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from shmring._os import cpython
from tests.support import wait_until

pytestmark = pytest.mark.core


def python(code):
    head = "from shmring._os.cpython import *\nimport multiprocessing, os, time\n"
    command = [sys.executable, "-c", head + code]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout


def test_signal_handler(on_signal):
    on_signal(print)
    assert cpython.signal_handler(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR1)
    assert not callable(cpython.signal_handler(signal.SIGKILL))


def test_thread_lock_knows_its_holder():
    lock = cpython.ThreadLock()
    with lock, lock, ThreadPoolExecutor(1) as other:
        assert lock.held_here() and not other.submit(lock.held_here).result()
    assert not lock.held_here()


def test_replace_future_lock():
    class Noting(threading.Condition):
        def notify_all(self):
            notified.append(True)

    future, notified = Future(), []
    cpython.replace_future_lock(future, Noting())
    future.set_result(1)
    assert notified == [True]


def test_at_exit_runs_by_priority_before_daemons_end_and_not_in_a_fork():
    code = """
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
child.start()
at_exit(lambda: print("second", child.is_alive(), is_exiting()), 10)
at_exit(lambda: print("first"), 20)
at_exit(lambda: print("cancelled"), 30)()
if not (pid := os.fork()):
    forget_child(child)
    raise SystemExit
os.waitpid(pid, 0)
print(is_exiting())
"""
    assert python(code) == "False\nfirst\nsecond True True\n"


class Spy:
    def __reduce__(self):
        self.starting = cpython.is_starting_a_child()
        return int, ()


def test_is_starting_a_child():
    pickle.dumps(spy := Spy())
    assert not spy.starting
    process = multiprocessing.get_context("spawn").Process(target=abs, args=(spy,))
    process.start()
    process.join()
    assert spy.starting


def test_as_if_starting_a_child():
    with cpython.as_if_starting_a_child(object()):
        assert cpython.is_starting_a_child()
    assert not cpython.is_starting_a_child()


def test_is_shared_ctypes_object():
    shared = multiprocessing.RawValue("i"), multiprocessing.Array("d", 2).get_obj()
    assert all(map(cpython.is_shared_ctypes_object, shared))
    assert not cpython.is_shared_ctypes_object(ctypes.c_int())


def test_start_helper_processes():
    code = """
from shmring._os.usage import descendants
for method in ("fork", "spawn", "forkserver"):
    start_helper_processes(method)
    print(len(descendants(os.getpid())))
"""
    assert python(code).split() == ["0", "1", "2"]


def test_multiprocessing_reducers():
    assert socket.socket in cpython.multiprocessing_reducers()


def test_mark_reaped():
    code = """
child = multiprocessing.get_context("fork").Process(target=int)
child.start()
os.waitpid(child.pid, 0)
print(child.exitcode)
mark_reaped(child)
print(child.exitcode, multiprocessing.active_children())
"""
    assert python(code) == "None\n0 []\n"


def test_keep_forever():
    cpython.keep_forever(spy := Spy())
    reference = weakref.ref(spy)
    del spy
    gc.collect()
    assert reference() is not None


def test_exit_thread():
    def spin():
        try:
            seen.append("started")
            while True:
                time.sleep(0.001)
        except SystemExit:
            seen.append("ended")

    seen, thread = [], threading.Thread(target=spin, daemon=True)
    thread.start()
    wait_until(lambda: seen)
    cpython.exit_thread(thread)
    thread.join()
    assert seen == ["started", "ended"]
