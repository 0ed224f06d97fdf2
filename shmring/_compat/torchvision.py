"""The insides of torchvision's transforms: how they draw, and which of them take arrays."""

import sys
from typing import Any

import numpy as np

from shmring._compat import draws
from shmring._compat.releases import Library

TRANSFORMS = "torchvision.transforms"
LIBRARY = Library(
    "torchvision",
    private_names=(f"{TRANSFORMS}.v2:Transform._transformed_types",),
    otherwise="None of its v2 transforms may be given an array.",
)


def redirect_draws() -> None:
    if sys.modules.get(TRANSFORMS):
        draws.redirect(TRANSFORMS, numpy=False)


def lacks_code_for_arrays(transform: Any) -> bool:
    """v1's modules fail on an array. v2's hand it back untouched, unless they list its type."""
    forward = getattr(type(transform), "forward", None)
    if not (getattr(forward, "__module__", None) or "").startswith(TRANSFORMS):
        return False
    if type(transform).__name__ in ("Lambda", "ToImage", "ToPILImage", "ToTensor"):
        return False
    listed = getattr(transform, "_transformed_types", ()) if LIBRARY.is_trusted() else ()
    return np.ndarray not in listed and object not in listed
