"""RingLoader: batches from a dataset, through the ring, to the host or a GPU."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn

from shmring._arguments import choice, integer
from shmring._batch.spec import layout_of
from shmring._engine.engine import Engine
from shmring._engine.meter import Meter
from shmring._engine.stats import Stats
from shmring._loader import state
from shmring._loader.block_shuffle import BlockShuffle
from shmring._loader.epochs import Epochs
from shmring._loader.frameworks.driver import Driver
from shmring._loader.options import Options, kind_of
from shmring._loader.orders import Order, OwnOrder
from shmring._loader.planned_order import PlannedOrder
from shmring._loader.planner import is_planner
from shmring._loader.producers import FillProducer, IndexedProducer
from shmring._loader.samplers import sampled_order
from shmring._loader.stream_producer import StreamProducer
from shmring._loader.streams import StreamOrder
from shmring._output.choice import OUTPUTS, choose_output
from shmring._output.transform import TransformArgument
from shmring._slots.slots import require_ring

_PRODUCERS = {"fill": FillProducer, "indexed": IndexedProducer, "iterable": StreamProducer}


class RingLoader:
    """Loads batches in worker processes, straight into the slots of a shared-memory ring.

    Each `iter()` starts the next epoch. A batch never changes while any view of it is held.
    Workers start at `with` or at the first `iter()`, and stay until `close()`. The arguments are
    described in docs/reference.md.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool | BlockShuffle = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        timeout: float = 0,
        num_workers: int | None = None,
        threads_per_worker: int = 1,
        prefetch: int | None = None,
        slot_bytes: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        pad_shards: bool = True,
        output: Literal["auto", "numpy", "torch", "cupy", "jax"] = "auto",
        device: Any = None,
        device_transform: TransformArgument = None,
        pinning: Literal["auto", "register", "stage"] = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        max_restarts: int = 3,
        start_method: Literal["fork", "forkserver", "spawn"] | None = None,
        trace: str | os.PathLike[str] | None = None,
        batches_per_epoch: int | None = None,
    ) -> None:
        unset: dict[str, Any] = {
            "num_workers": num_workers,
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
        }
        self._options = options = Options(
            kind=kind_of(dataset),
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            drop_last=drop_last,
            collate_fn=collate_fn,
            worker_init_fn=worker_init_fn,
            timeout=timeout,
            threads_per_worker=threads_per_worker,
            prefetch=prefetch,
            slot_bytes=slot_bytes,
            pad_shards=pad_shards,
            on_error=on_error,
            max_restarts=max_restarts,
            start_method=start_method,
            batches_per_epoch=batches_per_epoch,
            **unset,
        )
        choice("output", output, OUTPUTS)
        last_stage = choose_output(output, device, device_transform, pinning)
        self._dataset, self._order = dataset, _order_for(dataset, options)
        self._require_room()
        self._producer = _PRODUCERS[options.kind](dataset, options, self._order.dataset_epochs)
        self._producer.private_tensors = self._order.shared_state.private_tensors
        settings, meter = options.settings(), Meter(trace)
        if options.kind == "iterable" and not state.has_state(dataset):
            # A new worker could not tell where a dead one stood in the stream.
            settings = dataclasses.replace(settings, max_restarts=0)
        self._engine = Engine(self._producer, settings, last_stage, meter)
        self._epochs = Epochs(self._engine, meter, self._order)
        self._driver = Driver(self._engine, self._epochs, self._order, seed is not None)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return self._options.batch_size if self._options.batch_sampler is None else None

    @property
    def num_workers(self) -> int:
        return self._options.num_workers

    @property
    def seed(self) -> int:
        """With the epoch, it fixes the order and the random draws."""
        return self._options.seed

    def __len__(self) -> int:
        return len(self._order)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._driver.iterator(self)

    def __enter__(self) -> RingLoader:
        try:
            self._engine.run(self._engine.start, afresh=True)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A RingLoader cannot be pickled or copied. Create one in each process that needs it, "
            "and save state_dict() to resume."
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` run epoch `epoch`, and tell the sampler if it has `set_epoch`.

        A position that was just loaded for that same epoch is kept. Dropping one gives a warning.
        """
        epoch = integer("epoch", epoch, 0)
        if self._driver.accepts_epoch(self, epoch):
            self._epochs.set_epoch(epoch)

    def forever(self) -> Iterator[Any]:
        """Batches without end, epoch after epoch."""
        return self._driver.forever(self)

    def restart(self) -> None:
        """End the workers and any epoch under way. New ones see the dataset as it is by then."""
        self._engine.run(self._epochs.drop_prefetched, True, afresh=True)

    def state_dict(self) -> dict[str, Any]:
        """A small record of what has been consumed. It is safe to call from a signal handler."""
        position = self._driver.saved_position()
        order = self._order.save(position)
        first = self._epochs.first_epoch_for(position.epoch)
        saved = state.SavedState(self.seed, position.epoch, position.batches, order, first)
        return state.save(saved, self._order.shape())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on where `state_dict` was saved, with the seed it had."""
        self._engine.require_open()
        saved = state.load(state_dict, self._order.shape())
        self._engine.run(self._resume, self._order.restore(saved), saved, afresh=True)

    def stats(self) -> Stats:
        """Where the time has gone so far. Print it for advice."""
        return self._engine.stats()

    def close(self) -> None:
        """End the workers and free the ring. Batches that are still held stay valid."""
        self._engine.close()

    def _resume(self, position: state.Position, saved: state.SavedState) -> None:
        # Workers have a copy of the seed, and an iterable dataset's position lives in them.
        restart_workers = saved.seed != self.seed or self._options.kind == "iterable"
        self._options.seed = self._producer.seed = saved.seed
        self._epochs.drop_prefetched(restart_workers)
        self._epochs.resume_at(position, saved.first_epoch)
        self._driver.history.note_loaded(position)

    def _require_room(self) -> None:
        options, size = self._options, self._options.slot_bytes or 0
        if options.kind == "fill":
            spec, rows = self._dataset.spec, options.batch_size or 1
            if options.owns_order:
                rows = max(1, min(rows, len(self._dataset)))
            if not callable(spec):
                size = max(size, layout_of(spec, rows).header.nbytes)
        if size:
            require_ring(options.settings().window + 2, size)


def _order_for(dataset: Any, options: Options) -> Order:
    if options.kind == "iterable":
        return StreamOrder(dataset, options)
    if is_planner(options.batch_sampler):
        return PlannedOrder(dataset, options)
    return OwnOrder(dataset, options) if options.owns_order else sampled_order(dataset, options)
