"""What is wrong with a user's files. Each message names the file."""

from shmring.errors import ShmringError


class ImageError(ShmringError, ValueError):
    """A file is not a whole image in a known format, or is past the pixel limit."""


class LabelError(ShmringError, ValueError):
    """A list, a label file or a dataset's folder is wrong or ambiguous."""


class UnreadableError(ValueError):
    """A decoder's reason for refusing a file. It becomes an `ImageError` that names the file."""
