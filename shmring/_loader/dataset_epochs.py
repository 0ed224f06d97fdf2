"""Calls the dataset's `set_epoch`, so that every copy of the dataset is the same at each epoch.

A dataset may reshuffle itself there, so what it holds depends on all the calls so far. Every copy
therefore gets one seeded call for each epoch of the run, from its first, whether its worker was
idle, is a replacement, or has just been resumed.
"""

import operator
import weakref
from typing import Any

from shmring._engine import seeding
from shmring._warnings import warn_caller

# By the dataset's id. Loaders without workers that share a dataset all set the one copy's epoch.
_last_callers: weakref.WeakValueDictionary[int, DatasetEpochs] = weakref.WeakValueDictionary()


class DatasetEpochs:
    """One process's record of its own copy. `latest` is the last epoch that copy was told."""

    def __init__(self, dataset: Any) -> None:
        self.applies = hasattr(dataset, "set_epoch")
        self.latest: int | None = None
        self._dataset = dataset
        self._seen = _epoch_attributes(dataset) if self.applies else {}
        # A call before the loader was made counts too.
        self._seen |= {name: 0 for name in ("epoch", "_epoch") if self._seen.get(name, 0) > 0}

    def advance(self, seed: int, first: int, epoch: int, again: bool = False) -> None:
        """Call `set_epoch` up to `epoch`, seeding the global generators before each call.

        With `again`, `epoch` is set even if it is the latest.
        """
        if not self.applies:
            return
        other = _last_callers.get(id(self._dataset), self)
        if epoch == self.latest == other.latest and not again:
            return
        for number in self.missed(first, epoch) or [epoch]:
            seeding.seed_globals("epoch", seed, number)
            self._dataset.set_epoch(number)
            self.latest = number
        _last_callers[id(self._dataset)] = self
        self._seen = _epoch_attributes(self._dataset)

    def missed(self, first: int, epoch: int) -> range:
        """The calls that bring this copy to `epoch`, in a run that began at `first`."""
        if epoch == self.latest:
            return range(0)
        start = first if self.latest is None or self.latest < first else self.latest + 1
        return range(min(start, epoch), epoch + 1)

    def warn_if_user_set_another(self, epoch: int) -> None:
        """In the consumer, as `epoch` begins. The user's own call shows in an attribute."""
        if not self.applies:
            return
        before, self._seen = self._seen, _epoch_attributes(self._dataset)
        for name, value in self._seen.items():
            # The attribute may lie in shared memory, where workers have set the epoch before.
            if value != before.get(name) and value not in (epoch, epoch - 1):
                warn_caller(
                    f"The dataset's {name} was set to {value}, but the loader is starting epoch "
                    f"{epoch} and calls dataset.set_epoch({epoch}) over that. Call "
                    f"loader.set_epoch({value}) instead, which passes it on.",
                    RuntimeWarning,
                )


def _epoch_attributes(dataset: Any) -> dict[str, int]:
    """Its integer attributes that have "epoch" in their name, or the only one `set_epoch` uses."""
    attributes = getattr(dataset, "__dict__", {})
    code = getattr(dataset.set_epoch, "__code__", None)
    mentioned = [name for name in getattr(code, "co_names", ()) if name in attributes]
    found = {}
    for name, value in attributes.items():
        if ("epoch" in name.lower() or mentioned == [name]) and hasattr(value, "__index__"):
            try:
                found[name] = operator.index(value)
            except TypeError:  # An array of several values.
                continue
    return found
