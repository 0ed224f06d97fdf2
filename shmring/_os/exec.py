"""Replaces this process with a program, which inherits nothing that Python's start has changed."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from shmring._os.system import IS_LINUX, IS_WINDOWS

# Python sets the first in the C locale, and importing threadpoolctl sets the second.
_SET_AT_START = ("LC_CTYPE", "KMP_DUPLICATE_LIB_OK")


def replace_process(path: str, arguments: list[str], variables: Mapping[str, str]) -> NoReturn:
    """`variables` are added to the environment."""
    environment = {**_environment(), **variables}
    if IS_WINDOWS:  # It cannot replace a process. Ctrl-C reaches both, and is the program's.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call([path, *arguments[1:]], env=environment))
    # Python ignores these, and forgets what they were. Nearly always that is the default.
    ignored = (signal.SIGPIPE, signal.SIGXFSZ)
    before = {number: signal.signal(number, signal.SIG_DFL) for number in ignored}
    try:
        os.execve(path, arguments, environment)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _environment() -> dict[str, str]:
    if not IS_LINUX:
        return dict(os.environ)
    environment = {name: text for name, text in os.environ.items() if name not in _SET_AT_START}
    for entry in os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0"):
        name, _, text = entry.partition("=")
        if name in _SET_AT_START:
            environment[name] = text
    return environment
