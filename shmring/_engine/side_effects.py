"""Detects a dataset that workers cannot share, because unpickling it has side effects.

Workers that are forked after the unpickling would share one file offset, connection or random
seed, and would lack its threads. A later epoch would miss a change in a file that it reads. A
false positive costs only time and memory, so the rules err on that side.
"""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NoReturn

from shmring._os import cpython, descriptors, usage

# Functions whose result differs between processes or between epochs, whoever calls them.
_SYSTEM_FUNCTION = re.compile(
    r"_io\.open|Random\.seed|Generator\.seed|time\.time(_ns)?|_posixsubprocess\.fork_exec"
    r"|posix\.(open|urandom|getrandom|getpid|listdir|scandir|mkdir|posix_spawnp?)"
)
# An extension does such things out of sight. So in the user's own code, these words count too.
_SUSPECT_NAME = re.compile(r"open|(?<!th)read|load|fromfile|connect|rand|seed")
# These functions restore the same state in every process, or objects that are made to be forked.
_FORK_SAFE_PREFIXES = (
    *("cloudpickle.", "multiprocessing.", "torch.multiprocessing.", "shmring."),
    *("numpy.random._pickle.", "random.Random.__init__"),
)
_LIBRARY_DIRECTORIES = (
    os.path.dirname(contextlib.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen ",
)
_IMPORT_MACHINERY = ("<frozen importlib", "<frozen runpy")
_THREAD_EXIT_SECONDS = 0.1  # The kernel lists a thread for a moment after it has been joined.
_MONITORING_TOOL_ID = 4  # One that CPython assigns to no debugger or profiler.


@contextlib.contextmanager
def detect_side_effects(reject: Callable[[str], NoReturn]) -> Iterator[None]:
    """Call `reject` with the cause, if possible before the side effect happens."""

    def check_call(code: CodeType, offset: int, function: object, argument: object) -> object:
        name = _get_qualified_name(function)
        is_suspect = _SUSPECT_NAME.search(name) and not _is_library(code)
        if not is_suspect and not _SYSTEM_FUNCTION.fullmatch(name):
            return sys.monitoring.DISABLE  # So each call site is checked only once.
        if origin := _find_untrusted_origin(sys._getframe(1)):
            reject(f"{origin.co_qualname} in {origin.co_filename} calls {name}")
        return None

    inherited = descriptors.list_open_files()
    sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, "shmring")
    sys.monitoring.register_callback(_MONITORING_TOOL_ID, sys.monitoring.events.CALL, check_call)
    sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.CALL)
    try:
        yield
    finally:
        sys.monitoring.set_events(_MONITORING_TOOL_ID, 0)
        sys.monitoring.free_tool_id(_MONITORING_TOOL_ID)
    for fd, target in descriptors.list_open_files().items():
        is_shared_memory = target.startswith(("/dev/shm/", "/memfd:"))
        if fd not in inherited and not is_shared_memory and not descriptors.is_owned(fd):
            reject(f"it leaves {target} open")
    if len(usage.list_thread_names()) > 1 and threading.active_count() == 1:
        # A pool that is safe to fork, such as OpenBLAS's, ends its threads before any fork.
        os.waitpid(cpython.fork_child(lambda: 0), 0)
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    # pyarrow's allocator starts a thread on import, and handles a fork by itself.
    while names := [name for name in usage.list_thread_names()[1:] if name != "jemalloc_bg_thd"]:
        if threading.active_count() > 1 or time.monotonic() > deadline:
            reject(f"it starts a thread ({names[0]})")
        time.sleep(0.001)


def _get_qualified_name(function: object) -> str:
    """Such as "posix.urandom", or "Random.seed" for a method of an extension type."""
    try:
        name = str(object.__getattribute__(function, "__qualname__"))
    except AttributeError:
        return type.__repr__(function) if isinstance(function, type) else ""
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if module else name


def _is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARY_DIRECTORIES) or "-packages/" in code.co_filename


def _find_untrusted_origin(frame: FrameType) -> CodeType | None:
    """The user's module that is being imported, or the function that the unpickler has called."""
    while (caller := frame.f_back) is not None:
        if caller.f_code.co_filename.startswith(_IMPORT_MACHINERY):
            return None if _is_library(frame.f_code) else frame.f_code
        if caller.f_code.co_qualname == "PickleFile.load_producer":
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            return None if name.startswith(_FORK_SAFE_PREFIXES) else frame.f_code
        frame = caller
    return None
