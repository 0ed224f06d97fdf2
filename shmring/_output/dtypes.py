"""Which of a batch's arrays each library can hold, with the dtypes of ml_dtypes among them."""

import functools
import importlib
import warnings
from typing import Any

import numpy as np

from shmring._batch.header import ArraySpec, is_ml_dtype


def converts_to(library: str, spec: ArraySpec) -> bool:
    """Whether a field becomes an array of "torch", "cupy" or "jax". Warns if numbers do not."""
    if spec.tensor or spec.numeric():
        return True
    if not is_ml_dtype(spec.dtype):
        return False
    if _has_dtype(library, spec.dtype):
        return True
    warnings.warn(
        f"A {spec.dtype.name} field stays a numpy array on the host, because {library} cannot "
        "compute with that dtype. Convert it in the dataset, with astype.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


@functools.cache
def _has_dtype(library: str, dtype: np.dtype[Any]) -> bool:
    module = importlib.import_module(library)
    if library == "torch":
        # torch has names for integers of under a byte too, but can neither read nor convert them.
        return hasattr(module, dtype.name) and "int" not in dtype.name
    if library == "cupy":
        # Trying it would mislead: CuPy identifies dtypes by a letter, and confuses some of these.
        return dtype.name == "bfloat16"
    try:
        module.device_put(np.zeros(1, dtype.type))
    except TypeError, RuntimeError:
        return False
    return True
