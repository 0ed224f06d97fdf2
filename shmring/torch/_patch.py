"""Puts the ring under every torch DataLoader of this process, whoever builds it and whenever."""

from multiprocessing import context
from typing import Any

from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate
from shmring._os.system import IS_LINUX
from shmring._warnings import warn_caller
from shmring.torch import _verdicts
from shmring.torch._engines import Engines
from shmring.torch._iterator import LoaderIterator


class Patch:
    """What `patch()` returns. torch's loaders are its own again once every patch is undone."""

    def undo(self) -> None:
        """Iterators that have begun, and persistent workers, stay as they are."""
        _active.discard(self)
        if not _active:
            torch_compat.watch_loaders(None)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


_active: set[Patch] = set()


def patch() -> Patch:
    """Make every `torch.utils.data.DataLoader` with workers use the ring, from now on."""
    _active.add(handle := Patch())
    if IS_LINUX and torch_gate.HOOKS.is_trusted():
        torch_compat.watch_loaders(torch_compat.LoaderWatcher(_iterator_for, _stays_with_torch))
    return handle


def _iterator_for(loader: Any) -> LoaderIterator | None:
    if not loader.num_workers or _obstacle(loader):
        return None
    loader.check_worker_number_rationality()
    return LoaderIterator(loader, Engines.of(loader))


def _obstacle(loader: Any) -> str | None:
    """Why the ring's workers might not give the batches that torch's would."""
    given = loader.multiprocessing_context
    if given is not None and given.Process.__module__ != context.__name__:
        return "its multiprocessing_context has a Process class of its own"
    if (name := torch_compat.replaced_worker_code()) is not None:
        return f"something has replaced torch's {name}"
    return torch_gate.find_obstacle(loader, warn=False)


def _stays_with_torch(loader: Any, is_new: bool) -> None:
    """One of torch's iterators, with workers, is beginning an epoch."""
    if vars(loader).get("_ring_has_declined"):
        return
    vars(loader)["_ring_has_declined"] = True
    if not is_new:
        reason = "its persistent workers were started before the patch"
    elif type(loader).__module__.startswith("torchdata."):
        reason = "it makes its own iterator. shmring.torch.StatefulDataLoader can take its place"
    else:
        reason = _obstacle(loader) or "it makes its own iterator"
    warn_caller(
        f"shmring does not carry the {_verdicts.describe(loader)}, since {reason}.", RuntimeWarning
    )
