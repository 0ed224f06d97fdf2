"""Off Linux there are no workers, so the consumer does what each of them would have done.

A stream's shards, a dataset's state and torch's draws all depend on which worker loads. So each
imitated worker has its own producer, global generators and answer to `get_worker_info()`.
"""

import copy
import dataclasses
import functools
import io
import pickle
import random
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from shmring._batch import tensors
from shmring._engine import info, seeding
from shmring._engine.pickling import UnsendableError
from shmring._engine.producer import Producer, Settings
from shmring._os import cpython, forks, system
from shmring._os.descriptors import Descriptor

# What a worker has to itself is global here, so only one thread at a time may imitate one.
_turn = threading.RLock()


def _renew_lock() -> None:
    global _turn
    _turn = threading.RLock()


forks.after_each_fork(_renew_lock)


@functools.cache  # Once in a process.
def warn_of_no_workers() -> None:
    warnings.warn(
        f"shmring has no workers on {system.NAME}, so samples load in this process, and no timeout "
        "applies. Batches and saved states are the same as on Linux. For workers, use Linux, or "
        "shmring.torch.DataLoader.",
        RuntimeWarning,
        stacklevel=1,
    )


def for_this_system(settings: Settings) -> Settings:
    if system.IS_LINUX or not settings.workers:
        return settings
    warn_of_no_workers()
    return dataclasses.replace(
        settings, workers=0, imitated_workers=settings.workers, growth=None, timeout=0
    )


def producers_for(producer: Producer, count: int) -> list[Producer]:
    """One for each imitated worker."""
    shares = count == 1 and producer.may_share_dataset
    producers = [copy.copy(producer)] if shares else _copies(producer, count)
    for index, own in enumerate(producers):
        own.worker = index
    return producers


def globals_of_init(producer: Producer) -> dict[str, Any]:
    """The global variables of the module that has its `worker_init_fn`, as they are now."""
    init = getattr(producer, "worker_init_fn", None)
    return dict(getattr(getattr(init, "func", init), "__globals__", {}))


def warn_of_changed_globals(before: dict[str, Any], after: dict[str, Any]) -> None:
    if changed := [name for name in before if after.get(name) is not before[name]]:
        warnings.warn(
            f"worker_init_fn sets the global variable {changed[0]}. On {system.NAME} all workers "
            "run in this process, so they all get the last one's value, and samples may repeat or "
            "be lost. Keep it in get_worker_info().dataset instead.",
            RuntimeWarning,
            stacklevel=1,
        )


class WorkerGlobals:
    """One imitated worker's generators and worker info, which are in place only during `call`."""

    def __init__(self) -> None:
        self._info: info.WorkerInfo | None = None
        self._restores: list[Callable[[], object]] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with _turn, info.only_in_this_block():
            return seeding.preserving_globals(self._call, function, arguments)

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self._info is not None:
            info.announce(self._info)
        for restore in self._restores:
            restore()
        answer = function(*arguments)
        self._info = info.get_worker_info()
        self._restores = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        if torch := sys.modules.get("torch"):
            self._restores.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
        return answer


def _copies(producer: Producer, count: int) -> list[Producer]:
    """As forks would have it: each has its own objects, but all have the same shared memory."""
    common: dict[int, object] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return id(common.setdefault(id(value), value)) if _is_common(value) else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> object:
            return common[key]

    try:
        with cpython.as_if_starting_a_child(object()):
            Pickler(stream := io.BytesIO()).dump(producer)
        return [Unpickler(io.BytesIO(stream.getvalue())).load() for _ in range(count)]
    except Exception as error:
        raise UnsendableError(
            f"The dataset cannot be copied for each of the {count} workers that this process "
            f"stands in for: {error}. Open files and connections on first use, or pass "
            "num_workers=0."
        ) from error


def _is_common(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (type, types.FunctionType, types.ModuleType, Descriptor)):
        return True
    if tensors.is_tensor(value):
        return tensors.is_dense(value) and bool(value.is_shared())
    is_of_multiprocessing = str(kind.__module__).startswith("multiprocessing.")
    return is_of_multiprocessing or cpython.is_shared_ctypes_object(value)
