"""Turns among workers, for fronts that pin each batch to one."""

from collections.abc import Callable


class Turns:
    """Goes round the workers in `active`, starting at `first`."""

    def __init__(self, workers: int, first: int = 0) -> None:
        self.active = set(range(workers))
        self._workers, self._turn = workers, first

    def next(self, is_free: Callable[[int], bool] | None = None) -> int | None:
        """None if no worker is active, or none of those `is_free`."""
        for _ in range(self._workers):
            worker, self._turn = self._turn, (self._turn + 1) % self._workers
            if worker in self.active and (is_free is None or is_free(worker)):
                return worker
        return None
