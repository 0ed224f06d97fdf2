"""Every use of the private names of torch's data loading. Call these only once torch is imported.

Ask `torch_gate` first. Only the functions for the worker's info, and `only_forwards_getitems`, work
on any release.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_MIN_VERSION = (2, 11)
# By capability, and then by module of `torch.utils.data`.
PRIVATE_NAMES: dict[str, dict[str, str]] = {
    "loader": {
        "_utils.fetch": "_MapDatasetFetcher.fetch _IterableDatasetFetcher.fetch",
        "_utils.pin_memory": "pin_memory",
        "_utils.worker": "WorkerInfo _worker_info _worker_loop",
        "dataloader": "DataLoader._get_iterator _DatasetKind.create_fetcher "
        "_BaseDataLoaderIter._reset _BaseDataLoaderIter._next_data ExceptionWrapper.reraise "
        "_InfiniteConstantSampler",
    },
    "collation": {
        "_utils.collate": "default_collate_fn_map collate_tensor_fn collate_numpy_array_fn "
        "collate_numpy_scalar_fn collate_float_fn collate_int_fn"
    },
    "samplers": {},
}
_KNOWN_OPTIONS = frozenset(
    {
        *("self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers"),
        *("collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn", "generator"),
        *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
        "pin_memory_device",
    }
)


def probe(capability: str) -> None:
    """Raise if torch lacks a name or an attribute that `capability` needs."""
    torch = sys.modules["torch"]
    if torch.__version__ < _MIN_VERSION:
        raise RuntimeError(f"shmring needs at least {'.'.join(map(str, _MIN_VERSION))}")
    for module, names in PRIVATE_NAMES[capability].items():
        operator.attrgetter(*names.split())(_module(module))
    if capability == "loader":
        loader = torch.utils.data.DataLoader([0], generator=torch.Generator())
        Draws(loader)
        kept_iterator(loader)
        profiler_check()


def find_unknown_option(loader: Any) -> str | None:
    """A parameter of a later torch's DataLoader that `loader` does not leave at its default."""
    if not (names := _list_unknown_options()):
        return None
    default = _module("dataloader").DataLoader([0], num_workers=min(1, loader.num_workers))
    for name in names:
        # An option that torch does not store under its own name may have been set.
        if repr(getattr(loader, name, "missing")) != repr(getattr(default, name, "unknown")):
            return name
    return None


@functools.cache
def _list_unknown_options() -> list[str]:
    parameters = inspect.signature(_module("dataloader").DataLoader.__init__).parameters.values()
    named = [item.name for item in parameters if not item.kind.name.startswith("VAR_")]
    return [name for name in named if name not in _KNOWN_OPTIONS]


def set_worker_info(*, id: int, num_workers: int, seed: int, dataset: object) -> bool:
    """Make `torch.utils.data.get_worker_info()` answer in this process. Returns whether it does.

    It is tried on any release: streams shard by that answer, and nothing public can set it.
    """
    with contextlib.suppress(AttributeError, ImportError, TypeError):
        worker = _module("_utils.worker")
        worker._worker_info = worker.WorkerInfo(
            id=id, num_workers=num_workers, seed=seed, dataset=dataset
        )
    return importlib.import_module("torch.utils.data").get_worker_info() is not None


def worker_info() -> Any:
    """It may be called before torch is imported."""
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)


def restore_worker_info(info: Any) -> None:
    if worker_info() is not info:
        _module("_utils.worker")._worker_info = info


def collate_hooks() -> tuple[dict[Any, Any], Callable[..., Any]]:
    """`default_collate`'s table of functions by type, and torch's own entry for tensors."""
    collate = _module("_utils.collate")
    return collate.default_collate_fn_map, collate.collate_tensor_fn


