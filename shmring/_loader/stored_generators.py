"""Notices a random generator that a dataset keeps, and of which every worker has an equal copy.

Each worker reports the states in which its second task left such generators. If two workers report
the same one, they have made the same draws.
"""

import pickle
import random
import sys
import zlib
from typing import Any

import numpy as np

from shmring._engine.records import PendingBatch
from shmring._loader.contents import instances_in
from shmring._warnings import warn_caller


def generators_in(dataset: Any) -> list[Any]:
    kinds: list[type] = [random.Random, np.random.Generator, np.random.RandomState]
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
    found = instances_in(dataset, tuple(kinds))
    return list(filter(_has_readable_state, found))


def state_checksums(generators: list[Any]) -> frozenset[int]:
    return frozenset(zlib.crc32(pickle.dumps(_state(generator))) for generator in generators)


def _has_readable_state(generator: Any) -> bool:
    """SystemRandom has none, and a subclass need not."""
    try:
        pickle.dumps(_state(generator))
    except Exception:
        return False
    return True


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


class DrawWatcher:
    """The consumer's side. It looks at the first batches only, while `batches_left` is not 0."""

    def __init__(self, workers: int) -> None:
        self.batches_left = 4 * workers if workers > 1 else 0
        self._workers: dict[int, int] = {}  # By a state's checksum.

    def note(self, batch: PendingBatch) -> None:
        self.batches_left -= 1
        for _, result in batch.answers:
            for checksum in result.generator_states or ():
                if self._workers.setdefault(checksum, result.worker) != result.worker:
                    self.batches_left = 0
                    warn_caller(
                        "The dataset draws from a random generator that it keeps, as the "
                        "transforms of Albumentations and MONAI do. Each worker has a copy, so all "
                        "make the same draws. Seed it for each sample from numpy.random, or draw "
                        "from that.",
                        RuntimeWarning,
                    )
                    return
