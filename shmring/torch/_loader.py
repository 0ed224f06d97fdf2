"""torch's DataLoader with the ring in place of its queues."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch.utils.data

from shmring._compat import accelerate, torch_gate
from shmring._compat import torch as torch_compat
from shmring._engine.stats import Stats
from shmring._os.system import IS_LINUX
from shmring._output.transform import TransformArgument
from shmring._warnings import warn_caller
from shmring.torch._engines import Engines, OutputOptions
from shmring.torch._hand_over import DeliveringIterator
from shmring.torch._iterator import LoaderIterator

Pinning = Literal["auto", "register", "stage"]


class DataLoader[T](torch_compat.LoaderHooks, torch.utils.data.DataLoader[T]):
    """Yields what `torch.utils.data.DataLoader` yields for the same arguments and seeds.

    With `device`, batches arrive there, after `device_transform`. docs/torch.md lists every
    difference from torch's.
    """

    # Lightning rebuilds a loader from this signature and the attributes of the same names.
    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
        device_transform: TransformArgument = None,
        pinning: Pinning = "auto",
        **newer_options: Any,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
            **newer_options,
        )
        self._equip(device, device_transform, pinning)

    def __iter__(self) -> Any:
        batches = super().__iter__()
        if isinstance(batches, LoaderIterator) or not self._has_delivery_options():
            return batches
        return DeliveringIterator(self, batches)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_ring_sessions" in state:  # Its name in the first release.
            self._ring_engines: Engines = vars(self).pop("_ring_sessions")

    @property
    def collate_fn(self) -> Any:
        # accelerate calls nothing of a loader that it replaces. It only reads each argument once.
        if self._has_delivery_options() and accelerate.is_rebuilding():
            warn_caller(
                "accelerate builds torch's own loader in place of this one, without its device and "
                "device_transform. Prepare or skip first, and adopt afterwards: "
                "adopt(accelerator.prepare(loader), device=..., device_transform=...).",
                RuntimeWarning,
            )
        return vars(self)["collate_fn"]

    @collate_fn.setter
    def collate_fn(self, function: Any) -> None:
        vars(self)["collate_fn"] = function  # Lightning looks for the arguments there.

    def stats(self) -> Stats:
        """Where the time has gone so far, over all epochs. Print it for advice."""
        return self._ring_engines.stats(self.num_workers)

    def close(self) -> None:
        """End the workers and free the ring now. Held batches stay valid; `iter()` starts anew."""
        self._ring_engines.close()
        if not isinstance(torch_compat.kept_iterator(self), LoaderIterator):
            torch_compat.keep_iterator(self, None)  # torch's persistent workers end with it.

    def _has_delivery_options(self) -> bool:
        return any(vars(self).get(name) is not None for name in ("device", "device_transform"))

    def _equip(self, device: Any, transform: TransformArgument, pinning: str) -> None:
        OutputOptions(device, transform, pinning).output()  # It checks them, and starts nothing.
        self.device, self.device_transform, self.pinning = device, transform, pinning
        self._ring_engines = Engines()

    def _begin(self) -> LoaderIterator | None:
        if obstacle := torch_gate.find_obstacle(self):
            if IS_LINUX and torch_gate.LOADER.is_trusted():
                warn_caller(f"torch's own loader does the work, since {obstacle}.", RuntimeWarning)
            return None
        self.check_worker_number_rationality()
        return LoaderIterator(self, self._ring_engines)