def stock_collate_functions() -> dict[Any, Any]:
    """Torch's own entries in that table for arrays and numbers."""
    collate = _module("_utils.collate")
    return {
        np.ndarray: collate.collate_numpy_array_fn,
        (np.bool_, np.number, np.object_): collate.collate_numpy_scalar_fn,
        float: collate.collate_float_fn,
        int: collate.collate_int_fn,
    }


def only_forwards_getitems(dataset: Any) -> bool:
    """Whether its `__getitems__` is torch's, around datasets that load one sample at a time."""
    if (data := sys.modules.get("torch.utils.data")) is None:
        return False
    method = getattr(type(dataset), "__getitems__", None)
    if method is data.Subset.__getitems__:
        inner = [dataset.dataset]
    elif method is data.StackDataset.__getitems__:
        parts = dataset.datasets
        inner = list(parts.values() if isinstance(parts, dict) else parts)
    else:
        return False
    bulk = [part for part in inner if callable(getattr(part, "__getitems__", None))]
    return all(map(only_forwards_getitems, bulk))


def numpy_seed(base_seed: int, worker: int) -> Any:
    """What torch's worker gives `numpy.random.seed`."""
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    return np.random.SeedSequence(entropy).generate_state(4)


def wrap_exception(where: str, more: str) -> tuple[object, str]:
    """In an `except` block: the exception, in the form in which torch sends it, and its text."""
    wrapper = _module("dataloader").ExceptionWrapper(where=where)
    wrapper.exc_msg += more
    return wrapper, wrapper.exc_msg


def unwrap_exception(wrapper: Any) -> Exception:
    """What torch would raise, less the traceback, whose cycle would keep the caller's frames."""
    try:
        wrapper.reraise()
    except Exception as error:
        return error.with_traceback(None)
    raise AssertionError("torch did not raise a worker's exception")


def pin_batch(batch: Any) -> Any:
    return _module("_utils.pin_memory").pin_memory(batch)


def profiler_check() -> Callable[[], bool]:
    """A function that says whether a profiler is recording."""
    check: Callable[[], bool] = importlib.import_module("torch.autograd")._profiler_enabled
    return check


class Draws:
    """Torch's own start of an epoch: its warnings, and its draws from sampler and generator."""

    def __init__(self, loader: Any) -> None:
        self._base = base = _module("dataloader")._BaseDataLoaderIter(loader)
        self.dataset: Any = base._dataset
        self.index_sampler: Any = base._index_sampler
        self.batched: bool = base._auto_collation
        self.base_seed: int = base._base_seed
        self.pins: bool = base._pin_memory
        self.rank: int = base._rank
        self.world_size: int = base._world_size
        self._read()

    def reset(self, loader: Any) -> None:
        """What an iterator with workers does before each epoch, the first one too."""
        self._base._reset(loader)
        self._read()

    def warn_of_length(self, yielded: int) -> None:
        """Warn that a stream outran its `len`. torch does it, since programs filter by its text."""
        self._base._num_yielded, self._base._next_data = yielded - 1, tuple
        next(self._base)

    def _read(self) -> None:
        self.indices: Iterator[Any] = self._base._sampler_iter
        self.datapipe_seed: int | None = self._base._shared_seed
        self.stated_length: int | None = self._base._IterableDataset_len_called


class LoaderHooks:
    """Makes torch's `DataLoader.__iter__` use `_begin`, unless that returns None."""

    def _begin(self) -> Any:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        if (iterator := self._begin()) is not None:
            return iterator
        return super()._get_iterator()  # type: ignore[misc]


class IteratorHooks:
    """The private methods that torch's `DataLoader` and other libraries call on an iterator."""

    _workers = ()  # ultralytics calls `_shutdown_workers` only if there is such an attribute.

    def _rewind(self, loader: Any) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._rewind(loader)

    def _shutdown_workers(self) -> None:
        self._end()


def attributes(loader: Any) -> dict[str, Any]:
    """A loader's attributes, as they would be had it never been iterated."""
    return {**vars(loader), "_iterator": None}


