"""A piece of anonymous shared memory that can grow.

It has no name, so the kernel frees it when its last descriptor and mapping are gone. Every
mapped page has been reserved, so touching one is never a SIGBUS. Growing leaves older mappings
valid.
"""

import os
from typing import Any

from shmring._os import memory
from shmring._os.descriptors import Descriptor
from shmring._os.limits import available_bytes, require_bytes
from shmring.errors import RingMemoryError

# Other processes allocate at the same time, so free memory is checked anew at each step.
_STEP_BYTES = 32 << 20
_UNCHECKED_BYTES = 256 << 10


class Segment:
    """One process's handle on the memory. `view` is what that process has mapped so far."""

    start = 0  # Where it begins in the file.

    def __init__(self, file: Descriptor | None = None) -> None:
        self.file = file or memory.anonymous_file()
        self.view = memoryview(b"")

    def __reduce__(self) -> tuple[Any, ...]:
        return Segment, (self.file,)

    def reserved(self) -> int:
        return os.fstat(self.file.checked()).st_size

    def reserve(self, size: int) -> None:
        """Make the segment at least `size` bytes long. Several processes may do so at once."""
        size = memory.round_up(size)
        while (have := self.reserved()) < size:
            if size - have > _UNCHECKED_BYTES:
                require_bytes(size - have, f"Growing a slot to {size:,} bytes")
            fd, step = self.file.checked(), min(_STEP_BYTES, size - have)
            try:
                memory.allocate(fd, self.start + have, step)
            except OSError as error:
                raise RingMemoryError(
                    f"A slot needs {size:,} bytes, but the system stopped at {have:,} "
                    f"({error.strerror}; {available_bytes():,} bytes of memory are available). "
                    "Lower batch_size, or raise `ulimit -f` or the size of /dev/shm."
                ) from error
            memory.make_huge(fd, self.start + have, self.start + have + step)
            self._note_reserved(have + step)

    def mapping(self, size: int, populate: bool = False) -> memoryview:
        """A mapping of at least `size` reserved bytes. Wrap it with `np.frombuffer` only."""
        if size > len(self.view):
            self.view = memory.map_shared(
                self.file.checked(), self.reserved(), populate, self.start
            )
        return self.view

    def close(self) -> None:
        """Let go of the memory. Arrays on a mapping keep it until they are gone."""
        self.view = memoryview(b"")
        self.file.close()

    def _note_reserved(self, size: int) -> None:
        """For a subclass whose size is not its file's."""
