"""A sampler's or a dataset's own state, in a form that comes back from JSON unchanged.

What JSON would lose or refuse becomes `{"$": kind, "value": ...}`. An object of any other kind is
left as it is, never pickled: reading a state must not run code.
"""

import base64
import collections
import copy
import importlib
import math
from typing import Any

import numpy as np

from shmring._batch import tensors
from shmring.errors import StateError

_TAG = "$"
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict}


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if kind is list:
        return [encode(item) for item in value]
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: encode(item) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        return _tagged(kind.__name__, [[encode(k), encode(v)] for k, v in value.items()])
    if kind in _SEQUENCES.values():
        return _tagged(kind.__name__, [encode(item) for item in value])
    if kind is bytes:
        return _tagged("bytes", base64.b64encode(value).decode())
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
        array = np.asarray(value)
        parts = [array.dtype.str, list(array.shape), encode(array.tobytes())]
        return _tagged("array" if kind is np.ndarray else "scalar", parts)
    if tensors.is_tensor(value) and tensors.is_dense(value):
        array, torch_dtype = tensors.to_numpy(value)
        return _tagged("tensor", [encode(array), torch_dtype])
    return copy.deepcopy(value)


def decode(value: Any) -> Any:
    try:
        return _decode(value)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged ({error!r}): {value!r:.200}") from error


def _decode(value: Any) -> Any:
    if type(value) is list:
        return [_decode(item) for item in value]
    if type(value) is not dict:
        return copy.deepcopy(value)
    if _TAG not in value:
        return {key: _decode(item) for key, item in value.items()}
    kind, parts = value[_TAG], _decode(value["value"])
    if kind in ("array", "scalar"):
        array = np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "tensor":
        importlib.import_module("torch")
        return tensors.from_numpy(*parts)
    return {"float": float, "bytes": base64.b64decode, **_SEQUENCES, **_MAPPINGS}[kind](parts)


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value}
