"""The kinds of `RingError` that are also one of Python's own errors, which is how to catch them."""

from shmring.errors import RingError


class RingExistsError(RingError, FileExistsError):
    pass


class RingNotFoundError(RingError, FileNotFoundError, TimeoutError):
    """It is also a TimeoutError, since attaching may wait for the ring to appear."""


class RingPermissionError(RingError, PermissionError):
    pass


class RingTimeoutError(RingError, TimeoutError):
    pass


class RingFinishedError(RingError, EOFError):
    pass
