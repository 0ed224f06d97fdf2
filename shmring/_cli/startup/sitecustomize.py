"""Python imports this as it starts, since `shmring run` has put this folder on PYTHONPATH.

It patches torch only once the program imports that. Until then it imports nothing but the standard
library, so the program can still set the variables that numpy and torch read as they load.
"""

import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _patch_torch() -> None:
    try:
        from shmring.torch import _patch, _verdicts
    except ImportError as error:
        print(f"shmring run: {sys.executable} keeps torch's loaders: {error}.", file=sys.stderr)
    else:
        _patch.patch()
        _verdicts.enable()


def _wait_for_torch() -> None:
    path = os.path.join(_FOLDER, os.pardir, os.pardir, "_engine", "late_import.py")
    spec = importlib.util.spec_from_file_location("_shmring_late_import", path)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(late_import := importlib.util.module_from_spec(spec))
    late_import.AfterImport("torch").set(_patch_torch)


def _import_the_hidden_sitecustomize() -> None:
    """The one that Python would have imported without us."""
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
if sys.version_info >= (3, 15):  # noqa: UP036  (The program may start any Python.)
    _wait_for_torch()
_import_the_hidden_sitecustomize()
