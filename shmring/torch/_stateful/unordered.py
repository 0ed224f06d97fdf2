"""Which batches of an indexed dataset have been delivered, when they may come in any order."""

from collections.abc import Iterable

from shmring.torch._stateful.samplers import State


class Deliveries:
    """A snapshot must not be past a batch that is still to come, so it lags behind the user.

    The batches that were delivered after it are saved by number, and a resume passes over them.
    """

    def __init__(self, first: int, before_resume: Iterable[int]) -> None:
        self.early: dict[int, State | None] = {}  # By number, with the sampler's state after each.
        self._awaited = first  # The first batch that has not come.
        self._before_resume = set(before_resume)

    def add(self, number: int, sampler_state: State | None) -> State | None:
        """If it was the awaited one, returns the sampler's state before the next awaited one."""
        self.early[number], latest = sampler_state, None
        while self._awaited in self.early:
            latest = self.early.pop(self._awaited)
            self._awaited += 1
        return latest

    def is_repeat(self, number: int) -> bool:
        return number in self._before_resume

    def since(self, first: int) -> list[int]:
        saved = (number for number in self._before_resume if number >= first)
        return sorted({*range(first, self._awaited), *self.early, *saved})
