"""Decides by torch's behaviour, not by its version, which of our replacements for its code may run.

A release whose data loading has a known syntax tree is trusted at once. Any other is compared with
our code in a subprocess, and the result is cached under the hash of that tree.
"""

import ast
import contextlib
import hashlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

from shmring._compat import torch as torch_compat
from shmring._compat.releases import Library
from shmring._os import files
from shmring._os.system import IS_LINUX

# The hash of each release that the test suite has passed on. `hash_torch_source` gives it.
KNOWN_HASHES = frozenset({"9a332bf3ae64e2ff"})  # 2.16.0

_HASHED_MODULES = (
    *("dataloader", "dataset", "sampler", "graph_settings"),
    *("_utils.collate", "_utils.fetch", "_utils.worker"),
)
_SELF_CHECK = Path(__file__).parents[1] / "torch" / "_self_check.py"
_SELF_CHECK_TIMEOUT_SECONDS = 300

# For each capability that differs from torch's, how it differs. None until it is known. A worker
# gets its consumer's, and so runs the check only if the dataset is the first to import torch.
differences: dict[str, str] | None = None


def _create_gate(capability: str, otherwise: str) -> Library:
    def probe() -> None:
        torch_compat.probe(capability)
        if difference := find_differences().get(capability):
            raise RuntimeError(difference)

    return Library("torch", (), otherwise, probe)


_WITHOUT_LOADER = (
    "torch's own loader does the work of shmring.torch.DataLoader, patch() and shmring run, at its "
    "own speed. RingLoader still gives the same batches."
)
# The hooks into torch's DataLoader can be installed. It runs no comparison.
HOOKS = Library("torch", (), _WITHOUT_LOADER, lambda: torch_compat.probe("loader"))
LOADER = _create_gate("loader", _WITHOUT_LOADER)
COLLATION = _create_gate(
    "collation", "torch's own default_collate makes the batches, at the cost of one more copy."
)
SAMPLERS = _create_gate("samplers", "torch's own samplers draw the rows of a table, more slowly.")


def find_obstacle(loader: object, warn: bool = True) -> str | None:
    """Why torch's own iterator must serve `loader`. None if the ring may."""
    if not IS_LINUX:
        return "workers need Linux"
    if not LOADER.is_trusted(warn):
        return f"torch {LOADER.version} is unknown ({LOADER.incompatibility})"
    if name := torch_compat.find_unknown_option(loader):
        return f"it sets {name}, which this release of shmring does not know"
    return None


def find_differences() -> dict[str, str]:
    global differences
    if differences is None:
        source_hash = hash_torch_source()
        differences = {} if source_hash in KNOWN_HASHES else _read_or_run_self_check(source_hash)
    return differences


def hash_torch_source() -> str:
    """It ignores comments and formatting. It is random if the source cannot be read."""
    digest = hashlib.sha256()
    for name in _HASHED_MODULES:
        try:
            source = inspect.getsource(sys.modules[f"torch.utils.data.{name}"])
        except KeyError:  # The module has moved.
            source = ""
        except OSError:
            return os.urandom(8).hex()
        digest.update(ast.dump(ast.parse(source)).encode())
    return digest.hexdigest()[:16]


def _read_or_run_self_check(source_hash: str) -> dict[str, str]:
    # The version covers code that has moved to a module which is not hashed.
    check_hash = hashlib.sha256(_SELF_CHECK.read_bytes() + LOADER.version.encode()).hexdigest()[:16]
    cached = Path(files.get_cache_directory(), f"torch-{source_hash}-{check_hash}.json")
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(cached.read_bytes()))
    try:
        output = subprocess.run(
            [sys.executable, "-m", "shmring.torch._self_check"],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SELF_CHECK_TIMEOUT_SECONDS,
        ).stdout
        result = dict(json.loads(output.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        # The machine may be at fault, so this is not cached.
        failure = f"the comparison with torch ended with {type(error).__name__}"
        return dict.fromkeys(("loader", "collation", "samplers"), failure)
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_text(json.dumps(result))
    return result
