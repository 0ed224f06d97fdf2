"""An exception on its way from a worker, with its type, its text and its traceback."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shmring._batch import pickling
from shmring.errors import ShmringError


class WorkerTraceback(Exception):
    """The cause of an exception from a worker. Its text is the traceback there."""


@dataclass(frozen=True)
class Failure:
    summary: str
    where: str
    traceback: str
    pickled: bytes | None

    def exception(self) -> Exception:
        error: Any = None
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled or b"")
        # The user's loop would take a StopIteration for the end of the epoch.
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            error = ShmringError(self.summary)
        note = f"Raised {self.where}."
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
        cause = WorkerTraceback(f"{note}\n{self.traceback.rstrip()}")
        BaseException.__setattr__(error, "__cause__", cause)
        result: Exception = error
        return result


def capture(error: BaseException, where: str) -> Failure:
    """`where` completes "Raised ...", as in "by sample 7 in worker 0"."""
    text = _text(error)
    cls, state = type(error), vars(error)
    forms: list[Callable[[], object]] = [
        lambda: error,
        # An __init__ whose arguments differ from `args` breaks the usual way.
        lambda: _WithoutInit(cls, error.args, state),
        lambda: _WithoutInit(cls, (text,), {k: v for k, v in state.items() if _pickles(v)}),
    ]
    pickled = None
    for form in forms:
        with contextlib.suppress(Exception):
            data = pickling.dumps(form())
            copy = pickle.loads(data)
            if type(copy) is cls and (str(copy) == text or form is forms[-1]):
                pickled = data
                break
    trace = "".join(traceback.format_exception(error))
    return Failure(f"{cls.__name__}: {text}", where, trace, pickled)


class _WithoutInit:
    """Unpickles as an exception whose `__init__` never ran."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _build, self._parts


def _build(cls: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = cls.__new__(cls)
    BaseException.__setattr__(error, "args", args)
    vars(error).update(state)
    return error


def _pickles(value: object) -> bool:
    try:
        pickle.loads(pickling.dumps(value))
    except Exception:
        return False
    return True


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be printed)"
