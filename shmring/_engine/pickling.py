"""Pickles a producer for workers that are not forked from the consumer.

Two pickles have the same `digest` only if they unpickle to equal objects on the same shared files.
"""

import copy
import functools
import hashlib
import inspect
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from shmring._batch import pickling
from shmring._compat import cloudpickle
from shmring._engine.array_pickling import ArrayReducers
from shmring._engine.producer import Producer
from shmring._os import cpython, descriptors, memory
from shmring._os.descriptors import Descriptor
from shmring._os.limits import require_bytes

_CACHED_FUNCTION: Any = type(functools.cache(len))
# Larger arrays stay outside the pickle, and the workers map them instead of copying them.
_MAX_IN_BAND_BYTES = 1 << 16
_BUFFER_ALIGNMENT = 64


class UnsendableError(TypeError):
    """The producer cannot be pickled."""


class PickleFile(NamedTuple):
    """A file in memory that holds the out-of-band buffers, and then the pickle."""

    file: Descriptor
    buffer_slices: list[slice]
    pickle_offset: int

    def load_producer(self) -> Producer:
        view = memory.map_private(self.file.fd, os.fstat(self.file.fd).st_size, 0)
        buffers = (view[bounds] for bounds in self.buffer_slices)
        producer, tokens = pickle.loads(view[self.pickle_offset :], buffers=buffers)
        pickling.register_classes(dict(tokens))
        assert isinstance(producer, Producer)
        return producer

    def free_pickle(self) -> None:
        """Keep only the buffers, once no process will load the producer again."""
        os.ftruncate(self.file.fd, self.pickle_offset)


class PickledProducer:
    """A producer without its `seeds`. `descriptors` must reach the process that unpickles it."""

    def __init__(self, producer: Producer, imports_script: bool) -> None:
        producer = copy.copy(producer)
        producer.seeds = None
        by_name = _is_defined_at_top_level if producer.pickles_like_torch else None
        try:
            self._dump(producer, imports_script, by_name if imports_script else None)
        except Exception as error:
            # A script's class may use a global that cannot be pickled, yet be importable by name.
            try:
                if not imports_script:
                    raise
                self._dump(producer, imports_script, _has_importable_name)
            except Exception:
                raise UnsendableError(
                    f"The dataset and its functions cannot be sent to a worker: {error}. Open "
                    'files and connections on first use in the worker, or pass start_method="fork".'
                ) from error
        digest = hashlib.sha256(repr([file.identity for file in self.descriptors]).encode())
        chunks: list[bytes | memoryview] = [*self._chunks, *self._buffers]
        for chunk in chunks:
            digest.update(chunk)
        self.digest = digest.digest()
        self._file: PickleFile | None = None

    def get_file(self) -> PickleFile:
        """The same file for each template if possible, since the arrays may change meanwhile."""
        if self._file is None or os.fstat(self._file.file.fd).st_size == self._file.pickle_offset:
            self._file = self._write_file()
        return self._file

    def _write_file(self) -> PickleFile:
        require_bytes(sum(map(len, self._buffers)), "The workers' copy of the dataset")
        file, slices = memory.anonymous_file(), []
        with open(file.fd, "wb", closefd=False) as stream:
            for buffer in self._buffers:
                start = stream.seek(memory.round_up(stream.tell(), _BUFFER_ALIGNMENT))
                slices.append(slice(start, start + stream.write(buffer)))
            pickle_offset = stream.tell()
            stream.writelines(self._chunks)
        return PickleFile(file, slices, pickle_offset)

    def _dump(
        self, producer: Producer, imports_script: bool, by_name: Callable[[Any], bool] | None
    ) -> None:
        pickler = _ProducerPickler(producer.pickles_like_torch, imports_script, by_name)
        with descriptors.collect_pickled_descriptors() as self.descriptors:
            # The list fills while the producer is pickled, and is pickled after it.
            pickler.dump((producer, pickler.tokens))
        self._chunks, self._buffers = pickler.chunks, pickler.buffers


class _ProducerPickler(cloudpickle.Pickler):
    """Copies the script's classes and functions, except those for which `by_name` is true.

    `tokens` records each class that it copies, with the class's `id` here.
    """

    def __init__(
        self, like_torch: bool, imports_script: bool, by_name: Callable[[Any], bool] | None
    ) -> None:
        self.tokens: list[tuple[type, int]] = []
        self.chunks: list[bytes] = []
        self.buffers: list[memoryview] = []
        self._imports_script, self._by_name = imports_script, by_name
        self.dispatch_table = {  # type: ignore[misc]
            **cloudpickle.Pickler.dispatch_table,
            **cpython.multiprocessing_reducers(),
            **ArrayReducers(like_torch).table,
        }
        stream = types.SimpleNamespace(write=self.chunks.append)
        super().__init__(stream, 5, functools.partial(_collect_if_large, self.buffers))
        # The script's functions would get a copy of its globals, apart from those that it imports.
        self.replace_globals(vars(sys.modules["__main__"]), _ScriptGlobals())

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), (type, types.FunctionType, _CACHED_FUNCTION)):
            return NotImplemented
        if getattr(obj, "__module__", None) == "__main__":
            if self._by_name is not None and self._by_name(obj):
                return NotImplemented
            # It is pickled by name, which fails only later, in a worker that lacks the script.
            if isinstance(obj, _CACHED_FUNCTION) and not self._imports_script:
                raise pickle.PicklingError(f"the script's {obj.__qualname__} has an lru_cache")
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and obj.__module__ != "builtins":
            self.tokens.append((obj, id(obj)))
        return reduced


def _collect_if_large(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Returns whether `buffer` stays in the pickle."""
    if len(view := buffer.raw()) <= _MAX_IN_BAND_BYTES:
        return True
    buffers.append(view)
    return False


def _has_importable_name(definition: Any) -> bool:
    return pickling.find_by_name("__main__", definition.__qualname__) is definition


def _is_defined_at_top_level(definition: Any) -> bool:
    """Whether importing the script defines it, unlike a definition under the `__main__` guard."""
    script = sys.modules["__main__"]
    outermost = inspect.unwrap(getattr(script, definition.__qualname__.partition(".")[0], len))
    code = getattr(outermost, "__code__", None)
    line_number = code.co_firstlineno if code else getattr(outermost, "__firstlineno__", 0)
    line = linecache.getline(str(script.__file__), line_number)
    return line.startswith(("class ", "def ", "@")) and _has_importable_name(definition)


class _ScriptGlobals:
    """Unpickles as the globals of the script that the worker has imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _script_globals, ()


def _script_globals() -> dict[str, Any]:
    # multiprocessing runs the script in one dict, and makes the module from a copy of that.
    module = vars(sys.modules["__main__"])
    members = [m for cls in module.values() if isinstance(cls, type) for m in vars(cls).values()]
    for value in [*module.values(), *members]:
        function = inspect.getattr_static(value, "__wrapped__", value)
        if inspect.isfunction(function) and function.__globals__.get("__name__") == "__mp_main__":
            return function.__globals__
    return module
