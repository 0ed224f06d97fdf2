"""`shmring run`: becomes the program, with the patch waiting in each Python that it starts.

The program replaces this process, so its arguments, signals and exit code are its own.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from shmring._cli.common import UsageError
from shmring._os.exec import replace_process

SUMMARY = "run an unchanged script with its DataLoaders on the ring"
DESCRIPTION = """Run a script, a module or a launcher. In it, and in every Python that it
starts, each of torch's DataLoaders with workers uses the ring.

At exit each process prints, on standard error, how long it waited for
each loader and what would help. The exit code is the program's own."""
EXAMPLES = """  shmring run train.py --epochs 90
  shmring run -m torch.distributed.run --nproc-per-node=8 train.py
  shmring run accelerate launch train.py"""

_STARTUP = Path(__file__).with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "shmring run (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"


def become(words: list[str]) -> NoReturn:
    program, arguments = _command(words[1:] if words[:1] == ["--"] else words)
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    if sys.stdout is not None:
        sys.stdout.flush()
    try:
        replace_process(program, arguments, {"PYTHONPATH": os.pathsep.join(paths)})
    except OSError as error:
        raise UsageError(f"{program} cannot be started: {error.strerror}.") from error


def _command(words: list[str]) -> tuple[str, list[str]]:
    """The program's file, and its arguments from its own name on."""
    if not words or words == ["-m"]:
        raise UsageError("Name a script, or -m and a module. For example: shmring run train.py")
    first = words[0]
    if first.startswith("-") and not first.startswith("-m"):
        raise UsageError(
            f"{first} is not an option of shmring run. For Python's own, name Python: "
            f"shmring run python {first} train.py"
        )
    # A launcher beside this Python comes first, as if its environment were active.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    is_local = os.sep not in first and os.path.isfile(first)
    if not first.endswith(".py") and not is_local and (program := shutil.which(first, path=path)):
        # It keeps the name that was typed, unless a search for that would lead it to another file.
        return program, words if shutil.which(first) == program else [program, *words[1:]]
    if not first.startswith("-m") and not os.path.exists(first):
        raise UsageError(f"{first} is neither a file nor a command.")
    return sys.executable, [sys.executable, *words]
