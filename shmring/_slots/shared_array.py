"""A flat array in anonymous shared memory, which workers share under every start method."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from shmring._os import cpython, memory
from shmring._os.descriptors import Descriptor


class SharedArray:
    """`values` holds the bytes of `parts`, end to end. Only one part is in hand at a time."""

    def __init__(
        self, dtype: npt.DTypeLike, parts: Iterable[Any], inherited: Descriptor | None = None
    ) -> None:
        self._file = inherited or memory.anonymous_file()
        with open(self._file.fd, "ab", closefd=False) as stream:
            stream.writelines(parts)
        size = os.fstat(self._file.fd).st_size
        self.values = np.frombuffer(memory.map_shared(self._file.fd, size) if size else b"", dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process being started shares the memory. Any other pickle gets a copy."""
        if cpython.is_starting_a_child():
            return SharedArray, (self.values.dtype, (), self._file)
        return SharedArray, (self.values.dtype, [self.values.tobytes()])
