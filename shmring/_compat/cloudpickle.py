"""cloudpickle with support for lazy imports and tracebacks, and its one undocumented name."""

import collections
import io
import sys
import types
from typing import Any, ClassVar

import cloudpickle


def _reduce_lazy_import(lazy_import: Any) -> tuple[Any, ...]:
    try:
        value = lazy_import.resolve()
    except ModuleNotFoundError as error:  # It must fail only if the worker uses it.
        return _create_lazy_import, (error.name,)
    # `lazy import a.b` resolves to `a`, which imports `b` on first access.
    prefix = f"{value.__name__}." if isinstance(value, types.ModuleType) else "."
    pending: set[str] = vars(sys)["lazy_modules"]
    return _declare_submodules, (value, sorted(name for name in pending if name.startswith(prefix)))


def _create_lazy_import(module_name: str) -> object:
    namespace: dict[str, object] = {}
    exec(f"lazy import {module_name} as module", namespace)
    return namespace["module"]


def _declare_submodules(value: object, submodule_names: list[str]) -> object:
    for name in submodule_names:
        _create_lazy_import(name)
    return value


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the file name, so a worker's traceback would show no file and no line."""
    return _create_code, (*cloudpickle.Pickler.dispatch_table[type(code)](code), code.co_filename)


def _create_code(create: Any, arguments: tuple[Any, ...], filename: str) -> object:
    return create(*arguments).replace(co_filename=filename)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A function's globals may hold a `lazy import` that has not been used yet."""

    dispatch_table: ClassVar[Any] = collections.ChainMap(
        {types.LazyImportType: _reduce_lazy_import, types.CodeType: _reduce_code},
        cloudpickle.Pickler.dispatch_table,
    )

    def replace_globals(self, namespace: dict[str, Any], replacement: object) -> None:
        """For functions whose globals are `namespace`, pickle `replacement` instead of a copy."""
        getattr(self, "globals_ref", {})[id(namespace)] = replacement


def dumps(value: object) -> bytes:
    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