def kept_iterator(loader: Any) -> Any:
    """The iterator of a loader with persistent workers. Frameworks clear it to end them."""
    return loader._iterator


def keep_iterator(loader: Any, iterator: object) -> None:
    loader._iterator = iterator


def shut_down_workers(iterator: object) -> None:
    if shut_down := getattr(iterator, "_shutdown_workers", None):
        shut_down()


def is_stand_in_sampler(sampler: object) -> bool:
    """Whether it is the endless one that torch gives the loader of an iterable dataset."""
    return isinstance(sampler, _module("dataloader")._InfiniteConstantSampler)


class LoaderWatcher(NamedTuple):
    iterator_for: Callable[[Any], Any]  # An iterator for that loader, or None for torch's own.
    # Called when torch's workers begin an epoch of that loader, with whether they are new.
    stays_with_torch: Callable[[Any, bool], None]


_watcher: LoaderWatcher | None = None
_unwatched: dict[str, Any] = {}  # What the two methods were before.


def watch_loaders(watcher: LoaderWatcher | None) -> None:
    """Have every DataLoader ask `watcher`, or with None no longer."""
    global _watcher
    if watcher is None and not _unwatched:
        return
    module, _watcher = _module("dataloader"), watcher
    for cls, ours in (module.DataLoader, _get_iterator), (module._BaseDataLoaderIter, _reset):
        name = ours.__name__
        if watcher is not None and name not in _unwatched:
            _unwatched[name] = getattr(cls, name)
            setattr(cls, name, ours)
        # If somebody has wrapped ours since, it stays, and only passes the call on.
        elif watcher is None and getattr(cls, name) is ours:
            setattr(cls, name, _unwatched.pop(name))


def _get_iterator(loader: Any) -> Any:
    iterator = None if _watcher is None else _watcher.iterator_for(loader)
    return _unwatched["_get_iterator"](loader) if iterator is None else iterator


def _reset(iterator: Any, loader: Any, first_iter: bool = False) -> None:
    is_for_draws = type(iterator) is _module("dataloader")._BaseDataLoaderIter
    if _watcher is not None and loader.num_workers and not is_for_draws:
        _watcher.stays_with_torch(loader, first_iter)
    _unwatched["_reset"](iterator, loader, first_iter)


def replaced_worker_code() -> str | None:
    """The name of a part of torch's workers that a library has replaced, if there is one."""
    fetch = _module("_utils.fetch")
    for name, function in {
        "worker loop": _module("_utils.worker")._worker_loop,
        "fetcher": _module("dataloader")._DatasetKind.create_fetcher,
        "fetcher of indexed datasets": fetch._MapDatasetFetcher.fetch,
        "fetcher of iterable datasets": fetch._IterableDatasetFetcher.fetch,
    }.items():
        # Judge by its globals, since a wrapper may have copied its name and module.
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
            return name
    return None


def time_torchs_iterators(timer_for: Callable[[Any], Callable[[float], None]]) -> None:
    """From now on, after each batch, call its loader's timer with the time of the request."""
    base = _module("dataloader")._BaseDataLoaderIter
    begin, take = base.__init__, base.__next__

    def begin_with_timer(iterator: Any, loader: Any) -> None:
        if type(iterator) is not base:
            iterator._ring_timer = timer_for(loader)
        begin(iterator, loader)

    def take_timed(iterator: Any) -> Any:
        asked, batch = time.monotonic(), take(iterator)
        if timer := getattr(iterator, "_ring_timer", None):
            timer(asked)
        return batch

    base.__init__, base.__next__ = begin_with_timer, take_timed


def makes_own_iterator(loader: Any) -> bool:
    """Whether a subclass of torch's DataLoader would get around `LoaderHooks`."""
    module = _module("dataloader")
    return type(loader)._get_iterator is not module.DataLoader._get_iterator or any(
        isinstance(value, (module._BaseDataLoaderIter, IteratorHooks))
        for value in attributes(loader).values()
    )


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.utils.data.{name}")
