"""Warnings that point at the caller's line."""

import os
import warnings

# The second is the file name of a dataclass's generated `__init__`, less its last character.
_SKIPPED_FILE_PREFIXES = (os.path.dirname(__file__) + os.sep, "<string")


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Attribute the warning to the innermost frame outside shmring."""
    warnings.warn(message, category, skip_file_prefixes=_SKIPPED_FILE_PREFIXES)
