"""What has moved the loader so far: the user's calls, and the last pass that a framework made."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from shmring._loader.state import Position
from shmring._warnings import warn_caller
lazy from shmring._compat.accelerate import AcceleratePass
lazy from shmring._compat.lightning import LightningFit


class Loader(Protocol):
    """What the followers need of the RingLoader, besides its identity."""

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...


class FrameworkPass:
    """The positions after the last few batches that a framework fetched from one iterator."""

    def __init__(
        self, framework: LightningFit | AcceleratePass, start: Position, user_chose_start: bool
    ) -> None:
        self.framework, self.start = framework, start
        self.user_chose_start = user_chose_start  # With `load_state_dict` or `set_epoch`.
        self.end: Position | None = None  # The next epoch's start, once this one has run out.
        # Pairs of a count of fetched batches and the position then, appended in one step because a
        # signal handler may read them.
        self._recent = collections.deque([(0, start)], framework.most_unconsumed + 1)

    @property
    def fetched(self) -> int:
        return self._recent[-1][0]

    def is_uncounted_by(self, accelerate: AcceleratePass) -> bool:
        """Whether accelerate's epoch leaves this pass out.

        It counts neither an empty pass, nor one over the copy that `skip_first_batches` makes.
        """
        earlier = self.framework
        if not isinstance(earlier, type(accelerate)):
            return False
        if earlier.has_same_loader(accelerate):
            return not self.fetched
        return self.user_chose_start or earlier.skipped_batches > 0

    def add(self, position: Position) -> None:
        self._recent.append((self.fetched + 1, position))

    def consumed_position(self, position: Position) -> Position:
        """The loader's `position`, less the batches that the framework has not trained on."""
        if position is not self._recent[-1][1] and position is not self.end:
            return position  # Another epoch has been named or begun.
        count = self.framework.consumed(self.fetched, self.end is not None)
        return position if count is None else dict(self._recent).get(count, position)


@dataclass
class History:
    has_seed: bool  # The user gave one, so a new process draws as the last one did.
    has_begun: bool = False
    accelerate_has_loaded: bool = False  # It loaded a checkpoint, with or without our state.
    last_pass: FrameworkPass | None = None  # None if a plain loop made it.
    # What the user has asked for since an epoch last began:
    loaded: Position | None = None
    named_epoch: int | None = None

    @property
    def user_chose_start(self) -> bool:
        """Whether the user has said where the next epoch starts."""
        return self.loaded is not None or self.named_epoch is not None

    def note_begun(self, new_pass: FrameworkPass | None) -> None:
        self.last_pass, self.has_begun = new_pass, True
        self.loaded = self.named_epoch = None

    def note_loaded(self, position: Position) -> None:
        self.last_pass, self.loaded = None, position


def warn(message: str) -> None:
    warn_caller(message, RuntimeWarning)
