"""Acts on a library as soon as it has been imported, which a dataset may do within a sample.

It imports only the standard library, since `shmring run` loads it before anything else.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """While it is in `sys.meta_path`, importing `name` ends with a call of `action`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._action: Callable[[], object] | None = None

    def set(self, action: Callable[[], object] | None) -> None:
        self._action = action
        if action is not None and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif action is None and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in later_finders)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def import_and_act(module: ModuleType) -> None:
            loader.exec_module = execute
            execute(module)
            if self._action is not None:
                self._action()

        loader.exec_module = import_and_act
        return spec
