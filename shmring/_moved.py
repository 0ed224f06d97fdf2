"""Lets a pickle from an earlier release find its classes, in modules that have moved since.

A pickle names each class by its module. Importing an old name here gives a module that passes
every look-up on to the new one. Only modules that a user's pickle can name are listed.
"""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each of these was once a module `_NAME` directly under `shmring.vision` or `shmring.data`.
_NAMES_IN_FOLDER = {
    "vision._datasets": "any_source classification coco detection labelled",
    "vision._decode": "cache reader reading",
    "vision._device": "mix_batch normalize",
    "vision._labels": "paths",
    "vision._steps": "chain color foreign geometry letterbox mixing policies step",
    "data._formats": "shards tar tfrecords tokens",
    "data._storage": "errors files index remote",
}
_MOVED_MODULES = {
    "shmring.loader": "shmring._loader.loader",
    "shmring.pipeline": "shmring._pipeline.pipeline",
    "shmring.tuning": "shmring._cli.tuning.tune",
    "shmring._ring": "shmring._slots",
    "shmring._ring.shared_array": "shmring._slots.shared_array",
    "shmring._serving": "shmring._pipeline",
    "shmring._serving.stats": "shmring._pipeline.stats",
    "shmring._stream": "shmring._broadcast",
    "shmring._stream.errors": "shmring._broadcast.errors",
    "shmring._stream.ring": "shmring._broadcast.ring",
    "shmring._tuning": "shmring._cli.tuning",
    "shmring._tuning.result": "shmring._cli.tuning.result",
    "shmring.torch._sessions": "shmring.torch._engines",
    "shmring.vision._images": "shmring.vision._datasets.base",
    "shmring.vision._targets": "shmring.vision._datasets.yolo_targets",
} | {
    f"shmring.{folder.partition('.')[0]}._{name}": f"shmring.{folder}.{name}"
    for folder, names in _NAMES_IN_FOLDER.items()
    for name in names.split()
}
# Classes of those modules that have another name now, or went elsewhere.
_MOVED_CLASSES = {
    "shmring.data._remote:FetchError": "shmring.data._storage.errors:FetchError",
    "shmring.torch._sessions:Sessions": "shmring.torch._engines:Engines",
}


class _MovedModules:
    """Both the finder and the loader of Python's import system."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _MOVED_MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one."""

    def exec_module(self, module: ModuleType) -> None:
        new_module = importlib.import_module(_MOVED_MODULES[module.__name__])

        def look_up(name: str) -> object:
            moved = _MOVED_CLASSES.get(f"{module.__name__}:{name}")
            return pkgutil.resolve_name(moved) if moved else getattr(new_module, name)

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_MovedModules())
