"""RingLoader's arguments, checked and with their defaults filled in."""

import functools
import inspect
import math
import numbers
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from shmring._arguments import START_METHODS, choice, function, integer, worker_count
from shmring._engine.producer import Settings
from shmring._loader.block_shuffle import BlockShuffle
from shmring._loader.planner import is_planner
from shmring._os.system import IS_LINUX
from shmring._warnings import warn_caller

Kind = Literal["fill", "indexed", "iterable"]

_FILL_WINDOW = 4


def kind_of(dataset: Any) -> Kind:
    if isinstance(dataset, (type, str, bytes)) or hasattr(dataset, "__fspath__"):
        raise TypeError(
            f"dataset must be a dataset object, not {dataset!r:.80}. "
            "For a folder of images, use shmring.vision.ImageFolder."
        )
    if isinstance(dataset, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        raise TypeError(
            "A pandas DataFrame is indexed by column, so its rows cannot be samples. Pass "
            'frame.to_dict("records"), or frame.to_numpy().'
        )
    if hasattr(dataset, "spec") and hasattr(dataset, "fill") and not _overrides_getitem(dataset):
        return "fill"
    # torch's IterableDataset inherits a __getitem__ that only raises.
    streams = any(cls.__name__ == "IterableDataset" for cls in type(dataset).__mro__)
    if hasattr(dataset, "__getitem__") and not streams:
        return "indexed"
    # A class of the user's may rewind itself. If it does not, its second epoch is an error.
    if isinstance(dataset, Iterator) and not inspect.isfunction(type(dataset).__iter__):
        raise TypeError(
            f"dataset is a one-shot iterator ({type(dataset).__name__}): it can be run only once. "
            "Pass an object whose __iter__ starts afresh each time."
        )
    if isinstance(dataset, Iterable):
        return "iterable"
    raise TypeError(
        f"dataset ({type(dataset).__name__}) needs spec and fill, or __getitem__, or __iter__."
    )


def _overrides_getitem(dataset: Any) -> bool:
    """Whether a subclass has changed `__getitem__` alone, so that `fill` would pass that over."""
    classes = type(dataset).__mro__
    with_fill = next((n for n, cls in enumerate(classes) if "fill" in vars(cls)), None)
    if with_fill is None or not (inherited := getattr(classes[with_fill], "__getitem__", None)):
        return False
    if getattr(inherited, "__module__", "") == "torch.utils.data.dataset":  # That one only raises.
        return False
    return any("__getitem__" in vars(cls) for cls in classes[:with_fill])


@functools.cache  # Once in a process.
def _warn_of_missing_rank(world_size: str) -> None:
    warn_caller(
        f"This process is one of {world_size} ranks, but its RingLoader has no rank, so each rank "
        "will train on all the samples. Pass rank, world_size and the same seed on every rank; "
        "or rank=0, world_size=1 if each should see them all, or accelerate shares them out.",
        RuntimeWarning,
    )


def default_prefetch(kind: Kind, workers: int, threads: int = 1, rows: int | None = None) -> int:
    """Two tasks for each worker. Split batches keep all workers busy, so few are enough."""
    if kind != "fill":
        return 2 * workers
    if rows is None:
        return _FILL_WINDOW
    return max(_FILL_WINDOW, math.ceil(2 * workers / math.ceil(rows / threads)))


@dataclass
class Options:
    kind: Kind
    batch_size: int | None
    shuffle: bool | BlockShuffle
    sampler: Any
    batch_sampler: Any
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], object] | None
    timeout: float
    num_workers: int
    threads_per_worker: int
    prefetch: int | None
    slot_bytes: int | None
    seed: int
    rank: int
    world_size: int
    pad_shards: bool
    on_error: str
    max_restarts: int
    start_method: str | None
    batches_per_epoch: int | None

    def __post_init__(self) -> None:
        """`num_workers`, `seed`, `rank` and `world_size` may still be None here."""
        self._check_values()
        self._check_sharding()
        self._check_pairs()
        self.seed = secrets.randbits(53) if self.seed is None else integer("seed", self.seed, 0)

    @property
    def batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def owns_order(self) -> bool:
        return self.kind != "iterable" and self.any_sampler is None

    @property
    def any_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def settings(self) -> Settings:
        growth: Literal["whole", "split"] | None = None
        parallel = self.num_workers > 1 or (self.num_workers and self.threads_per_worker > 1)
        if self.prefetch is None and self.kind != "iterable" and parallel:
            growth = "split" if self.kind == "fill" else "whole"
        workers = self.num_workers
        if not IS_LINUX and self.kind != "iterable":
            workers = min(workers, 1)  # Only a stream's batches depend on which worker loads them.
        return Settings(
            workers=workers,
            window=self._window(),
            growth=growth,
            threads=self.threads_per_worker,
            timeout=self.timeout,
            max_restarts=self.max_restarts,
            start_method=self.start_method,
            slot_bytes=self.slot_bytes or 0,
        )

    def _window(self) -> int:
        if not self.num_workers or not IS_LINUX:
            return 0
        if self.prefetch is not None:
            return self.prefetch
        rows = self.batch_size if self.batch_sampler is None else None
        return default_prefetch(self.kind, self.num_workers, self.threads_per_worker, rows)

    def _check_values(self) -> None:
        if self.num_workers is None and self.kind == "iterable":
            self.num_workers = 1
        self.num_workers = worker_count(self.num_workers)
        self.threads_per_worker = integer("threads_per_worker", self.threads_per_worker, 1)
        self.max_restarts = integer("max_restarts", self.max_restarts, 0)
        for name in ("batch_size", "prefetch", "slot_bytes", "batches_per_epoch"):
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name), 1))
        choice("pad_shards", self.pad_shards, (True, False))  # None would turn its default off.
        for name in ("shuffle", "drop_last", "pad_shards"):
            if name != "shuffle" or not isinstance(self.shuffle, BlockShuffle):
                choice(name, getattr(self, name), (True, False, None))
                setattr(self, name, bool(getattr(self, name)))
        choice("on_error", self.on_error, ("raise", "skip"))
        choice("start_method", self.start_method, START_METHODS)
        function("collate_fn", self.collate_fn)
        function("worker_init_fn", self.worker_init_fn)
        if self.timeout is None:
            self.timeout = 0
        if not isinstance(self.timeout, numbers.Real) or not self.timeout >= 0:
            raise ValueError(f"timeout must be seconds, or 0 for none, not {self.timeout!r}.")
        for name in ("sampler", "batch_sampler"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, Iterable):
                raise TypeError(f"{name} must be iterable, not {type(value).__name__}.")

    def _check_sharding(self) -> None:
        if self.rank is None and self.world_size is None:
            shuffles = self.shuffle or is_planner(self.batch_sampler)
            if shuffles and (ranks := os.environ.get("WORLD_SIZE", "1")) not in ("", "0", "1"):
                _warn_of_missing_rank(ranks)
            self.rank, self.world_size = 0, 1
            return
        if self.rank is None or self.world_size is None:
            raise ValueError("rank and world_size go together. Pass both.")
        self.world_size = integer("world_size", self.world_size, 1)
        self.rank = integer("rank", self.rank, 0)
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size={self.world_size}, not {self.rank}.")
        if self.seed is None:
            raise ValueError(
                "With rank and world_size, pass the same seed on every rank, so that all "
                "shuffle alike and their shards do not overlap."
            )
        if not self.owns_order and not is_planner(self.batch_sampler):
            raise ValueError(
                "rank and world_size shard the loader's own order. Leave them out, and let the "
                "sampler or the iterable dataset shard itself."
            )

    def _check_pairs(self) -> None:
        sampled = self.any_sampler is not None
        iterable, fill = self.kind == "iterable", self.kind == "fill"
        for wrong, message in (
            (
                self.shuffle and sampled,
                "shuffle cannot go with a sampler. Let the sampler shuffle.",
            ),
            (
                self.batch_sampler is not None
                and (
                    self.batch_size not in (1, None) or self.sampler is not None or self.drop_last
                ),
                "batch_sampler makes the batches. Leave out batch_size, sampler and drop_last.",
            ),
            (
                iterable and (self.shuffle or sampled),
                "An iterable dataset has its own order. Leave out shuffle and the samplers.",
            ),
            (
                iterable and self.threads_per_worker > 1,
                "Threads cannot share an iterator. Leave out threads_per_worker, and shard the "
                "dataset among more workers.",
            ),
            (
                self.batches_per_epoch and not iterable,
                "batches_per_epoch is for iterable datasets. Leave it out: with rank and "
                "world_size, an indexed dataset gives all ranks equally many batches.",
            ),
            (
                self.drop_last and not self.batched,
                "With batch_size=None items are already batches. Leave out drop_last.",
            ),
            (
                fill and not self.batched,
                "A dataset with fill writes one row at a time. Pass a batch_size.",
            ),
            (
                fill and self.collate_fn is not None,
                "A dataset with fill writes the batch itself, so collate_fn would never run. "
                "Use device_transform for work on the whole batch.",
            ),
            (
                self.timeout and not self.num_workers,
                "timeout needs workers to watch. Leave it out, or raise num_workers.",
            ),
        ):
            if wrong:
                raise ValueError(message)
