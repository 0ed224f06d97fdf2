"""JAX's one private name. If it is gone, we assume threads."""

import sys


def has_threads() -> bool:
    """Whether JAX has started its threads, as its first array does. Nothing public says so."""
    if not sys.modules.get("jax"):
        return False
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", True))
