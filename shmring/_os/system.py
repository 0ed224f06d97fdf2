"""Which system this is. Only Linux has workers and `Ring`, but every module imports anywhere."""

import ctypes
import os
import sys
from typing import Any

from shmring.errors import ShmringError

IS_LINUX = sys.platform == "linux"
IS_WINDOWS = os.name == "nt"
NAME = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)


def require_linux(what: str, otherwise: str, kind: type[ShmringError] = ShmringError) -> None:
    """`otherwise` is a sentence that says what to do."""
    if not IS_LINUX:
        raise kind(f"{what} needs Linux, and this is {NAME}. {otherwise}")


def linux_libc(kind: type[ctypes.CDLL] = ctypes.CDLL, use_errno: bool = False) -> Any:
    """The C library, or None on another system."""
    return kind(None, use_errno=use_errno) if IS_LINUX else None
