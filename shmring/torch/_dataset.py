"""A RingLoader in the form of a torch dataset."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data

from shmring._compat import accelerate
from shmring._engine.info import get_worker_info
from shmring._engine.stats import Stats
from shmring._loader.loader import RingLoader
from shmring.errors import ShmringError


class RingIterableDataset(torch.utils.data.IterableDataset[Any]):
    """Yields a RingLoader's batches as tensors, bare or in `DataLoader(ds, batch_size=None)`.

    It takes RingLoader's options. A copy, pickled or forked, has a ring of its own and goes on
    from the same `state_dict()`.
    """

    def __init__(self, dataset: Any, batch_size: int | None = 1, **options: Any) -> None:
        if options.get("output", "torch") not in ("auto", "torch"):
            raise ValueError(
                f"RingIterableDataset yields tensors. For output={options['output']!r}, "
                "use shmring.RingLoader."
            )
        self._arguments = dataset, batch_size, {**options, "output": "torch"}
        self._build(None)

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    @property
    def seed(self) -> int:
        return self._loader.seed

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None or get_worker_info() is not None:
            raise ShmringError(
                "A RingIterableDataset has workers of its own, and inside another loader's "
                "workers each would repeat all the data. Use DataLoader(ds, batch_size=None, "
                "num_workers=0), and pass num_workers to RingIterableDataset."
            )
        return iter(self._here())

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> RingIterableDataset:
        self._here().__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattribute__(self, name: str) -> Any:
        # `Accelerator.load_state` calls nothing of a dataset that was not registered with it. Its
        # `isinstance` check of each prepared dataset is the only sign that the run is resuming.
        if name == "__class__" and accelerate.is_loading():
            self._here()._driver.history.accelerate_has_loaded = True
        return super().__getattribute__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loader": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build(state["_loader"])

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` run epoch `epoch`."""
        self._here().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A small record of what has been consumed."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on where `state_dict` was saved."""
        self._here().load_state_dict(state_dict)

    def stats(self) -> Stats:
        """Where the time has gone so far. Print it for advice."""
        return self._here().stats()

    def close(self) -> None:
        """End the workers and free the ring. Batches that are still held stay valid."""
        self._loader.close()

    def _build(self, state: Mapping[str, Any] | None) -> None:
        dataset, batch_size, options = self._arguments
        loader = RingLoader(dataset, batch_size, **options)
        if state is not None:
            loader.load_state_dict(state)
            if not state["epoch"] and not state["batches"]:
                loader._driver.history.loaded = None  # A copy of an unused loader is no resume.
        self._loader, self._pid = loader, os.getpid()

    def _here(self) -> RingLoader:
        if self._pid != os.getpid():
            self._build(self.state_dict())
        return self._loader
