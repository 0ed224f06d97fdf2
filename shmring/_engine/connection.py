"""Everything that one worker shares with the consumer. Workers share only the wake-up."""

import socket
import struct
from dataclasses import dataclass

from shmring._os.descriptors import Descriptor
from shmring._slots.channel import Channel
from shmring._slots.segment import Segment

# A task's message is this, and then the pickled task. It holds the task's id, its slot's index,
# `slots_to_come` for the `SlotWriter`, whether that slot's descriptor waits in the socket, and
# whether the task must run with no other beside it.
ENVELOPE = struct.Struct("qii??")


@dataclass(frozen=True)
class Connection:
    """Made by the consumer. A worker gets its copy by fork, or through its template."""

    tasks: Channel
    results: Channel
    # The status block. Stack dumps are appended to its file, since a crashing worker would fill a
    # socket or a pipe, and then wait for good.
    status: Segment
    # These three are the worker's ends, which the consumer closes once the worker has them.
    slot_socket: socket.socket  # Slots' descriptors come in by it.
    parent_pipe: Descriptor  # It ends when the consumer does.
    wakeup_fd: Descriptor  # Written after each result, to end the consumer's sleep.

    def close_workers_ends(self) -> None:
        self.slot_socket.close()
        self.parent_pipe.close()
        self.wakeup_fd.close()

    def close(self) -> None:
        self.close_workers_ends()
        self.tasks.close()
        self.results.close()
        self.status.close()
