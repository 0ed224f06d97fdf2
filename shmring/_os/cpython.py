"""Every use of CPython's private or undocumented names. tests/os/test_cpython.py checks each."""

import _thread
import contextlib
import ctypes
import itertools
import multiprocessing
import multiprocessing.util
import os
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from multiprocessing import context, reduction
from typing import Any
lazy from multiprocessing import forkserver, popen_fork, resource_tracker, spawn

# `signal.getsignal` tries each answer as an enum, which shows in the start of an epoch.
signal_handler: Callable[[int], object] = sys.modules["_signal"].getsignal


_RLock: Any = _thread.RLock  # Its type stub forbids the subclass that CPython allows.


class ThreadLock(_RLock):  # type: ignore[misc]
    """A reentrant lock written in C, so that an interrupt cannot leave it half changed.

    `held_here()` tells a signal handler that it has interrupted the lock's holder.
    """

    held_here: Callable[[], bool] = _RLock._is_owned


def replace_future_lock(future: Any, lock: object) -> None:
    """`lock` stands in for the `Condition` of a `concurrent.futures.Future`."""
    future._condition = lock


def at_exit(function: Callable[[], object], priority: int) -> Callable[[], None]:
    """Run `function` at exit, higher priorities first. Returns a function that cancels that.

    Unlike `atexit`, it runs before multiprocessing ends daemons, in its children too, and never in
    a fork of the process that asked.
    """
    return multiprocessing.util.Finalize(None, function, exitpriority=priority).cancel


def is_exiting() -> bool:
    return multiprocessing.util.is_exiting()


def is_starting_a_child() -> bool:
    """Whether this thread is pickling the arguments of a new `multiprocessing.Process`."""
    return context.get_spawning_popen() is not None


@contextlib.contextmanager
def as_if_starting_a_child(popen: Any) -> Iterator[None]:
    """Descriptors that are pickled in the block go through the methods of `popen`."""
    before = context.get_spawning_popen()
    try:
        context.set_spawning_popen(popen)
        yield
    finally:
        context.set_spawning_popen(before)


def start_helper_processes(method: str) -> None:
    """Start the processes that multiprocessing needs for that start method, if they are not up."""
    if method == "forkserver":
        try:
            forkserver.ensure_running()
        except ChildProcessError:  # The server is that of the process which forked this one.
            vars(forkserver)["_forkserver"]._forkserver_pid = None
            forkserver.ensure_running()
    elif method == "spawn":
        resource_tracker.ensure_running()


def locate_script() -> dict[str, str]:
    """The argument for `import_script` in a child. Empty if `__main__` cannot be imported."""
    entries = spawn.get_preparation_data("")
    if (name := entries.get("init_main_from_name")) and not name.endswith("__main__"):
        return {"init_main_from_name": name}
    path = entries.get("init_main_from_path", "")
    return {"init_main_from_path": path} if os.path.isfile(path) else {}


def import_script(location: dict[str, str]) -> None:
    """Run the consumer's script as `__mp_main__`, unless the fork server has done so."""
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # A script without a `__main__` guard then raises.
    try:
        spawn.prepare(location)
    finally:
        del process._inheriting


def is_importing_script() -> bool:
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def start_bare_process(method: str, target: Callable[[Any], None], argument: object) -> Any:
    """Start a daemon that does not import the script, and uses up no process number."""
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if name in main}

    class ScriptRestorer:
        """It is pickled right after multiprocessing has looked for the script.

        So other threads, which may start processes too, miss the script only for that moment.
        """

        def __reduce__(self) -> tuple[Any, ...]:
            main.update(hidden)
            return bool, ()

    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=target, args=(argument,), name="shmring-template", daemon=True)
    vars(multiprocessing.process)["_process_counter"] = itertools.count(process._identity[-1])
    process.script_restorer = ScriptRestorer()
    try:
        main.update(dict.fromkeys(hidden))
        process.start()
    finally:
        main.update(hidden)
    return process


@contextlib.contextmanager
def ignore_fork_warning() -> Iterator[None]:
    """As an error, the warning about threads would be raised after the fork, and lose the child.

    `catch_warnings` would make every warning that was already shown appear again.
    """
    filters: Any = warnings.filters
    entry = ("ignore", re.compile("This process .* is multi-threaded"), DeprecationWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)


def fork_child(run: Callable[[], int]) -> int:
    """Fork as multiprocessing does, and return the pid. `run` returns the child's exit code."""
    child: Any = types.SimpleNamespace(_bootstrap=lambda parent_sentinel: run())
    with ignore_fork_warning():
        popen = popen_fork.Popen(child)
    popen.close()
    return popen.pid


def run_as_process(process: Any, parent_sentinel: int) -> int:
    """In a child: become `process`, with its name and parent. Returns its exit code."""
    return int(process._bootstrap(parent_sentinel))


def multiprocessing_reducers() -> dict[type, Any]:
    """How multiprocessing pickles connections, sockets and torch's shared tensors."""
    reducers: dict[type, Any] = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    return reducers


def is_shared_ctypes_object(value: object) -> bool:
    """Whether it is the memory of a `multiprocessing.Value` or `Array`."""
    kinds = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
    return issubclass(type(value), kinds) and hasattr(value, "_wrapper")


def mark_reaped(process: Any) -> None:
    """Or multiprocessing would keep the process, and at exit signal whoever has its pid by then."""
    process._popen.returncode = 0


def forget_child(process: Any) -> None:
    vars(multiprocessing.process)["_children"].discard(process)


def keep_forever(value: object) -> None:
    """Never finalise `value`. A module's list would not do, since exit empties every module."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def exit_thread(thread: threading.Thread) -> None:
    """Raise SystemExit in `thread` at its next line of Python."""
    ident, stop = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, stop)
