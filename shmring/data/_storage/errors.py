"""What is wrong with a user's file."""

import shlex

from shmring.data._storage import urls
from shmring.errors import ShmringError

# The longest sample, which is read in one piece.
MOST_BYTES = 1 << 30


class RecordError(ShmringError, ValueError):
    """A file is damaged, has changed, or is not of its kind. The message names it."""


class FetchError(ShmringError, OSError):
    """A URL could not be read."""


class RefusedError(FetchError, PermissionError):
    """A server turned a request down, and would do so again."""


def damaged(name: str, offset: int, problem: str) -> RecordError:
    return RecordError(f"{name}, offset {offset}: {problem} Fetch or write the file again.")


def changed(name: str, offset: int) -> RecordError:
    cure = f"run `shmring index {shlex.quote(name)}`"
    if urls.is_url(name):
        cure = "delete the hidden index beside it on the server"
    return RecordError(
        f"{name}, offset {offset}: the file has changed since it was indexed, or is damaged there. "
        f"Open the dataset anew. If that does not help, {cure}."
    )


def too_long(name: str, offset: int, size: int, limit: int = MOST_BYTES) -> RecordError:
    return RecordError(
        f"{name}, offset {offset}: a length of {size:,} bytes is past the limit of {limit:,}. "
        "The file is damaged, or its samples must be split."
    )
